"""`Frames.regress` for a stream, whose sums go on from call to call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._util.constants import kept
from .._util.eager import tracked, watched
from .frames import Frames
from .plain import ridge_solve, stack

ALIGNMENT = 16  # bins


def sums_shape(bins: int, mics: int, taps: int) -> tuple[int, int]:
    """For one item: Σ weight x̄ x̄ᴴ up to its diagonal, then Σ weight x x̄ᴴ, as rows of bins."""
    size = mics * taps
    return size * (size + 1 + 2 * mics), -(-bins // ALIGNMENT) * ALIGNMENT


def regress(
    frames: Frames, weight: Tensor, sums: Tensor, keep: Tensor, ridge: Tensor, C: Tensor
) -> tuple[Tensor, Tensor]:
    """The W with the least Σ weight |x − W x̄|² + Σₖ ridgeₖ tr(Wₖ C Wₖᴴ), and the new sums.

    x̄(t) is [x(t − 1), x(t − 2), ...], and Wₖ the part of W for its lag k.

    Args:
        frames: All of one length.
        weight: (batch, freq, 1, frame), and zero where x̄ reaches before the first frame.
        sums: Those of earlier frames, which count `keep` times; (batch,).
        ridge: (batch, freq, tap).
        C: (batch, freq, mic, mic).
    """
    (batch, bins, taps), mics = ridge.shape, frames.channels
    lags: Sequence[int] = range(1, 1 + taps)
    size, given = mics * taps, (weight, keep, ridge, C, frames.data, sums)
    if frames.launcher.backend == "numba" and not tracked(*given) and not watched():
        W, new = C.new_empty(batch, bins, mics, size), sums.new_empty(sums.shape)
        kernels: Any = frames.launcher.kernels(dry=False)
        kernels.recurse(lags, *given, new, W)
        return W, new
    stacked = stack(frames.spectra(), [*lags, 0]).contiguous()
    places = _lower(size, mics, sums.device)
    found = (stacked @ (weight * stacked[:, :, :size]).mH).flatten(2).index_select(2, places)
    found = pad(torch.view_as_real(found).flatten(2).mT, (0, sums.shape[2] - bins))
    new = found.addcmul(keep[:, None, None], sums)
    lower = torch.complex(new[:, ::2, :bins], new[:, 1::2, :bins]).mT
    R = lower.new_zeros(batch, bins, (size + mics) * size).index_copy(2, places, lower)
    R, B = R.unflatten(2, (-1, size)).split([size, mics], 2)
    penalty = ridge.diag_embed()[:, :, :, None, :, None] * C[:, :, None, :, None, :]
    R = R + R.tril(-1).mH + penalty.reshape(R.shape)
    return ridge_solve(R, B, ridge.new_zeros(()))[:, :, :-1], new


@kept
def _lower(size: int, mics: int, device: torch.device) -> Tensor:
    rows, columns = torch.tril_indices(size + mics, size, device=device)
    return rows * size + columns

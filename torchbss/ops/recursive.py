"""`Frames.regress` for a stream, whose sums go on from call to call."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from .._util.constants import kept
from .direct import launch, may_launch
from .frames import Frames
from .plain import ridge_solve, stack

GROUP = 16  # bins


def sums_shape(bins: int, mics: int, taps: int) -> tuple[int, int, int]:
    """For one item: Σ weight x̄ x̄ᴴ up to its diagonal, then Σ weight x x̄ᴴ, by groups of bins."""
    size = mics * taps
    return -(-bins // GROUP), size * (size + 1 + 2 * mics), GROUP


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
    lags, size = range(1, 1 + taps), mics * taps
    if frames.on_kernels and may_launch(C, weight, keep, ridge, frames.data, sums):
        W, new = C.new_empty(batch, bins, mics, size), sums.new_empty(sums.shape)
        new[:, -1] = 0
        given = np.array(lags), weight.transpose(1, 3), keep, ridge, C, frames.data
        launch("past.recurse", *given, sums, new, W)
        return W, new
    stacked = stack(frames.spectra(), [*lags, 0]).contiguous()
    places = _lower(size, mics, sums.device)
    found = (stacked @ (weight * stacked[:, :, :size]).mH).flatten(2).index_select(2, places)
    found = pad(torch.view_as_real(found).flatten(2), (0, 0, 0, -bins % GROUP))
    new = sums * keep.view(-1, 1, 1, 1) + found.unflatten(1, (-1, GROUP)).mT
    entries = new.mT.flatten(1, 2)[:, :bins]
    lower = torch.complex(entries[..., ::2], entries[..., 1::2])
    R = lower.new_zeros(batch, bins, (size + mics) * size).index_copy(2, places, lower)
    R, B = R.unflatten(2, (-1, size)).split([size, mics], 2)
    penalty = ridge.diag_embed()[:, :, :, None, :, None] * C[:, :, None, :, None, :]
    R = R + R.tril(-1).mH + penalty.reshape(R.shape)
    return ridge_solve(R, B, ridge.new_zeros(()))[:, :, :-1], new


@kept
def _lower(size: int, mics: int, device: torch.device) -> Tensor:
    rows, columns = torch.tril_indices(size + mics, size, device=device)
    return rows * size + columns

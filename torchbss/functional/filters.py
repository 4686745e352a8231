"""Covariances, and filters that may reach over past frames and may differ by block of time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._util.checks import (
    Lengths,
    check_count,
    check_filters,
    check_lengths,
    check_reference,
    check_spectra,
    check_weights,
)
from ..linalg import identity_like, inverse, unfold
from ..ops import Frames, cleared, lay_out
from ..ops.plain import stack
from .solves import reference_gains


@dataclass(frozen=True)
class Filters:
    """y(t) = Σₗ Wₗ(t) x(t − lags[l]), where Wₗ(t) is that of the block which holds frame t.

    Args:
        weights: (batch, freq, source, lag · mic): the columns for each lag in turn. With `block`,
            (batch, block, freq, source, lag · mic).
        lags: How many frames back each tap reaches. The first is 0.
        block: The number of frames in a block. By default one filter serves all frames.
    """

    weights: Tensor
    lags: Sequence[int] = (0,)
    block: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "lags", tuple(check_count(lag, "lags") for lag in self.lags))
        if self.lags[:1] != (0,):
            raise ValueError(f"lags must start with 0, got {self.lags}")
        check_block(self.block)

    def checked(self, X: Tensor) -> "Filters":
        """With the weights expanded to suit spectra X, if they can be."""
        batch, bins, mics, frames = X.shape
        blocks = {} if self.block is None else {"block": -(-frames // self.block)}
        weights = check_filters(self.weights, batch, bins, len(self.lags) * mics, **blocks)
        return replace(self, weights=weights)


def covariance(
    X: Tensor,
    mask: Tensor | None = None,
    lengths: Lengths = None,
    *,
    normalize: bool = True,
    block: int | None = None,
) -> Tensor:
    """The spatial covariance, or power spectral density matrix (Heymann and others, 2016):

        Φ = Σₜ m(t) x(t) x(t)ᴴ / Σₜ m(t)

    Args:
        X: (batch, freq, mic, frame).
        mask: The weights m, by default ones: (batch, freq or 1, frame), or for several sources
            (batch, freq or 1, source, frame).
        normalize: If false, divide by the number of frames instead, as IVA does.
        block: Give each so many frames a matrix of their own, on a new axis after the batch.

    Returns:
        (batch, freq, mic, mic), or (batch, freq, source, mic, mic). An empty mask gives zeros.
    """
    X = check_spectra(X)
    counts = check_lengths(lengths, X, "frame")
    frames = in_blocks(X, counts, block)
    if mask is None:
        found = frames.covariance().to(X.dtype)
    else:
        weight = split_blocks(cleared(check_weights(mask, "mask", X), counts), block)
        if normalize:  # The gradient of a saturated mask's sum would overflow.
            peak = weight.detach().amax(3, keepdim=True)
            weight = weight * inverse(peak * (peak > torch.finfo(peak.dtype).tiny ** 0.75))
        packed = frames.covariances(weight)
        found = unfold(packed * inverse(frames.mean(weight))[..., None] if normalize else packed)
        found = found if mask.ndim == 4 else found[:, :, 0]
    return found if block is None else found.unflatten(0, (len(X), -1))


def apply_filters(W: Tensor | Filters, X: Tensor, lengths: Lengths = None) -> Tensor:
    """The outputs, (batch, freq, source, frame), with zero padding. For a tensor W, W @ X."""
    X = check_spectra(X)
    filters, counts = _as_filters(W, X), check_lengths(lengths, X, "frame")
    weights, lags, block = filters.weights.flatten(0, -4), filters.lags, filters.block
    if block is None or _spans_all(block, X):
        x = lay_out(X, counts)
        return (x.project_past(weights, lags) if lags[1:] else x.project(weights)).spectra()
    # Each block is an item, and starts with the earlier frames that its taps reach.
    reach, room = max(lags), filters.weights.shape[1] * block - X.shape[3]
    pieces = pad(cleared(X, counts), (reach, room)).unfold(3, reach + block, block)
    Y = apply_filters(Filters(weights, lags), pieces.movedim(3, 1).flatten(0, 1))
    return cleared(joined_blocks(Y[..., reach:], X), counts)


def projection_back(
    W: Tensor | Filters, X: Tensor, lengths: Lengths = None, reference: int | Tensor = 0
) -> Any:
    """Scale each filter so that its output y is the least-squares fit to one microphone:

        w ← w · conj(Σₜ x_ref(t) y(t)* / Σₜ |y(t)|²)

    This is the minimal distortion principle (Matsuoka, 2002). No output is then louder than that
    microphone in any bin. Each block of `Filters` gets its own scale.

    Args:
        W: (batch, freq, source, mic), or `Filters`. The result has the same form.
        reference: The microphone, or one for each item, (batch,).
    """
    X = check_spectra(X)
    filters, counts = _as_filters(W, X), check_lengths(lengths, X, "frame")
    stacked = stack_frames(X, filters.lags) if filters.lags[1:] else X
    weights, frames = filters.weights.flatten(0, -4), in_blocks(stacked, counts, filters.block)
    C = frames.covariance()
    row = pad(selector_of(reference, X), (0, frames.channels - X.shape[2])).to(C.dtype)
    row, rows = row.repeat_interleave(len(C) // len(X), 0), weights.to(C.dtype)
    scaled = (rows * reference_gains(rows, rows @ C, row)).to(frames.dtype)
    scaled = scaled.reshape(filters.weights.shape)
    return replace(filters, weights=scaled) if isinstance(W, Filters) else scaled


def stack_frames(X: Tensor, lags: Sequence[int]) -> Tensor:
    """x(t − lag) for each lag, one under the other: (batch, freq, lag · mic, frame).

    Zeros come before the first frame. `Filters` are plain filters on these spectra.
    """
    return stack(check_spectra(X), [check_count(lag, "lags") for lag in lags])


def selector_of(reference: int | Tensor, like: Tensor) -> Tensor:
    """The filter that gives a microphone of (batch, ..., mic, any), as (batch, ..., 1, mic)."""
    eye = identity_like(like.mT)
    if not isinstance(reference, Tensor):
        check_reference(reference, len(eye))
    elif reference.shape != like.shape[:1] or reference.dtype != torch.long:
        raise ValueError("reference must be a microphone's number, or int64 with axes (batch,)")
    return eye[reference].expand(like.shape[0], -1)[(slice(None), *[None] * (like.ndim - 2))]


def _as_filters(W: Tensor | Filters, X: Tensor) -> Filters:
    return (W if isinstance(W, Filters) else Filters(W)).checked(X)


def _spans_all(block: int, values: Tensor) -> bool:
    """Such a block needs no padding. A traced program must not depend on the length, though."""
    return not torch.compiler.is_compiling() and block >= values.shape[3]


def in_blocks(X: Tensor, lengths: Tensor, block: int | None) -> Frames:
    """Each block becomes an item."""
    if (size := check_block(block)) is not None:
        lengths = block_lengths(lengths, X.shape[3], size).flatten()
    return lay_out(split_blocks(X, block), lengths)


def cut_into_blocks(frames: Frames, block: int) -> Frames:
    """The same for spectra that are laid out. The block must be a multiple of four frames."""
    size = frames.launcher.frames
    if not frames.on_kernels or torch.compiler.is_compiling() or block >= size:
        return in_blocks(frames.spectra(), frames.lengths, block)
    return frames.cut(block_lengths(frames.lengths, size, block).flatten(), block)


def check_block(block: int | None) -> int | None:
    return None if block is None else check_count(block, "block", least=1)


def block_lengths(lengths: Tensor, frames: int, block: int) -> Tensor:
    """The valid frames in each block, (batch, block)."""
    starts = torch.arange(0, frames, block, device=lengths.device)
    return (lengths[:, None] - starts).clamp(0, block)


def split_blocks(values: Tensor, block: int | None) -> Tensor:
    """(batch, freq, row, frame) as (batch · blocks, freq, row, block), filled up with zeros."""
    if block is None or _spans_all(block, values):
        return values
    blocks = (values.shape[3] + block - 1) // block
    by_frame = pad(values.permute(0, 3, 2, 1), (0, 0, 0, 0, 0, blocks * block - values.shape[3]))
    return by_frame.unflatten(1, (blocks, block)).flatten(0, 1).permute(0, 3, 2, 1)


def joined_blocks(values: Tensor, like: Tensor) -> Tensor:
    """The inverse of `split_blocks`, with the items and frames of `like`."""
    by_frame = values.permute(0, 3, 2, 1).unflatten(0, (like.shape[0], -1)).flatten(1, 2)
    if not torch.compiler.is_compiling():
        return by_frame[:, : like.shape[3]].permute(0, 3, 2, 1)
    wanted = torch.arange(like.shape[3], device=like.device)  # A slice would limit an export.
    return by_frame.index_select(1, wanted).permute(0, 3, 2, 1)

"""Taking out a DC offset, which makes clicks and rumble that blind extraction would lock on to.

One channel is left as it is, since there is nothing to separate.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._util.axes import positions
from .._util.branches import maybe
from .._util.checks import Lengths, check_lengths, check_wave
from ..linalg import diagonal, identity_like, norm2, unit
from ..ops import cleared, fused
from .base import Stage

OFFSET_BINS = 4  # a window spreads a DC offset over no more than these
OFFSET_FRAMES = 32  # with fewer, chance alone makes a bin look steady


class RemoveOffset(Stage):
    """Subtract each channel's mean from (batch, mic, sample). Digital silence stays silent."""

    def forward(self, wave: Tensor, lengths: Lengths = None) -> Tensor:
        wave = check_wave(wave)
        wave = wave if lengths is None else cleared(wave, check_lengths(lengths, wave, "sample"))
        if wave.shape[1] == 1:
            return wave
        sounding = _sounding(wave.detach())
        return _less_mean(wave, sounding, *(x.sum(2, keepdim=True) for x in (wave, sounding)))


@fused(wave="mic sample")
def _sounding(wave: Tensor) -> Tensor:
    return (wave.abs().sum(1, keepdim=True) != 0).to(wave.dtype)


@fused(wave="mic sample", sounding="1 sample", total="mic 1", count="1 1")
def _less_mean(wave: Tensor, sounding: Tensor, total: Tensor, count: Tensor) -> Tensor:
    return torch.addcmul(wave, total / count.clamp_min(1), sounding, value=-1)


@fused(X="freq mic frame")
def without_frame_offsets(X: Tensor) -> Tensor:
    """For a stream: a Hann window puts each frame's own mean in the lowest two bins."""
    bins, offset = positions(X, 1), X.narrow(1, 0, 1)
    return torch.where(bins == 0, 0, torch.where(bins == 1, X + offset / 2, X))


def offset_filter(X: Tensor, lengths: Tensor, C: Tensor) -> Tensor | None:
    """For spectra from any window: projections (batch, freq, mic, mic), if any bin needs one."""
    low = X[:, :OFFSET_BINS]
    if X.shape[2] == 1 or not maybe(steady := _is_steady(low, lengths, C[:, :OFFSET_BINS])):
        return None
    direction = unit(_mean(low, lengths, C.dtype)) * steady
    direction = pad(direction, (0, 0, 0, X.shape[1] - steady.shape[1]))[..., None]
    return identity_like(C) - direction @ direction.mH


def _mean(X: Tensor, lengths: Tensor, dtype: torch.dtype) -> Tensor:
    return cleared(X, lengths).sum(3).to(dtype) / lengths.clamp_min(1)[:, None, None]


@fused(X="bin mic frame", lengths="", C="bin mic mic")
def _is_steady(X: Tensor, lengths: Tensor, C: Tensor) -> Tensor:
    offset, power = _mean(X.detach(), lengths, C.dtype), diagonal(C).sum(2, keepdim=True)
    return (2 * norm2(offset) > power) & (lengths >= OFFSET_FRAMES)[:, None, None]

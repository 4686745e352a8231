"""Windowed transforms of overlapping frames, and their way back. Each is the other's adjoint.

Waves are (batch, channel, sample), and spectra (batch, freq, channel, frame).
"""

from functools import partial
from inspect import unwrap
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._util import axes
from .._util.cache import fitting
from .._util.eager import tracing
from .._util.fft import irfft
from .._util.linear import linear
from ..ops import empty, fused

MOST_PARTS = 32  # hops in a frame; a kernel spells out their sum


def analyse(wave: Tensor, window: Tensor, hop: int) -> Tensor:
    """The spectra of the frames that fit in the wave."""
    samples = wave.shape[2]

    def adjoint(dX: Tensor) -> Tensor:
        # The inverse transform divides by n_fft, and counts all bins twice but the outer two.
        total = _synthesise(window * (len(window) / 2), hop, dX, outer=2)
        return pad(total, (0, samples - total.shape[2]))

    return linear(partial(_analyse, window, hop), adjoint, wave)


def synthesise(Y: Tensor, window: Tensor, hop: int) -> Tensor:
    """The sum of the windowed frames, up to the end of the hop in which the last one ends."""

    def adjoint(total: Tensor) -> Tensor:
        n_fft = len(window)
        dY = _analyse(window * (2 / n_fft), hop, total)
        dY[:, :: n_fft // 2] /= 2
        return dY

    return linear(partial(_synthesise, window, hop), adjoint, Y)


def overlap_add(segments: Tensor, window: Tensor, hop: int) -> Tensor:
    """The sum of windowed segments (batch, channel, frame, n_fft), each one hop after the last."""
    return _flat(_call(_summed, hop, segments, window, None))


def resume(segments: Tensor, window: Tensor, hop: int, overlap: Tensor) -> tuple[Tensor, Tensor]:
    """`overlap_add` onto an `overlap`: a hop of samples for each segment, and the new overlap."""
    done, rest = _call(_resumed, hop, segments, window, overlap)
    return _flat(done), _flat(rest).narrow(2, 0, overlap.shape[2])


def segments(Y: Tensor) -> Tensor:
    return irfft(Y.permute(0, 2, 3, 1))


def in_hops(values: Tensor, hop: int) -> Tensor:
    """With the last axis as (hop, sample), filled up with zeros."""
    missing = -values.shape[-1] % hop
    return (pad(values, (0, missing)) if missing else values).view(*values.shape[:-1], -1, hop)


def _analyse(window: Tensor, hop: int, wave: Tensor) -> Tensor:
    frames = wave.unfold(-1, len(window), hop).permute(0, 3, 1, 2)

    def spectra(frames: Tensor) -> Tensor:
        return torch.fft.rfft(frames.permute(0, 2, 3, 1) * window).permute(0, 3, 1, 2)

    if (size := _piece(frames, window)) is None:
        return spectra(frames)
    shape = len(wave), len(window) // 2 + 1, *frames.shape[2:]
    X = empty(shape, wave.dtype.to_complex(), wave.device, (0, 2, 3, 1))
    for part, out in zip(frames.split(size, 3), X.split(size, 3), strict=True):
        out.copy_(spectra(part))
    return X


def _synthesise(window: Tensor, hop: int, Y: Tensor, outer: float = 1) -> Tensor:
    """The first and last bins count `outer` times."""

    def inverted(part: Tensor) -> Tensor:
        if outer != 1:
            part = part.clone()
            part[:, :: len(window) // 2] *= outer
        return segments(part)

    if (size := _piece(Y, window)) is None:
        return overlap_add(inverted(Y), window, hop)
    overlap, pieces = window.new_zeros(len(Y), Y.shape[2], (len(window) - 1) // hop * hop), []
    for part in Y.split(size, 3):
        done, overlap = resume(inverted(part), window, hop, overlap)
        pieces.append(done)
    return torch.cat([*pieces, overlap], 2)


def _piece(X: Tensor, window: Tensor) -> int | None:
    """How many frames to transform at a time, unless all."""
    if not X.is_cpu or tracing():
        return None
    size = fitting(X, X.shape[0] * X.shape[2] * window.nbytes, 8)
    return size if 2 * size < X.shape[3] else None


def _flat(hops: Tensor) -> Tensor:
    """Batched gradients have no rule for `flatten`."""
    return hops.reshape(*hops.shape[:2], -1)


def _call(function: Any, hop: int, segments: Tensor, window: Tensor, start: Tensor | None) -> Any:
    parts = range(-(-len(window) // hop))
    given = (x if x is None else in_hops(x, hop) for x in (segments, window[None], start))
    return (function if len(parts) <= MOST_PARTS else unwrap(function))(*given, parts)


_in_parts = fused(
    segments="channel hop part sample", window="part sample", start="channel old sample"
)


@_in_parts
def _summed(segments: Tensor, window: Tensor, start: Tensor | None, parts: range) -> Tensor:
    """The oldest frame is added first, so rounding does not depend on where a stream is cut."""
    size = segments.shape[2] + parts[-1]
    total: Any = 0 if start is None else axes.window(start, 2, 0, size)
    for k in reversed(parts):
        total = total + axes.window(segments[:, :, :, k] * window[:, None, None, k], 2, -k, size)
    return total


@_in_parts
def _resumed(segments: Tensor, window: Tensor, start: Tensor, parts: range) -> tuple[Tensor, ...]:
    """Both are copies, so that neither keeps the other's memory."""
    total, frames = _summed(segments, window, start, parts), segments.shape[2]
    return total.narrow(2, 0, frames) + 0, total.narrow(2, frames, parts[-1]) + 0

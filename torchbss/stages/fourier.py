"""Windowed transforms of overlapping frames, and their way back. Each is the other's adjoint.

Waves are (batch, channel, sample), and spectra (batch, freq, channel, frame).
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._util.cache import fitting
from .._util.eager import tracing
from .._util.fft import irfft
from .._util.linear import linear
from ..ops import empty


def analyse(wave: Tensor, window: Tensor, hop: int) -> Tensor:
    """The spectra of the frames that fit in the wave."""
    samples = wave.shape[2]

    def adjoint(dX: Tensor) -> Tensor:
        # The inverse transform divides by n_fft, and counts all bins twice but the outer two.
        total = _synthesise(window * (len(window) / 2), hop, dX, outer=2)
        return pad(total, (0, samples - total.shape[2]))

    return linear(partial(_analyse, window, hop), adjoint, wave)


def synthesise(Y: Tensor, window: Tensor, hop: int) -> Tensor:
    """The sum of the windowed frames, up to a whole number of hops past the last."""

    def adjoint(total: Tensor) -> Tensor:
        n_fft = len(window)
        dY = _analyse(window * (2 / n_fft), hop, total[..., : total.shape[2] - hop])
        dY[:, :: n_fft // 2] /= 2
        return dY

    return linear(partial(_synthesise, window, hop), adjoint, Y)


def overlap_add(segments: Tensor, hop: int, start: Tensor | None = None) -> Tensor:
    """Add segments (batch, channel, frame, n_fft) to `start`, each one hop after the last."""
    frames, n_fft = segments.shape[2:]
    total = _room(segments[..., 0, :0] if start is None else start, frames, n_fft, hop)
    _add(total, segments, hop)
    return total


def segments(Y: Tensor, window: Tensor) -> Tensor:
    return irfft(Y.permute(0, 2, 3, 1)) * window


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
    total = _room(Y[:, 0, :, :0].real, Y.shape[3], len(window), hop)
    size = _piece(Y, window)
    for k, part in enumerate([Y] if size is None else Y.split(size, 3)):
        if outer != 1:
            part = part.clone()
            part[:, :: len(window) // 2] *= outer
        _add(total[..., k * size * hop :] if k and size else total, segments(part, window), hop)
    return total


def _piece(X: Tensor, window: Tensor) -> int | None:
    """How many frames to transform at a time, unless all."""
    if not X.is_cpu or tracing():
        return None
    size = fitting(X, X.shape[0] * X.shape[2] * window.nbytes, 8)
    return size if 2 * size < X.shape[3] else None


def _room(start: Tensor, frames: int, n_fft: int, hop: int) -> Tensor:
    return pad(start, (0, (frames - n_fft // -hop) * hop - start.shape[2]))


def _add(total: Tensor, segments: Tensor, hop: int) -> None:
    """The oldest frame is added first, so rounding does not depend on where a stream is cut."""
    hops, frames = total.view(*total.shape[:2], -1, hop), segments.shape[2]
    for shift, piece in reversed([*enumerate(segments.split(hop, -1))]):
        hops[:, :, shift : shift + frames, : piece.shape[-1]].add_(piece)

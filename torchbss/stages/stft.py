"""The short-time Fourier transform of padded batches, with a periodic Hann window."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._util.axes import positions
from .._util.checks import Lengths, check_count, check_spectra, check_wave
from .._util.constants import kept
from ..ops import fused
from . import fourier

MOST_SAMPLES = 1 << 18  # in a frame


def frame_length(seconds: float, sample_rate: float, exact: bool = False) -> int:
    """The power of two nearest to a duration; or if `exact`, the nearest multiple of 64."""
    if exact:
        return 64 * max(round(seconds * sample_rate / 64), 1)
    return 2 ** max(round(math.log2(seconds * sample_rate)), 2)


@dataclass(frozen=True)
class STFT:
    """Frame t is centred on sample t · hop, and the signal is continued with zeros."""

    n_fft: int = 512
    hop: int = 128

    def __post_init__(self) -> None:
        if check_count(self.n_fft, "n_fft", 2, MOST_SAMPLES) % 2:
            raise ValueError(f"n_fft must be even, got {self.n_fft}")
        if check_count(self.hop, "hop", least=1) > self.n_fft // 2:
            raise ValueError(f"hop must be at most half of n_fft ({self.n_fft}), got {self.hop}")

    @classmethod
    def with_defaults(cls, default: int, n_fft: int | None, hop: int | None) -> "STFT":
        """Frames of `default` samples and a hop of a quarter frame, unless these are given."""
        n_fft = default if n_fft is None else check_count(n_fft, "n_fft")
        return cls(n_fft, max(n_fft // 4, 1) if hop is None else hop)

    def frames[Count: (int, Tensor)](self, samples: Count) -> Count:
        """The number of frames for a length: enough that the last sample lies between centres."""
        return _frame_count(samples, self.hop)

    def __call__(self, wave: Tensor) -> Tensor:
        """(batch, channel, sample) to (batch, freq, channel, frame)."""
        wave = check_wave(wave)
        half, samples = self.n_fft // 2, wave.shape[-1]
        return self.whole_frames(pad(wave, (half, half + -samples % self.hop)))

    def whole_frames(self, wave: Tensor) -> Tensor:
        """The spectra of the frames that fit in the wave, counting from its first sample."""
        if wave.shape[2] < self.n_fft:
            shape = len(wave), self.n_fft // 2 + 1, wave.shape[1], 0
            return wave.new_zeros(shape, dtype=wave.dtype.to_complex())
        window, _ = windows(self, wave.dtype, wave.device)
        return fourier.analyse(wave, window, self.hop)

    def resume(self, Y: Tensor, overlap: Tensor) -> tuple[Tensor, Tensor]:
        """Invert the next frames of a stream: a hop of samples for each, and the new `overlap`.

        That is the output which later frames still add to, (batch, channel, n_fft - hop).
        """
        if not Y.shape[3]:
            return overlap[..., :0], overlap
        _, window = windows(self, overlap.dtype, overlap.device)
        return fourier.resume(fourier.segments(Y), window, self.hop, overlap)

    def inverse(self, Y: Tensor, samples: int, lengths: Lengths = None) -> Tensor:
        """(batch, freq, channel, frame) to (batch, channel, sample), zero beyond `lengths`.

        Y must be zero beyond each item's frames.
        """
        Y = check_spectra(Y)
        if Y.shape[1] != self.n_fft // 2 + 1:
            raise ValueError(
                f"the freq axis must have {self.n_fft // 2 + 1} bins, got {Y.shape[1]}"
            )
        lengths = torch.full((1,), samples, device=Y.device) if lengths is None else lengths
        lengths = torch.as_tensor(lengths, device=Y.device)
        window, _ = windows(self, Y.dtype.to_real(), Y.device)
        total = fourier.synthesise(Y, window, self.hop).unflatten(2, (-1, self.hop))
        parts, half = fourier.in_hops(window[None], self.hop), self.n_fft // 2
        wave = _normalised(total, parts, lengths.long(), Y.shape[3], half)
        return wave.flatten(2)[..., half : half + samples].contiguous()


def _frame_count[Count: (int, Tensor)](samples: Count, hop: int) -> Count:
    return (samples + (2 * hop - 1)) // hop


@fused(total="channel hop sample", window="part sample", lengths="")
def _normalised(total: Tensor, window: Tensor, lengths: Tensor, frames: int, half: int) -> Tensor:
    """Overlapping frames, divided by the sum of the squared windows of those that an item has."""
    hop, time = total.shape[3], positions(total, 2)
    frame = time[..., None] - positions(window, 1)  # whose part of the window lies at that time
    own = _frame_count(lengths, hop).clamp_max(frames)[:, None, None, None]
    envelope = (((frame >= 0) & (frame < own)) * window[:, None].square()).sum(2)[:, None]
    sample = time * hop + positions(total, 3) - half
    inside = (sample >= 0) & (sample < lengths[:, None, None, None])
    return torch.where(inside, total, 0) / torch.where(inside, envelope, 1)


@kept
def windows(stft: STFT, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """The analysis window, and the synthesis window that undoes it in an endless stream."""
    window = torch.hann_window(stft.n_fft, dtype=dtype, device=device)
    envelope = fourier.in_hops(window.square(), stft.hop)
    return window, window / envelope.sum(0).repeat(len(envelope))[: stft.n_fft]

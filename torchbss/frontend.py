"""Waveforms in, waveforms out."""

from typing import Any

import torch
from torch import Tensor, nn

from .checks import Lengths, check_flag, check_lengths, check_range, check_wave
from .cues import Activity, Cue
from .eager import eager, maybe
from .ops import valid
from .separators import FIVE, Fit, Separator
from .separators.groups import in_groups
from .stft import STFT, frame_length
from .wpe import WPE


def centre(wave: Tensor, lengths: Tensor) -> Tensor:
    """Clear the padding and remove each channel's DC offset. Digital silence stays silent.

    An offset would turn the ends of a recording into clicks, which blind extraction locks on to.
    """
    if maybe(lengths < wave.shape[2]):
        wave = torch.where(valid(lengths, wave.shape[2])[:, None], wave, 0)
    if wave.shape[1] == 1:  # nothing to separate, so leave it as it is
        return wave
    sounding = (wave.detach().abs().sum(1, keepdim=True) != 0).to(wave.dtype)
    offset = wave.sum(-1, keepdim=True) / sounding.sum(-1, keepdim=True).clamp_min(1)
    return torch.addcmul(wave, offset, sounding, value=-1)


class FrontEnd(nn.Module):
    """A separator between an STFT and its inverse: (batch, mic, sample) to (batch, source, sample).

    The output has the input's length and dtype and is aligned with it.

    Args:
        separator: `FIVE()` by default.
        sample_rate: In Hz.
        n_fft: The frame length. By default the power of two nearest to what suits the
            separator: 64 ms for FIVE, 128 ms for AuxIVA, and otherwise 32 ms.
        hop: By default a quarter of the frame.
        postfilter: Whether to follow the filters by a gain per bin and frame. By default, for FIVE.
        dereverb: `WPE()`, to take out late echoes before the separator.
    """

    def __init__(
        self,
        separator: Separator | None = None,
        sample_rate: float = 16000,
        *,
        n_fft: int | None = None,
        hop: int | None = None,
        postfilter: bool | None = None,
        dereverb: WPE | None = None,
    ) -> None:
        super().__init__()
        if separator is not None and not isinstance(separator, Separator):
            raise TypeError(f"separator must be a module such as FIVE(), got {separator!r}")
        check_range(sample_rate, "sample_rate")
        self.separator = FIVE() if separator is None else separator
        if dereverb is not None and not isinstance(dereverb, nn.Module):
            raise TypeError(f"dereverb must be a module such as WPE(), got {dereverb!r}")
        self.sample_rate, self.dereverb = sample_rate, dereverb
        postfilter = self.separator.wants_postfilter if postfilter is None else postfilter
        self.postfilter = check_flag(postfilter, "postfilter")
        self.stft = STFT.with_defaults(
            frame_length(self.separator.frame_seconds, sample_rate), n_fft, hop
        )

    def forward(
        self, wave: Tensor, lengths: Lengths = None, cue: Cue | None = None, **keywords: Any
    ) -> Tensor:
        """The output of `estimate`."""
        return self.estimate(wave, lengths, cue, **keywords).output

    @eager
    def estimate(
        self, wave: Tensor, lengths: Lengths = None, cue: Cue | None = None, **keywords: Any
    ) -> Fit:
        """The separator's fit, with waveforms as its output.

        `lengths` counts valid samples per item. Other keywords go to the separator's `estimate`.
        """
        signal = check_wave(wave)
        samples = check_lengths(lengths, signal, "sample")
        if isinstance(cue, Activity):
            cue = cue.on_frames(self.stft, self.sample_rate, signal.shape[2], samples)
        options = {"sample_rate": self.sample_rate, "postfilter": self.postfilter, **keywords}

        def run(signal: Tensor, samples: Tensor) -> Fit:
            X, frames = self.stft(centre(signal, samples)), self.stft.frames(samples)
            X = X if self.dereverb is None else self.dereverb(X, frames)
            fit = self.separator.estimate(X, frames, cue, **options)
            output = self.stft.inverse(fit.output, signal.shape[2], samples)
            return fit._replace(output=output.to(wave.dtype))

        if cue is not None or keywords:  # Only the separator knows how these split by item.
            return run(signal, samples)
        return in_groups(run, signal.itemsize * self.stft.n_fft // self.stft.hop, signal, samples)

    def extra_repr(self) -> str:
        frames = f"n_fft={self.stft.n_fft}, hop={self.stft.hop}"
        return f"sample_rate={self.sample_rate}, {frames}, postfilter={self.postfilter}"

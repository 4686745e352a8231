"""Waveforms in, waveforms out."""

from typing import Any, Literal

from torch import Tensor, nn

from .._util.branches import worth_doing
from .._util.checks import Lengths, check_flag, check_lengths, check_range, check_wave
from .._util.eager import eager
from ..cues import Activity, Cue, Mask
from ..ops import cleared, fused
from ..separators import Adaptive, Fit, Passthrough, Separator, SpeechExtractor
from ..separators.fit import in_groups
from ..separators.passthrough import ModuleSeparator
from ..stages import RemoveOffset
from ..stages.base import Choice, check_stage, transformed, unwrapped
from ..stages.clocks import aligned
from ..stages.guidance import on_frames
from ..stages.stft import STFT, frame_length

REMOVE_OFFSET = RemoveOffset()
FLAGS = "align", "remove_offset", "scaling", "postfilter"

_cleared = fused(values="mic sample", lengths="")(cleared)


class FrontEnd(nn.Module):
    """A separator between an STFT and its inverse: (batch, mic, sample) to (batch, source, sample).

    The output has the input's length and dtype and is aligned with it. Its stages, in order, are:

        align, remove_offset, STFT, dereverb, the separator's `screen`, separator, scaling,
        postfilter

    Each may be False to drop it, and each but `align` may be any module. docs/stages.md says how
    each is called.

    Args:
        separator: `SpeechExtractor()` by default. False stands for `Passthrough()`.
        sample_rate: In Hz.
        n_fft: The frame length. By default 64 ms for `SpeechExtractor`. For the others it is the
            power of two nearest to 32 ms (OGIVE, NGIVA), 128 ms (AuxIVA) or 64 ms.
        hop: By default a quarter of the frame.
        postfilter: Whether to follow the filters by a gain per bin and frame. By default, for
            `SpeechExtractor`, whose own is learned, and for FIVE.
        dereverb: `WPE()`, to take out late echoes before the separator.
        scaling: Whether to fit each output's scale to the reference microphone. By default, unless
            the separator has done that.
        remove_offset: Whether to subtract each channel's mean first.
        align: Whether to put the channels of several devices on one clock, as `stages.AlignClocks`
            does. A direction or steering vectors as the cue imply one clock.
    """

    def __init__(
        self,
        separator: nn.Module | Literal[False] | None = None,
        sample_rate: float = 16000,
        *,
        n_fft: int | None = None,
        hop: int | None = None,
        postfilter: Choice | None = None,
        dereverb: nn.Module | Literal[False] | None = None,
        scaling: Choice | None = None,
        remove_offset: Choice = True,
        align: bool = True,
    ) -> None:
        super().__init__()
        if separator is None:
            separator = SpeechExtractor()
        elif separator is False:
            separator = Passthrough()
        if not isinstance(separator, nn.Module) or isinstance(unwrapped(separator), Adaptive):
            raise TypeError(f"separator must be a module such as FIVE(), got {separator!r}")
        dereverb = None if dereverb is False else dereverb
        if not isinstance(dereverb, nn.Module | None):
            raise TypeError(f"dereverb must be a module such as WPE(), got {dereverb!r}")
        check_range(sample_rate, "sample_rate")
        self.separator: Any = separator
        self.sample_rate, self.dereverb = sample_rate, dereverb
        own = self._estimator()
        postfilter = own.wants_postfilter if postfilter is None else postfilter
        self.postfilter = check_stage(postfilter, "postfilter")
        self.scaling = None if scaling is None else check_stage(scaling, "scaling")
        self.remove_offset = check_stage(remove_offset, "remove_offset")
        self.align = check_flag(align, "align")
        usual = frame_length(own.frame_seconds, sample_rate, own.wants_exact_frames)
        self.stft = STFT.with_defaults(usual, n_fft, hop)

    @eager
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
        clocks = None
        if rules := self.alignment(signal.shape[1], cue, keywords.get("start")):
            signal, clocks = aligned(signal, samples, self.sample_rate, *rules)
        if isinstance(cue, Activity):
            cue = on_frames(cue, self.stft, self.sample_rate, signal.shape[2], samples)
        fit = self.fit_aligned(signal, samples, cue, lengths is None, **keywords).aligned_by(clocks)
        return fit._replace(output=fit.output.to(wave.dtype))

    def fit_aligned(
        self, signal: Tensor, samples: Tensor, cue: Cue | None, whole: bool, /, **keywords: Any
    ) -> Fit:
        """The stages after `align`, for checked arguments and a cue that is on the frames.

        `whole` says that no item is padded.
        """
        options: dict[str, Any] = {"sample_rate": self.sample_rate, "postfilter": self.postfilter}
        options |= {"scaling": self.scaling, **keywords}

        def run(_: object, signal: Tensor, samples: Tensor) -> Fit:
            is_padded = not whole and worth_doing(samples < signal.shape[2])
            x = _cleared(signal, samples) if is_padded else signal
            if self.remove_offset is True:
                x = REMOVE_OFFSET(x)
            elif self.remove_offset is not False:
                x = cleared(
                    transformed("remove_offset", self.remove_offset, x, samples, axis=1), samples
                )
            X, frames = self.stft(x), None if whole else self.stft.frames(samples)
            if self.dereverb is not None:
                X = transformed("dereverb", self.dereverb, X, check_lengths(frames, X, "frame"))
            fit = self._estimator().estimate(X, frames, cue, **options)
            output = self.stft.inverse(fit.output, signal.shape[2], samples)
            return fit._replace(output=output)

        if cue is not None or keywords:  # Only the separator knows how these split by item.
            return run(None, signal, samples)
        entry_bytes = signal.itemsize * self.stft.n_fft // self.stft.hop
        frames = self.stft.frames(signal.shape[2])
        return in_groups(run, entry_bytes, frames, signal, samples)

    def alignment(
        self, mics: int, cue: Cue | None, start: Tensor | None = None
    ) -> tuple[int | None, bool] | None:
        """Whose clock must stay, and whether unaligned channels stay too. None if it is off."""
        if not self.align or start is not None or not isinstance(cue, Activity | Mask | None):
            return None
        own = self._estimator()
        # A cue's times are on the first channel's clock. Several outputs can serve several groups.
        kept = 0 if own.reference is None and cue is not None else own.reference
        return kept, own.sources(mics) > 1

    def takes_turns(self, cue: Cue | None) -> bool:
        return self._estimator().takes_turns(cue)

    def follows_speech(self, cue: Cue | None) -> bool:
        """Whether the one output holds whoever is speaking."""
        return cue is None and self._estimator().follows_speech

    def extra_repr(self) -> str:
        frames = f"sample_rate={self.sample_rate}, n_fft={self.stft.n_fft}, hop={self.stft.hop}"
        flags = {name: getattr(self, name) for name in FLAGS}
        return frames + "".join(f", {k}={v}" for k, v in flags.items() if isinstance(v, bool))

    def _estimator(self) -> Separator:
        own = unwrapped(self.separator)
        return own if isinstance(own, Separator) else ModuleSeparator(self.separator)

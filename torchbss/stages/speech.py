"""The speech prior at work on a mixture, and the post-filter that it gives."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .._util.branches import maybe
from .._util.checks import check_range
from ..linalg import TINY, abs2, inverse, inverse_root, norm2, ramp, unit
from ..ops import Frames, fused
from ..priors.speech import Speech, check_speech
from ..priors.speech.verdict import Verdict
from .base import Stage
from .mixture import Mixture
from .movement import InBlocks
from .status import Status

LEAST_GAIN = 0.25
CLEAN = -22.0, -18.0  # dB of change, from leaving the reference alone to changing it fully
RIVAL = -5.5  # dB of clarity, which a second talker has and babble has not
SURE, SURER = 4.5, 1.0  # logits of speech: the least for a talker, and a clear lead over another


class Judged(NamedTuple):
    """An output and what the prior makes of it. Spectra are (batch, frame, freq), near one."""

    output: Tensor
    power: Tensor
    removed: Tensor | None  # the reference less the output
    verdict: Verdict

    def filtered(self) -> Tensor:
        return self.verdict.filtered(self.output, self.removed)

    def finished(self, x: Tensor, least_gain: float) -> Tensor:
        """`filtered`, with a share of the output left in.

        It fades to the reference x if it differs from that by no more than the network's errors.
        """
        return _faded(self.filtered(), self.output, x, least_gain)


@fused(filtered="frame freq", output="frame freq", x="frame freq")
def _faded(filtered: Tensor, output: Tensor, x: Tensor, least_gain: float) -> Tensor:
    y = (1 - least_gain) * filtered + least_gain * output
    change = 10 * ((abs2(y - x).sum((1, 2)) + TINY) / (abs2(x).sum((1, 2)) + TINY)).log10()
    return y - (1 - ramp(change, *CLEAN))[:, None, None] * (y - x)


class Listener:
    """Lets the prior hear outputs beside the rest of a mixture, at a level that cannot overflow.

    Attributes:
        scale: The reference microphone's amplitude, (batch, 1, 1, 1), which outputs are divided by.
        image: The filter on the mixture's `frames` that gives that microphone, so divided.
        gains: If set, what the prior's powers are multiplied by, (batch, frame, 1).
        mics: The number of channels that add something, (batch,).
        inverse_power: Turns weighted covariances of the `frames` into those of the white data.
    """

    def __init__(self, prior: Speech, mixture: Mixture, truncate: bool = False) -> None:
        self.prior, self.mixture, self.truncate = prior, mixture, truncate
        found = _scales(mixture.image, mixture.level, mixture.whiten, mixture.frames.dtype)
        self.scale, self.image, self.mics, self.inverse_power, self._per_channel = found
        self.gains: Tensor | None = None

    @cached_property
    def reference(self) -> Tensor:
        """What `image` gives, (batch, frame, freq)."""
        return by_frame(self.mixture.frames.project(self.image).spectra())

    @cached_property
    def energy(self) -> Tensor:
        """Of the `frames` over their channels, like `reference`."""
        return by_frame(self.mixture.frames.energy())

    @torch.no_grad()
    def flags(self, first: Verdict, last: Judged, learning: bool) -> Tensor:
        """`NO_SPEECH`; or by what the filter took out, `SEVERAL_TALKERS` or `WRONG_SOURCE`.

        A prior that is `learning` keeps its wrong sources, or it would get no gradient from them.
        """
        lengths, rate = self.mixture.lengths, self.mixture.sample_rate
        speaks = last.verdict.speaks(lengths)
        status = Status.NO_SPEECH.where(~speaks)
        if last.removed is not None and maybe(crowded := first.crowded() & speaks):
            rest = self.prior.alone(power := abs2(last.removed), lengths, rate)
            # A voice that is not speech, such as a sneeze, can pass for the louder of two talkers.
            kept, removed = last.verdict.speech_odds(), rest.speech_odds()
            wrong = crowded & (kept < SURE) & (removed > kept + SURER) & (not learning)
            several = crowded & ~wrong & (rest.clarity(power) > RIVAL)
            status = (
                status | Status.WRONG_SOURCE.where(wrong) | Status.SEVERAL_TALKERS.where(several)
            )
        unheard = Status.SILENT | Status.NONFINITE | Status.TOO_SHORT
        return status * ~unheard.is_set(self.mixture.status)

    def hear(
        self, y: Tensor, x: Tensor | None, frames: Frames | InBlocks, direction: Tensor
    ) -> Judged:
        """For an output y of the `frames`, in which the talker has a unit `direction`.

        x is the reference, unless y is that itself.
        """
        removed = None if x is None else x - y
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.truncate):
            total = by_frame(frames.energy())
            along = by_frame(frames.power(direction, pooled=False))
            powers = _powers(y, total, along, self._per_channel, removed, self.gains)
        verdict = self.prior.judge(powers, frames.lengths, self.mics, self.mixture.sample_rate)
        return Judged(y, powers[:, :, 0], removed, verdict)


@fused(image="freq 1 mic", level="freq 1 1", whiten="freq mic mic")
def _scales(image: Tensor, level: Tensor, whiten: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """The attributes of a `Listener`."""
    power, gain, real = norm2(image).mean(1, keepdim=True), inverse(level), dtype.to_real()
    mics = (norm2(whiten) > 0).sum(2).amax(1)[:, 0]
    inverse_power = inverse(level.to(real) ** 2)
    per_channel = by_frame(inverse_power * inverse((mics - 1).to(real))[:, None, None, None])
    image = (image * (inverse_root(power) * gain)).to(dtype)
    return (power * inverse_root(power)).to(real), image, mics, inverse_power, per_channel


@fused(
    y="frame freq",
    total="frame freq",
    along="frame freq",
    per_channel="1 freq",
    removed="frame freq",
    gains="frame 1",
)
def _powers(
    y: Tensor,
    total: Tensor,
    along: Tensor,
    per_channel: Tensor,
    removed: Tensor | None,
    gains: Tensor | None,
) -> Tensor:
    """What the prior hears, (batch, frame, signal, freq)."""
    powers = [abs2(y), (total - along).clamp_min(0) * per_channel]
    powers += [] if removed is None else [abs2(removed)]
    return torch.stack(powers if gains is None else [gains * power for power in powers], 2)


class SpeechPostFilter(Stage):
    """Give outputs (batch, freq, source, frame) the gains that the speech prior finds for them.

    Args:
        prior: `priors.Speech()` by default.
        least_gain: Lower takes out more noise, but recognisers mind the holes.
    """

    def __init__(self, prior: Speech | None = None, least_gain: float = LEAST_GAIN) -> None:
        super().__init__()
        self.prior = check_speech(prior)
        self.least_gain = check_range(least_gain, "least_gain", "[0, 1]")

    def forward(self, Y: Tensor, mixture: Mixture) -> Tensor:
        listener, frames = Listener(self.prior, mixture), mixture.frames
        x = listener.reference
        mixing = mixture.whiten @ mixture.mixing_of(Y).to(mixture.whiten.dtype)
        pairs = (Y * inverse(listener.scale)).split(1, 2), unit(mixing.mH).split(1, 2)
        each = (listener.hear(by_frame(y), x, frames, a) for y, a in zip(*pairs, strict=True))
        filtered = [by_bin(found.finished(x, self.least_gain)) for found in each]
        return torch.cat(filtered, 2) * listener.scale


def by_frame(values: Tensor) -> Tensor:
    """(batch, freq, 1, frame) as (batch, frame, freq), which is how the kernels lay it out."""
    return values[:, :, 0].mT


def by_bin(values: Tensor) -> Tensor:
    return values.mT[:, :, None]

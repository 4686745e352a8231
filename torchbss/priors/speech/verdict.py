"""From the network's logits to gains and weights for each bin."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...ops import cleared, fused
from .bands import Bands
from .network import Logits

REACH = 5.0  # The network changes a weight by at most e to this power.
BLEND = -3.0  # the logit of the blend, before the network changes it
SURE_GAIN = 0.2  # A frame with this mean gain holds speech.
FLOOR = 3e-3  # of the talker's power, relative to its mean over time
FAINT = 1e-3  # That mean is at least this share of the output's.


class Verdict(NamedTuple):
    """What the network makes of an output. Spectra here are (batch, frame, freq)."""

    logits: Logits
    bands: Bands

    def gain(self) -> Tensor:
        """The talker's share of the output's amplitude."""
        return self.bands.spread(self.logits.gain.sigmoid())

    def clarity(self, power: Tensor) -> Tensor:
        """The ratio in dB of speech to all else, (batch,), given the powers that were judged.

        It sums amplitudes, so that a few loud bins do not decide it.
        """
        gain = self.gain()
        speech, rest = ((share * power.sqrt()).sum((1, 2)) + 1e-10 for share in (gain, 1 - gain))
        return 20 * (speech / rest).log10()

    def speech_odds(self) -> Tensor:
        """The logit that the signal holds speech, (batch,)."""
        return self.logits.facts[:, 0]

    def crowded(self) -> Tensor:
        """Whether several may be talking at once, (batch,)."""
        return self.logits.facts[:, 1] > 0

    def speaks(self, lengths: Tensor) -> Tensor:
        """Whether there is speech, (batch,).

        The facts are means over time, so a few words in a long recording show only in the gains.
        """
        return _speaks(self.logits.gain, self.speech_odds(), lengths)

    def filtered(self, output: Tensor, removed: Tensor | None) -> Tensor:
        """The post-filter. Where a filter has cancelled the talker, it puts some back."""
        if removed is None:
            return output * self.gain()
        gain, blend = self.bands.spread(_gains(self.logits.gain, self.logits.filters)).unbind(2)
        return _mixed(output, gain, removed, blend)

    def weights(self, power: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For the prediction, the noise and the target, given the output's power.

        The first two are 1 / λ, with λ the talker's power, times a learned correction.
        """
        own, past, noise, target = self.factors()
        return *_weights(own, past, noise, power, lengths), target

    def factors(self) -> tuple[Tensor, ...]:
        """The talker's share of the power, the two corrections, and the target's weight."""
        return self.bands.spread(_factors(self.logits.gain, self.logits.filters)).unbind(2)

    def loadings(self) -> Tensor:
        """Factors on the usual loading of what `Logits.loading` names, (batch, 3, freq)."""
        return self.bands.spread(_bounded(self.logits.loading, 2 * REACH))


def inverse_powers(
    talker: Tensor, past: Tensor, noise: Tensor, power: Tensor
) -> tuple[Tensor, Tensor]:
    """The first two weights, from the talker's power relative to its mean and the corrections."""
    inverse = (talker + FLOOR).reciprocal()
    sounding = power.sum(2, keepdim=True) > 0  # Digital silence has no echo to predict.
    return inverse * past * sounding, inverse * noise


@fused(own="frame freq", past="frame freq", noise="frame freq", power="frame freq", lengths="")
def _weights(
    own: Tensor, past: Tensor, noise: Tensor, power: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor]:
    total = ((own + FAINT) * power).sum(1, keepdim=True) + 1e-12
    return inverse_powers(own * power * (lengths[:, None, None] / total), past, noise, power)


@fused(gain="frame freq", filters="4 frame freq")
def _factors(gain: Tensor, filters: Tensor) -> Tensor:
    corrections = (_bounded(filters[:, k], REACH) for k in (1, 2))
    target = (gain + filters[:, 3] - 1).sigmoid() + 1e-4
    return torch.stack([gain.sigmoid().square(), *corrections, target], 2)


@fused(gain="frame freq", filters="4 frame freq")
def _gains(gain: Tensor, filters: Tensor) -> Tensor:
    return torch.stack([gain.sigmoid(), gain.sigmoid() * (filters[:, 0] + BLEND).sigmoid()], 2)


@fused(output="frame freq", gain="frame freq", removed="frame freq", blend="frame freq")
def _mixed(output: Tensor, gain: Tensor, removed: Tensor, blend: Tensor) -> Tensor:
    return output * gain + removed * blend


@fused(gain="frame freq", odds="", lengths="")
def _speaks(gain: Tensor, odds: Tensor, lengths: Tensor) -> Tensor:
    return (odds > 0) | (cleared(gain.sigmoid().mean(2), lengths).amax(1) > SURE_GAIN)


def _bounded(logarithm: Tensor, reach: float) -> Tensor:
    return (reach * (logarithm / reach).tanh()).exp()

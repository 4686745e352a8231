"""From the network's logits to gains and weights for each bin."""

from typing import NamedTuple

from torch import Tensor

from ...ops import cleared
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
        gains = cleared(self.logits.gain.sigmoid().mean(2), lengths)
        return (self.speech_odds() > 0) | (gains.amax(1) > SURE_GAIN)

    def filtered(self, output: Tensor, removed: Tensor | None) -> Tensor:
        """The post-filter. Where a filter has cancelled the talker, it puts some back."""
        gain = self.logits.gain.sigmoid()
        if removed is None:
            return output * self.bands.spread(gain)
        blend = gain * (self.logits.filters[:, 0] + BLEND).sigmoid()
        return output * self.bands.spread(gain) + removed * self.bands.spread(blend)

    def weights(self, power: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For the prediction, the noise and the target, given the output's power.

        The first two are 1 / λ, with λ the talker's power, times a learned correction.
        """
        talker = self.bands.spread(self.logits.gain.sigmoid().square()) * power
        total = talker.sum(1, keepdim=True) + FAINT * power.sum(1, keepdim=True) + 1e-12
        return *self.inverse_powers(talker * (lengths.view(-1, 1, 1) / total), power), self.share()

    def inverse_powers(self, talker: Tensor, power: Tensor) -> tuple[Tensor, Tensor]:
        """The first two `weights`, from the talker's power relative to its mean."""
        inverse = (talker + FLOOR).reciprocal()
        sounding = power.sum(2, keepdim=True) > 0  # Digital silence has no echo to predict.
        past, noise = (_bounded(self.logits.filters[:, k], REACH) for k in (1, 2))
        return inverse * self.bands.spread(past * sounding), inverse * self.bands.spread(noise)

    def share(self) -> Tensor:
        """The last of the `weights`."""
        logits = self.logits.gain + self.logits.filters[:, 3]
        return self.bands.spread((logits - 1).sigmoid() + 1e-4)

    def loadings(self) -> Tensor:
        """Factors on the usual loading of what `Logits.loading` names, (batch, 3, freq)."""
        return self.bands.spread(_bounded(self.logits.loading, 2 * REACH))


def _bounded(logarithm: Tensor, reach: float) -> Tensor:
    return (reach * (logarithm / reach).tanh()).exp()

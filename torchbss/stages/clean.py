"""Telling a recording that holds only the talker. A spatial filter would take out part of them."""

from torch import Tensor

from .._util.branches import maybe
from ..linalg import abs2, inverse, norm2, ramp, unit
from ..ops import fused
from .mixture import Mixture

# A clean recording passes each of these, which go from not at all to fully.
COHERENCE = 0.81, 0.88  # squared, between microphones: there is one source
SPARSITY = 11.0, 14.0  # dB by which a bin's mean power exceeds its geometric mean: it is speech
ALIGNED = 0.64, 0.7  # the share of the power from a cue's direction: it is that talker
ABSENCE = -2.2, -3.5  # dB, the level where a cue says that its talker is absent: likewise
# Short items measure lower, and their filters are worse. These over the frames are added.
SHORT_COHERENCE, SHORT_SPARSITY = 5.0, 200.0

QUIET = 1e-4  # Powers this far under their mean are not told apart.


def unless_clean(Y: Tensor, sounding: Tensor, mixture: Mixture, exempt: Tensor) -> Tensor:
    """Fade a single output to the reference microphone as the noise vanishes."""
    frames, inverse_length = mixture.frames, mixture.frames.inverse_length.real
    clean = _coherent(mixture.colour, mixture.level, mixture.dropped, inverse_length, exempt)
    if not maybe(clean):
        return Y
    emphasis, good = mixture.level.to(clean.dtype) ** 2, ~mixture.dropped

    def mean(values: Tensor) -> Tensor:
        return (sounding * values).sum(3, keepdim=True) / sounding.sum(3, keepdim=True).clamp_min(1)

    power = frames.power(unit(mixture.image), pooled=False)
    relative = power / (mean(power) + QUIET**3) + QUIET
    sparsity = -10 * (emphasis * mean(relative.log10())).mean(1, keepdim=True)
    clean = clean * ramp(sparsity + SHORT_SPARSITY * inverse_length, *SPARSITY)
    if mixture.presence is not None and mixture.aim.presence is None:  # a direction
        heard = mixture.colour * good[:, None, :, None]
        along = norm2(unit(mixture.steering[:, :, :1]) @ heard) * inverse(
            norm2(heard).sum(2, keepdim=True)
        )
        clean = clean * ramp((emphasis * along.to(clean.dtype)).mean(1, keepdim=True), *ALIGNED)
    elif mixture.absence is not None:
        absent = (emphasis * mean(mixture.absence[:, :, :1] * relative)).mean(1, keepdim=True)
        clean = clean * ramp(10 * (absent + QUIET).log10(), *ABSENCE)
    return Y + clean * (mixture.project(mixture.image) - Y)


@fused(colour="freq mic mic", level="freq 1 1", dropped="mic", inverse_length="1 1 1", exempt="")
def _coherent(
    colour: Tensor, level: Tensor, dropped: Tensor, inverse_length: Tensor, exempt: Tensor
) -> Tensor:
    """From zero to one, how far there is only one source, (batch, 1, 1, 1)."""
    dtype, count = inverse_length.dtype, (~dropped).sum(1).clamp_min(2)[:, None, None, None]
    channels = unit(colour).to(dtype.to_complex()) * ~dropped[:, None, :, None]
    alike = abs2(channels @ channels.mH).sum((2, 3), keepdim=True)
    coherence = (level.to(dtype) ** 2 * alike).mean(1, keepdim=True)
    coherence = (coherence - count) / (count * (count - 1)) + SHORT_COHERENCE * inverse_length
    return ramp(coherence, *COHERENCE).masked_fill(exempt[:, None, None, None], 0)

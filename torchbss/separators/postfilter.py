"""A gain per bin and frame for the noise that a spatial filter leaves in."""

import torch
from torch import Tensor

from ..linalg import abs2, inverse_root, norm2, unit
from ..smoothing import smooth
from ..weighting import with_absence
from .mixture import Mixture

FLOOR = 1e-2  # as in `priors.Gauss`
SIGNAL_SPAN, NOISE_SPAN = (5, 3), (9, 3)  # bins and frames that a power is averaged over
OVERSHOOT = 1.6
LEAST_GAIN = 0.3  # Lower takes out more noise, but recognisers mind the holes.
TINY = 1e-10

# A recording passes unchanged if its pauses are quiet. For the deepest ones, and for the many
# shallow ones that would show a noise that comes and goes: the output power that counts as a pause,
# and the levels in dB from which the recording starts to pass and passes fully.
CLEAN = (1e-3, -12.0, -17.0), (0.2, -4.0, -6.0)


def postfilter(rows: Tensor, Y: Tensor, mixture: Mixture) -> Tensor:
    """Wiener gains on the outputs Y of `rows`, which are filters on `mixture.frames`.

    The noise in an output has the level that it has in the talker's pauses, and rises and falls
    with what the filter rejects at the same bin and frame.
    """
    frames = mixture.frames
    power = abs2(Y * inverse_root(norm2(rows)))  # on the scale of `frames`
    total = frames.energy()
    pooled, sounding = power.mean(1, keepdim=True), total.sum(1, keepdim=True) > 0
    pauses = with_absence(sounding / (pooled + FLOOR) ** 2, mixture.absence)
    rejected = smooth((total - power).clamp_min(0), *NOISE_SPAN)
    ratio = (pauses * power).sum(3, keepdim=True) / (
        (pauses * rejected).sum(3, keepdim=True) + TINY
    )
    noise = OVERSHOOT * ratio * rejected
    gain = (1 - noise / (smooth(power, *SIGNAL_SPAN) + TINY)).clamp_min(LEAST_GAIN)
    if rows.shape[2] > 1 or mixture.absence is not None:  # Here others are to be taken out too.
        return Y * gain
    return _unless_clean(Y * gain, pooled, sounding, mixture)


def _unless_clean(Y: Tensor, pooled: Tensor, sounding: Tensor, mixture: Mixture) -> Tensor:
    """Fade to the reference microphone as the noise vanishes, when filters only take out speech."""
    frames, image = mixture.frames, mixture.image
    heard = frames.power(unit(image).to(Y.dtype), pooled=True)

    def mean(weight: Tensor) -> Tensor:
        return (weight * heard).sum(3, keepdim=True) / (weight.sum(3, keepdim=True) + TINY) + TINY

    clean = torch.ones_like(heard[..., :1])
    for pause, first, full in CLEAN:
        level = 10 * torch.log10(mean(sounding / (pooled + pause) ** 2) / mean(sounding))
        STAT.append(float(level))
        clean = clean * ((level - first) / (full - first)).clamp(0, 1)
    if not clean.any():
        return Y
    reference = frames.project((image * inverse_root(mixture.level**2)).to(Y.dtype)).spectra()
    return Y + clean * (reference - Y)
STAT=[]

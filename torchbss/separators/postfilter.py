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

# A recording passes unchanged if it is clean by two measures. Each goes from not at all to fully.
PAUSE_DB = -11.0, -15.0  # the level in the talker's deepest pauses, against the mean
COHERENCE = 0.84, 0.9  # between the microphones, which shows a noise that comes and goes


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
    """Fade to the reference microphone as the noise vanishes: a filter would only remove speech."""
    frames, image = mixture.frames, mixture.image
    heard = frames.power(unit(image).to(Y.dtype), pooled=True)

    def mean(weight: Tensor) -> Tensor:
        return (weight * heard).sum(3, keepdim=True) / (weight.sum(3, keepdim=True) + TINY) + TINY

    in_pauses = 10 * torch.log10(mean(sounding / (pooled + FLOOR / 10) ** 2) / mean(sounding))
    channels = unit(mixture.colour.to(Y.dtype)) * ~mixture.dropped[:, None, :, None]
    pairs = (~mixture.dropped).sum(1).view(-1, 1, 1, 1) ** 2
    coherence = abs2(channels @ channels.mH).sum((2, 3), keepdim=True) / pairs.clamp_min(1)
    coherence = (mixture.level.to(heard.dtype) ** 2 * coherence).mean(1, keepdim=True)
    clean = _ramp(in_pauses, *PAUSE_DB) * _ramp(coherence, *COHERENCE)
    if not clean.any():
        return Y
    reference = frames.project((image * inverse_root(mixture.level**2)).to(Y.dtype)).spectra()
    return Y + clean * (reference - Y)


def _ramp(value: Tensor, first: float, full: float) -> Tensor:
    return ((value - first) / (full - first)).clamp(0, 1)

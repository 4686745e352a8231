"""A gain per bin and frame for the noise that a spatial filter leaves in."""

from torch import Tensor

from ..linalg import inverse_root, norm2, precise
from ..ops import Frames
from ..smoothing import smooth
from ..weighting import with_absence
from .clean import unless_clean
from .mixture import Mixture

FLOOR = 1e-2  # as in `priors.Gauss`
SIGNAL_SPAN, NOISE_SPAN = (5, 3), (9, 3)  # bins and frames that a power is averaged over
OVERSHOOT = 1.6
LEAST_GAIN = 0.3  # Lower takes out more noise, but recognisers mind the holes.
TINY = 1e-10


def postfilter(rows: Tensor, filtered: Frames, Y: Tensor, mixture: Mixture) -> Tensor:
    """Wiener gains on Y, the spectra of what `rows` have `filtered` out of `mixture.frames`.

    The noise in an output has the level that it has in the talker's pauses, and rises and falls
    with what the filter rejects at the same bin and frame.
    """
    scale = inverse_root(norm2(precise(rows)))[..., 0].diag_embed()
    power = filtered.power(scale.to(Y.dtype), pooled=False)
    total = mixture.frames.energy()
    pooled, sounding = power.mean(1, keepdim=True), total.sum(1, keepdim=True) > 0
    pauses = with_absence(sounding / (pooled + FLOOR) ** 2, mixture.absence)
    rejected = smooth((total - power).clamp_min(0), *NOISE_SPAN)
    ratio = (pauses * power).sum(3, keepdim=True) / (
        (pauses * rejected).sum(3, keepdim=True) + TINY
    )
    noise = OVERSHOOT * ratio * rejected
    Y = Y * (1 - noise / (smooth(power, *SIGNAL_SPAN) + TINY)).clamp_min(LEAST_GAIN)
    return Y if rows.shape[2] > 1 else unless_clean(Y, sounding, mixture)

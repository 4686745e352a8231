"""A gain per bin and frame for the noise that a spatial filter leaves in."""

import torch
from torch import Tensor

from .._util.branches import maybe
from .._util.checks import check_flag, check_range
from .._util.smoothing import smooth
from ..linalg import diagonal, inverse_root
from ..priors.weighting import with_absence
from .base import Stage
from .clean import unless_clean
from .mixture import Mixture
from .status import Status

FLOOR = 1e-2  # as in `priors.Gauss`
SIGNAL_SPAN, NOISE_SPAN = (5, 3), (9, 3)  # bins and frames that a power is averaged over
OVERSHOOT = 1.6
TINY = 1e-10


class WienerPostFilter(Stage):
    """Multiply outputs (batch, freq, source, frame) by max(least_gain, 1 − 1.6 N / S).

    S is an output's smoothed power. Its noise N has the level that it has in the talker's pauses,
    and rises and falls with what the filter rejects at the same bin and frame.

    Args:
        least_gain: Lower takes out more noise, but recognisers mind the holes.
        pass_clean: Whether a single output fades to the reference microphone if there is no noise.
    """

    def __init__(self, least_gain: float = 0.3, pass_clean: bool = True) -> None:
        super().__init__()
        self.least_gain = check_range(least_gain, "least_gain", "[0, 1]")
        self.pass_clean = check_flag(pass_clean, "pass_clean")

    def forward(self, Y: Tensor, mixture: Mixture) -> Tensor:
        if mixture.frames.channels == 1:
            return Y
        outputs, total = mixture.frames.holding(Y), mixture.frames.energy()
        scale = mixture.level[..., 0] * inverse_root(diagonal(outputs.covariance()))
        power = outputs.power(scale.diag_embed(), pooled=False)  # on the scale of `total`
        pooled, sounding = power.mean(1, keepdim=True), total.sum(1, keepdim=True) > 0
        pauses = with_absence(sounding / (pooled + FLOOR) ** 2, mixture.absence)
        rejected = smooth((total - power).clamp_min(0), *NOISE_SPAN)
        in_pauses = [(pauses * part).sum(3, keepdim=True) for part in (power, rejected)]
        noise = OVERSHOOT * in_pauses[0] / (in_pauses[1] + TINY) * rejected
        cleaned = Y * (1 - noise / (smooth(power, *SIGNAL_SPAN) + TINY)).clamp_min(self.least_gain)
        if self.pass_clean and Y.shape[2] == 1:
            cleaned = unless_clean(cleaned, sounding, mixture)
        copied = (Status.TOO_SHORT | Status.DIVERGED | Status.ONE_CHANNEL).is_set(mixture.status)
        return torch.where(copied.view(-1, 1, 1, 1), Y, cleaned) if maybe(copied) else cleaned

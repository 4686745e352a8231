"""A gain per bin and frame for the noise that a spatial filter leaves in."""

import torch
from torch import Tensor

from .._util.axes import positions, window
from .._util.checks import check_flag, check_range
from .._util.smoothing import smooth
from ..linalg import abs2, inverse_root
from ..ops import cleared, fused
from .base import Stage
from .clean import unless_clean
from .mixture import Mixture
from .status import Status

FLOOR = 1e-2  # as in `priors.Gauss`
SIGNAL_SPAN, NOISE_SPAN = (5, 3), (9, 3)  # bins and frames that a power is averaged over
OVERSHOOT = 1.6
TINY = 1e-10
LEFT_ALONE = Status.TOO_SHORT | Status.DIVERGED | Status.ONE_CHANNEL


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
        frames = mixture.frames
        given = frames.energy(), mixture.level, mixture.absence, frames.lengths, mixture.status
        cleaned, sounding, copied = _gated(Y, *given, self.least_gain)
        if self.pass_clean and Y.shape[2] == 1:
            return unless_clean(cleaned, sounding, mixture, copied)
        return cleaned


@fused(
    Y="freq source frame",
    total="freq 1 frame",
    level="freq 1 1",
    absence="freq talker frame",
    lengths="",
    status="",
)
def _gated(
    Y: Tensor,
    total: Tensor,
    level: Tensor,
    absence: Tensor | None,
    lengths: Tensor,
    status: Tensor,
    least_gain: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The outputs, the frames that are not digital silence, and the items that are left alone."""
    inside, copied = cleared(Y, lengths), LEFT_ALONE.is_set(status)
    energy = abs2(inside.to(level.dtype.to_complex())).sum(3, keepdim=True)
    scale = level * inverse_root(energy / lengths.clamp_min(1)[:, None, None, None])
    power = abs2(inside * scale.to(total.dtype))  # on the scale of `total`
    pooled, sounding = power.mean(1, keepdim=True), total.sum(1, keepdim=True) > 0
    pauses = sounding / (pooled + FLOOR) ** 2
    if absence is not None:  # Outputs beyond the cue's talkers keep their own.
        cued = positions(pauses, 2) < absence.shape[2]
        pauses = pauses * torch.where(cued, window(absence, 2, 0, pauses.shape[2]), 1)
    rejected = smooth((total - power).clamp_min(0), *NOISE_SPAN)
    in_pauses = [(pauses * part).sum(3, keepdim=True) for part in (power, rejected)]
    noise = OVERSHOOT * in_pauses[0] / (in_pauses[1] + TINY) * rejected
    gain = (1 - noise / (smooth(power, *SIGNAL_SPAN) + TINY)).clamp_min(least_gain)
    return Y * gain.masked_fill(copied[:, None, None, None], 1), sounding, copied

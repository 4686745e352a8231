"""Each channel's loudness over time, which tells microphones from other kinds of channel."""

from typing import NamedTuple

from torch import Tensor

from .._util.axes import positions
from ..linalg import diagonal, inverse
from ..ops import fused
from .channels import Channels
from .faults import LEAST_BINS, LEAST_FRAMES

QUIET = 1e-4  # Powers this far under their mean are not told apart.
EDGE = 3  # frames at either end, which reach past the recording


class Loudness(NamedTuple):
    """In it all bins count alike, so no gain or equaliser changes it."""

    levels: Tensor  # (batch, mic, frame), in dB over the channel's mean power; zero if not counted
    counted: Tensor  # (batch, 1, frame): neither an edge, nor padding, nor digital silence
    total: Tensor  # (batch, 1, 1): how many frames are counted
    means: Tensor  # (batch, mic, 1): the more the level varies, the further this is under zero
    distances: Tensor  # (batch, mic, mic): the standard deviation of the gap between two levels

    @staticmethod
    def of(found: Channels) -> "Loudness":
        return Loudness(*_measured(found.probes.flat, found.frames.lengths, found.frames.bins))


@fused(power="mic frame", lengths="")
def _measured(power: Tensor, lengths: Tensor, bins: int) -> tuple[Tensor, ...]:
    time = positions(power, 2)
    inside = (time >= EDGE) & (time < lengths[:, None, None] - EDGE)
    counted = (power.sum(1, keepdim=True) > 0) & inside
    total = counted.sum(2, keepdim=True).clamp_min(1)
    counted = counted & (total >= LEAST_FRAMES) & (bins >= LEAST_BINS)
    scale = total * inverse((power * counted).sum(2, keepdim=True))
    levels = 10 * (power * scale + QUIET).log10() * counted
    means = levels.sum(2, keepdim=True) / total
    centred = (levels - means) * counted
    gram = centred @ centred.mT / total
    own = diagonal(gram)
    distances = (own[:, None] + own[..., None] - 2 * gram).clamp_min(0).sqrt()
    return levels, counted, total, means, distances

"""From a cue to the frames in which its talker is absent."""

import torch
from torch import Tensor

from ..cues import LEAST_GATE, agreement
from ..linalg import TINY, diagonal, inverse_root, unit
from ..ops import Frames, valid

FAINT = 1e-4  # Less presence than this is none, which bounds the gradient of an empty mask.


def presence_along(steering: Tensor, frames: Frames, C: Tensor, live: Tensor) -> Tensor:
    """How well each frame fits the steering rows, (batch, 1, 1, frame), on the live microphones."""
    power = (diagonal(C) * live[:, None]).mean(2)[..., None, None]
    scale = inverse_root(power)
    frames = frames.project((scale * live[:, None].diag_embed()).to(frames.dtype))
    emphasis = power * scale * inverse_root(power.mean(1, keepdim=True))
    along = frames.power(unit(steering).to(frames.dtype), pooled=False)
    return agreement(along, frames.energy(), emphasis.to(along.dtype))


def absence_from(presence: Tensor, lengths: Tensor) -> Tensor:
    """Weights that are large where `presence` is small for its bin, and average one."""
    inside = valid(lengths, presence.shape[3])[:, None, None]

    def relative(values: Tensor) -> Tensor:
        values = torch.where(inside, values, 0)
        return values * lengths.view(-1, 1, 1, 1) / (values.sum(3, keepdim=True) + TINY)

    return relative(1 / (relative(presence + FAINT) + LEAST_GATE))

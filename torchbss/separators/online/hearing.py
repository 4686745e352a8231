"""A frame's level, which microphones work, and how much is to be learned from it."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...linalg import abs2
from ..screening import DEAD
from .state import Memory

QUIETEST, LOUDEST = 1e-24, 1e30  # the range of powers that single precision can work on
TINY = 1e-12  # keeps quotients of normalised quantities, and their gradients, finite

# In frames.
LEVEL_MEMORY = 200
SHARE_MEMORY = 1.5
RESTART = 32  # what the past counts for when a microphone comes back
MOST_FRAMES = 1e6

# Ratios of power to the level.
LARGEST_RISE = 2.0  # of the level in one frame, so that a click cannot hold it up for minutes
PAUSE = 1e-2  # quieter frames teach less, so that a pause does not make the stream forget
REVIVED = 1e-2  # a dead microphone that reaches this is taken back


class Heard(NamedTuple):
    x: Tensor  # the frame; zero where a microphone is dead, and if the frame is unusable
    gain: Tensor
    u: Tensor  # x times the gain, at a power near one
    live: Tensor  # one or zero per microphone
    pace: Tensor  # from zero to one, how much the frame is to teach
    number: Tensor  # the frames so far, counted by their pace; at least one
    silent: Tensor
    broken: Tensor

    def rate(self, memory: Tensor | float) -> Tensor:
        """The frame's part in a running mean. Until that is `memory` long, it is a plain mean."""
        return self.pace / self.number.clamp_max(memory)


def blend(mean: Tensor, value: Tensor, rate: Tensor | float) -> Tensor:
    return (1 - rate) * mean + rate * value


def hear(x: Tensor, old: Memory, own_level: float) -> tuple[Heard, Memory]:
    """`own_level` is the frame's own part in the level that it is divided by."""
    finite = abs2(x) < LOUDEST
    x = torch.where(finite, x, 0)
    broken = (~finite).sum(2, keepdim=True).sum(1, keepdim=True) > 0
    powers = abs2(x).mean(1, keepdim=True)
    power = powers.mean(2, keepdim=True)
    silent = ~(power > QUIETEST) & ~broken
    usable = ~silent & ~broken

    level = blend(old.level, power, usable / (old.frames + 1).clamp_max(LEVEL_MEMORY))
    # The first frames hold only the stream's beginning, so there the level may rise freely.
    level = torch.where(old.frames > RESTART, level.clamp_max(LARGEST_RISE * old.level), level)
    scale = blend(level, power, own_level).clamp_min(power / LEVEL_MEMORY)
    gain = torch.where(usable, torch.where(usable, scale, 1).rsqrt(), 0)

    shares = blend(old.shares, powers * gain * gain, usable / SHARE_MEMORY)
    dead = _dead(shares, old.dead)
    live = 1 - dead
    # A microphone that drops out is not dead yet, but would spoil what is known about it.
    intact = ~((live * (powers < DEAD * power)).sum(2, keepdim=True) > 0)
    several = live.sum(2, keepdim=True) > 1
    loudness = (power / (PAUSE * level + QUIETEST)).clamp_max(1)
    pace = torch.where(usable & intact & several, loudness, 0)

    relearned = (1 - old.dead).sum(2, keepdim=True) > 1  # without the microphones that were dead
    back = relearned & ((old.dead * live).sum(2, keepdim=True) > 0)
    frames = torch.where(back, old.frames.clamp_max(RESTART), old.frames)
    frames = (frames + pace).clamp_max(MOST_FRAMES)
    x = x * (live * usable)
    heard = Heard(x, gain, x * gain, live, pace, frames.clamp_min(1), silent, broken)
    return heard, old._replace(level=level, frames=frames, shares=shares, dead=dead)


def _dead(shares: Tensor, before: Tensor) -> Tensor:
    """A microphone that fell far under the others stays out until it has a real signal again."""
    typical = shares.mean(2, keepdim=True)
    still_out = (shares < REVIVED) & (shares < typical)
    return torch.where(shares < DEAD * typical, 1, torch.where(still_out, before, 0))

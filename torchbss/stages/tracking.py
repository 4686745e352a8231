"""For a stream: a frame's level, which microphones work, and how much is to be learned from it."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..linalg import TINY, abs2
from .channels import DEAD, is_dead

QUIETEST, LOUDEST = 1e-24, 1e30  # the range of powers that single precision can work on

# In frames.
LEVEL_MEMORY = 200
SHARE_MEMORY = 1.5
RESTART = 32  # what the past counts for when a microphone comes back
MOST_FRAMES = 1e6

# Ratios of power to the level.
LARGEST_RISE = 2.0  # of the level in one frame, so that a click cannot hold it up for minutes
ONSET = 10.0
PAUSE = 1e-2  # quieter frames teach less, so that a pause does not make the stream forget

# Ratios to a microphone's usual share of the power.
FAILED = 1e-3
REVIVED = 1e-2

# For a knock.
KNOCK = 5.0  # the least ratio of a frame's power to the usual, by a mean of amplitudes
KNOCK_SHARE = 0.4  # It then counts as a frame with this ratio would.
SETTLING = 8  # frames, before which nothing is usual
EMPTY_BIN = 1e-7  # of the level

LIVELY = 0.2  # the variability of the power from which the past is taken to hold speech


class Levels(NamedTuple):
    """This stage's state. `Memory` describes the fields."""

    level: Tensor
    variability: Tensor
    frames: Tensor
    shares: Tensor
    usual_shares: Tensor
    dead: Tensor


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


def blend(mean: Tensor, value: Tensor | float, rate: Tensor | float) -> Tensor:
    return (1 - rate) * mean + rate * value


def track(x: Tensor, old: Levels, own_level: float) -> tuple[Heard, Levels]:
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
    typical, least = shares.mean(2, keepdim=True), (FAILED * old.usual_shares).clamp_min(DEAD)
    # A dead microphone stays out until it has a real signal again.
    still_out = (shares < REVIVED * old.usual_shares.clamp_min(0.1)) & (shares < typical)
    dead = torch.where(is_dead(shares, typical, least), 1, torch.where(still_out, old.dead, 0))
    live = 1 - dead
    # One that drops out is not dead yet, but would spoil what is known about it.
    intact = ~((live * is_dead(powers, power, least)).sum(2, keepdim=True) > 0)
    loudness = power / (level + QUIETEST)
    pace = torch.where(usable & intact & _several(live), (loudness / PAUSE).clamp_max(1), 0)

    # Steady noise teaches nothing about talkers, so a much louder present takes its place.
    variability = blend(old.variability, ((loudness - 1) ** 2).clamp_max(1), pace / LEVEL_MEMORY)
    outweighed = torch.where(power > ONSET * old.level, old.level / (level + QUIETEST), 1)
    frames = old.frames * blend(outweighed, 1, (variability / LIVELY).clamp_max(1) ** 2)
    back = _several(1 - old.dead) & ((old.dead * live).sum(2, keepdim=True) > 0)
    frames = (torch.where(back, frames.clamp_max(RESTART), frames) + pace).clamp_max(MOST_FRAMES)

    x = x * (live * usable)
    heard = Heard(x, gain, x * gain, live, pace, frames.clamp_min(1), silent, broken)
    usual = blend(old.usual_shares, shares / (typical + TINY), live * heard.rate(LEVEL_MEMORY))
    return heard, Levels(level, variability, frames, shares, usual, dead)


def without_knocks(heard: Heard, level: Tensor, spectrum: Tensor) -> Heard:
    """A frame that is far louder than usual in most bins teaches next to nothing.

    Blind separation would take it for the talker. A sound that lasts soon becomes usual.
    """
    usual = level * (spectrum + EMPTY_BIN) + QUIETEST
    ratio = abs2(heard.x).mean(2, keepdim=True) / usual
    excess = (ratio.clamp_max(1e6) + TINY).sqrt().mean(1, keepdim=True) ** 2
    is_knock = (excess > KNOCK) & (heard.number > SETTLING)
    share = torch.where(is_knock, KNOCK_SHARE / excess.clamp_min(KNOCK), 1)
    return heard._replace(pace=heard.pace * share)


def _several(live: Tensor) -> Tensor:
    """With one microphone there is nothing to learn."""
    return live.sum(2, keepdim=True) > 1

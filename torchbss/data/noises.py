"""Synthetic noises, for the kinds that a small collection of recordings lacks."""

import math
import random

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from .._util.fft import irfft
from .rooms import convolve


class Dice(random.Random):
    """Random numbers for Python and for torch, from one seed."""

    def __init__(self, seed: str) -> None:
        super().__init__(seed)
        self.generator = torch.Generator().manual_seed(self.getrandbits(63))

    def __call__(self, probability: float) -> bool:
        return self.random() < probability

    def log_uniform(self, least: float, most: float) -> float:
        return math.exp(self.uniform(math.log(least), math.log(most)))

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator)

    def curve(self, size: int, knots: int) -> Tensor:
        """A broken line through normal values."""
        values = self.normal(1, 1, max(knots, 2))
        return interpolate(values, size, mode="linear", align_corners=True)[0, 0]


def synthetic(samples: int, rate: int, dice: Dice) -> Tensor:
    kind = dice.choices([_hiss, _knocks, _hum, _notes], [4, 3, 1, 2])[0]
    return kind(samples, rate, dice)


def _hiss(samples: int, rate: int, dice: Dice) -> Tensor:
    """Steady, gusting or throbbing."""
    seconds = samples / rate
    swell = dice.uniform(0, 1) ** 2 * dice.curve(samples, round(seconds * dice.log_uniform(1, 20)))
    if dice(0.3):
        beat = torch.linspace(0, 2 * math.pi * seconds * dice.log_uniform(1, 30), samples)
        swell += dice.uniform(0, 1.5) * beat.sin()
    return dice.normal(samples) * swell.exp()


def _knocks(samples: int, rate: int, dice: Dice) -> Tensor:
    """Clicks, steps and clinking dishes."""
    total, time = 1e-3 * dice.normal(samples), torch.arange(rate // 2) / rate
    for _ in range(dice.randint(1, 2)):
        pulses = torch.zeros(samples)
        for _ in range(math.ceil(samples / rate * dice.log_uniform(0.3, 10))):
            pulses[dice.randrange(samples)] = dice.log_uniform(0.1, 1)
        sound = dice.normal(len(time)) * (-time / dice.log_uniform(0.002, 0.08)).exp()
        for _ in range(dice.choice([0, 0, 2, 5])):
            ring = (2 * math.pi * dice.log_uniform(150, 7000) * time).sin()
            sound += dice.random() * ring * (-time / dice.log_uniform(0.01, 0.2)).exp()
        total += convolve(pulses, sound)
    return total


def _harmonics(pitch: Tensor, rate: int, dice: Dice) -> Tensor:
    """A random waveform, played at a pitch in Hz for each sample."""
    count = max(min(int(rate / 2 / pitch.max()), dice.choice([1, 4, 12, 40])), 1)
    partials = torch.view_as_complex(dice.normal(count + 1, 2))
    partials *= torch.arange(count + 1.0).clamp_min(1) ** -dice.uniform(0, 1.5)
    partials[0] = 0
    period = irfft(partials, 4096) * 4096
    return period[(pitch.double().cumsum(0) * (4096 / rate)).long() % 4096]


def _hum(samples: int, rate: int, dice: Dice) -> Tensor:
    """Mains, motors and sirens."""
    drift = dice.choice([0, 0.01, 0.2]) * dice.curve(samples, dice.randint(2, 6))
    tone = _harmonics(dice.log_uniform(45, 1500) * drift.exp(), rate, dice)
    return tone + dice.log_uniform(0.01, 1) * dice.normal(samples)


def _notes(samples: int, rate: int, dice: Dice) -> Tensor:
    """A few voices of plucked or held notes."""
    total, time = 1e-2 * dice.normal(samples), torch.arange(samples)
    for _ in range(dice.randint(1, 3)):
        length = round(rate * dice.log_uniform(0.12, 1))
        steps = (5 * dice.normal(samples // length + 1)).round()[time // length]
        fading = (time % length * (-dice.uniform(0, 5) / length)).exp()
        total += fading * _harmonics(dice.log_uniform(80, 900) * 2 ** (steps / 12), rate, dice)
    return total

"""Impulse responses of box-shaped rooms, by the image method."""

import math
from functools import cache

import torch
from torch import Tensor

from .._util.fft import irfft
from ..cues import SPEED_OF_SOUND
from ..linalg import unit

ORDER = 7  # reflections along each axis
HALF_TAPS = 8  # of the fractional delay filter
PHASES = 1024  # Delays are rounded to this part of a sample.
EXACT = 6  # reflections in all; `long_response` samples the images beyond
IMAGES_PER_METRE = 10
LONGEST = 0.75  # seconds of a tail


def impulse_response(room: Tensor, source: Tensor, mics: Tensor, rt60: float, rate: int) -> Tensor:
    """From a point to microphones (mic, 3) in a box with sides `room`; (mic, tap)."""
    return _heard(*_mirrored(room, source, _tables()[0], rt60), mics, rate)


def long_response(
    room: Tensor, source: Tensor, mics: Tensor, rt60: float, rate: int, generator: torch.Generator
) -> Tensor:
    """The same with its whole tail, for which a random sample of the far images stands."""
    cells = _tables()[0]
    images, gains = _mirrored(room, source, cells[cells.abs().sum(1) <= EXACT], rt60)
    reach = SPEED_OF_SOUND * min(rt60, LONGEST)
    count = round(reach * IMAGES_PER_METRE)
    distance = reach * torch.rand(count, generator=generator)
    far = distance[:, None] * unit(torch.randn(count, 3, generator=generator))
    walls = (far.abs() / room).sum(1)
    stands_for = (
        4 * math.pi * distance**2 / (IMAGES_PER_METRE * room.prod()) * (walls > EXACT + 0.5)
    )
    weak = _reflection(room, rt60) ** walls * stands_for.sqrt()
    weak *= torch.randn(count, generator=generator).sign()
    return _heard(torch.cat([images, mics.mean(0) + far]), torch.cat([gains, weak]), mics, rate)


def _reflection(room: Tensor, rt60: float) -> Tensor:
    surface = 2 * (room * room.roll(1)).sum()
    return (1 - (0.161 * room.prod() / (surface * rt60)).clamp_max(1)).sqrt()  # Sabine


def _mirrored(room: Tensor, source: Tensor, cells: Tensor, rt60: float) -> tuple[Tensor, Tensor]:
    images = cells * room + torch.where(cells % 2 == 0, source, room - source)
    # Reflections flip the sign, or they would pile up into a boom at 0 Hz.
    return images, (-_reflection(room, rt60)) ** cells.abs().sum(1)


def _heard(images: Tensor, gains: Tensor, mics: Tensor, rate: int) -> Tensor:
    distance = torch.cdist(mics, images, compute_mode="donot_use_mm_for_euclid_dist")
    delay = (distance * (PHASES * rate / SPEED_OF_SOUND)).round().long()
    taps = (delay // PHASES)[..., None] + torch.arange(1, 2 * HALF_TAPS + 1)
    arrivals = (gains / distance)[..., None] * torch.embedding(_tables()[1], delay % PHASES)
    response = torch.zeros(len(mics), int(delay.max()) // PHASES + 2 * HALF_TAPS + 1)
    return response.scatter_add_(1, taps.flatten(1), arrivals.flatten(1))


def convolve(signal: Tensor, response: Tensor) -> Tensor:
    """The first len(signal) samples of the convolution."""
    size = len(signal) + response.shape[-1]
    size += -size % (1 << max(size.bit_length() - 4, 0))  # a size with small factors
    spectrum = torch.fft.rfft(signal, size) * torch.fft.rfft(response, size)
    return irfft(spectrum, size)[..., : len(signal)]


@cache
@torch.inference_mode(False)
def _tables() -> tuple[Tensor, Tensor]:
    """The mirrored rooms, (cell, 3), and a windowed sinc for each fractional delay."""
    cells = torch.cartesian_prod(*[torch.arange(-ORDER, ORDER + 1)] * 3)
    times = torch.arange(1 - HALF_TAPS, HALF_TAPS + 1) - torch.arange(PHASES)[:, None] / PHASES
    return cells, torch.cos(math.pi / 2 * times / HALF_TAPS) ** 2 * torch.sinc(times)

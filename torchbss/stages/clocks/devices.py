"""Which channels share a clock, and how those clocks run against each other."""

import math
from dataclasses import dataclass
from functools import cache
from itertools import permutations
from typing import NamedTuple

import torch
from torch import Tensor

from ...linalg import inverse
from ..channels import is_dead
from .pairs import COHERENT, SHORT, Comparison, compare, in_step, onsets, rough_offset

ACOUSTIC = 0.015  # seconds, or 5 m. An offset under this may be the sound's own travel.
SLIP = 1e-4  # seconds over the recording, within which two drifts are the same
LATENCY = 0.07  # seconds
LIVELY = 3.0  # dB of range, under which channels give only hiss or hum
PAIRS = 2  # of channels that a comparison uses
MOST_FRAMES = 128  # of each half, for `in_step`


class Clocks(NamedTuple):
    """What is heard at time t on the output's clock, a channel has at offset + (1 + drift) t.

    Each is (mic,), or in a `Fit` (batch, mic).
    """

    offset: Tensor  # seconds; positive for a device that started earlier
    drift: Tensor  # a ratio; 1e-6 is one ppm
    unaligned: Tensor  # the channels that could not be aligned, and are left out

    @classmethod
    def shared(cls, *shape: int, device: torch.device | None = None) -> "Clocks":
        offset, drift = torch.zeros(2, *shape, device=device)
        return cls(offset, drift, torch.zeros(shape, dtype=torch.bool, device=device))

    @property
    def moved(self) -> Tensor:
        return (self.offset != 0) | (self.drift != 0)

    def same(self) -> Tensor:
        """Whether two channels share a clock, (mic, mic)."""
        return (self.offset[:, None] == self.offset) & (self.drift[:, None] == self.drift)


@dataclass(eq=False)
class Device:
    channels: list[int]
    family: int  # The devices of a family are aligned to its first.
    offset: float = 0.0
    drift: float = 0.0


@torch.no_grad()
def find_clocks(wave: Tensor, rate: float, reference: int | None = None) -> Clocks:
    """For one recording, (mic, sample). The `reference`, by default channel 0, keeps its clock.

    Of groups that cannot be aligned with each other, the reference's is kept, or else the best.
    Dead or steady channels, and a single one that has nothing in common with the others, are left
    as they are, for screening to deal with.
    """
    wave, clocks = wave.detach(), Clocks.shared(len(wave))
    wave = wave - wave.mean(1, keepdim=True)
    power = (wave * inverse(wave.abs().max())).square().mean(1, keepdim=True)
    wave = (wave * inverse(wave.abs().amax(1, keepdim=True)) * ~is_dead(power, power.max())).float()
    if len(plain_groups := _in_step(wave, rate)) == 1:  # So far a GPU has done the work.
        return clocks
    wave = wave.cpu()
    devices = _devices(wave, plain_groups, rate, reference or 0)
    families: dict[int, list[int]] = {}
    for device in devices:
        clocks.offset[device.channels], clocks.drift[device.channels] = device.offset, device.drift
        families.setdefault(device.family, []).extend(device.channels)
    groups = [own for own in families.values() if len(own) > 1]
    if len(groups) > 1 and (arrays := [own for own in groups if _range(wave[own], rate) > LIVELY]):
        best = max(
            arrays,
            key=lambda own: (reference in own, _range(wave[own], rate) + 10 * math.log10(len(own))),
        )
        clocks.unaligned[[k for own in arrays if own is not best for k in own]] = True
        clocks.offset[clocks.unaligned], clocks.drift[clocks.unaligned] = 0, 0
    return clocks


def _devices(wave: Tensor, groups: list[list[int]], rate: float, first: int) -> list[Device]:
    seconds, devices = wave.shape[1] / rate, list[Device]()
    rises = cache(lambda channels: onsets(wave[[*channels]], rate))

    def against(known: Device, channels: list[int]) -> Comparison:
        count = min(len(known.channels), len(channels), PAIRS)
        nearest = sorted(known.channels, key=lambda k: abs(k - channels[0]))
        theirs, own = tuple(nearest[:count]), tuple(channels[:count])
        pair = wave[[*theirs]], wave[[*own]]
        shift = rough_offset(rises(theirs), rises(own), rate)
        shifts = {0, shift} if abs(shift) > SHORT * rate else {0}
        best = max((compare(*pair, n, rate) for n in shifts), key=lambda found: found.coherence)
        # Onsets that coincide show one clock too, where the phases say nothing.
        coincide = best.coherence < COHERENT and not shift
        return Comparison(0, 0, math.inf, False) if coincide else best

    def placed(channels: list[int]) -> Device:
        """Their device. Neighbouring channels most often share one, so the last is tried first."""
        own = Device([], len(devices))
        largest = max(devices, key=lambda device: len(device.channels), default=own)
        for known in dict.fromkeys([*devices[-1:], *devices[:1], largest][: 3 * len(devices)]):
            if (found := against(known, channels)).coherence > COHERENT:
                if abs(found.offset + found.drift * seconds / 2) < ACOUSTIC and not found.drifts:
                    return known
                own.family = known.family
                own.offset = found.offset + known.offset * (1 + found.drift)
                own.drift = (1 + known.drift) * (1 + found.drift) - 1
                alike = (d for d in devices if d is not known and _alike(d, own, seconds))
                return next(alike, own)
        return own

    for channels in sorted(groups, key=lambda own: (first not in own, own)):
        if wave[channels].any():
            device = placed(channels)
            devices += [] if device.channels else [device]
            device.channels += channels
    return _without_latency(devices, seconds)


def _without_latency(devices: list[Device], seconds: float) -> list[Device]:
    """A single channel that only lags an array a little is that device's own processed mix."""
    for lone, host in permutations(devices, 2):
        is_pair = len(lone.channels) == 1 < len(host.channels) and lone.family == host.family
        is_steady = abs(lone.drift - host.drift) * seconds < SLIP
        if is_pair and is_steady and 0 < lone.offset - host.offset < LATENCY:
            if lone.offset == lone.drift == 0:  # It is the family's first, so the host is too.
                offset, drift = host.offset, host.drift
                for device in (d for d in devices if d.family == host.family):
                    device.offset, device.drift = device.offset - offset, device.drift - drift
            lone.offset, lone.drift = host.offset, host.drift
    return devices


def _alike(a: Device, b: Device, seconds: float) -> bool:
    is_near = abs(a.offset - b.offset) < ACOUSTIC and abs(a.drift - b.drift) * seconds < SLIP
    return a.family == b.family and is_near


def _in_step(wave: Tensor, rate: float) -> list[list[int]]:
    """Groups of channels that plainly share a clock."""
    frames = min(int(wave.shape[1] / (2 * SHORT * rate)), MOST_FRAMES)
    lengths = torch.full((1,), wave.shape[1], device=wave.device)
    pairs = in_step(wave[None], lengths, rate, frames)[0].cpu()
    linked = (pairs | pairs.T).float() + torch.eye(len(wave))
    for _ in range(len(wave).bit_length()):  # Each squaring doubles the length of a chain.
        linked = (linked @ linked).clamp_max(1)
    return [row.nonzero()[:, 0].tolist() for row in linked.unique(dim=0)]


def _range(wave: Tensor, rate: float) -> float:
    """The dB by which loud frames lie over quiet ones."""
    size = round(SHORT * rate)
    power = wave.unfold(1, size, size).var(2).mean(0)
    quiet, loud = power.masked_fill(power == 0, torch.nan).nanquantile(torch.tensor([0.15, 0.85]))
    return 10 * float((loud / quiet).log10())

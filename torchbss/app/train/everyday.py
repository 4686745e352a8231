"""The scenes that the speech prior learns from: any array, room, noise and level.

Sources are mixed as spectra of a whole scene, so convolution is circular. The first part of each
scene, into which the end echoes, is cut off.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fft import rfft

from ..._util.checks import MAX_MICS, check_count, check_range
from ..._util.fft import irfft
from ...cues import SPEED_OF_SOUND
from ...data import noises
from ...data.noises import Dice
from ...data.rooms import HALF_TAPS, long_response
from ...data.scenes import LEVEL
from ...linalg import inverse_root, unit
from .examples import Source, decoded

GRAIN = 5120  # samples. Scenes are a multiple of it, so that every speed gives a quick transform.
LEAD = 0.5  # seconds that are cut off
EARLY = 0.016, 0.040  # seconds after the direct sound, between which the target's echoes fade
# In twentieths.
TALKER_SPEEDS = 16, 18, 18, 20, 20, 20, 20, 21, 22, 24
NOISE_SPEEDS = 10, 14, 16, 18, 20, 20, 20, 22, 24, 28, 32
RIVALRY = 8.0  # dB. With a second talker closer than this in level, several talk at once.
TIE = 2.0  # dB. Closer than this, either may be kept, so that the prior learns to choose.


class Lesson(NamedTuple):
    wave: Tensor  # (mic, sample)
    early: (
        Tensor  # (2, sample) either talker that may be kept, at microphone 0, without late echoes
    )
    dry: Tensor  # (2, sample) the same with no room, a millisecond earlier
    facts: Tensor  # (2,) whether there is speech, and whether several talk at once


@dataclass(frozen=True)
class Everyday:
    """Lessons by (epoch, index). Each group of `batch_size` draws its `mics` and `seconds`."""

    speech: Sequence[Source]
    noise: Sequence[Source]
    rate: int
    seed: int
    mics: Sequence[int]
    seconds: Sequence[float]
    batch_size: int = 1
    _lengths: list[float] = field(default_factory=list, init=False, repr=False)

    def __post_init__(self) -> None:
        if not all(isinstance(v, list | tuple) and v for v in (self.mics, self.seconds)):
            raise ValueError("recipe.mics and recipe.seconds must be lists to draw from")
        for count in self.mics:
            check_count(count, "recipe.mics", 1, MAX_MICS)
        for length in self.seconds:
            check_range(length, "recipe.seconds", "[0.5, 120]")

    def __getitem__(self, key: tuple[int, int]) -> Lesson:
        group = Dice(f"{self.seed} {key[0]} {key[1] // self.batch_size} group")
        mics, samples = group.choice(self.mics), round(group.choice(self.seconds) * self.rate)
        dice = Dice(f"{self.seed} {key}")
        size = GRAIN * math.ceil((samples + LEAD * self.rate) / GRAIN)
        room = Room(mics, size, self.rate, dice)
        talker = self._talker(room, samples, dice)  # the microphones, then early and dry
        talker *= inverse_root(talker[0].square().mean())
        total, speaks, several = talker[:mics].clone(), not dice(0.04), False
        if not speaks:
            total, talker = 0 * total, 0 * talker
        if not speaks or not dice(0.06):
            snr = dice.uniform(-5, 12) if dice(0.65) else dice.uniform(12, 40)
            noise = self._noise(room, samples, dice, babble=speaks)
            total += noise * 10 ** (-max(snr, 15 * room.has_headset) / 20) * room.noise_gains
        other = talker[mics:]
        if speaks and mics > 1 and not room.has_headset and dice(0.25):
            ratio = dice.choice([dice.uniform(0, TIE), dice.uniform(0, 6), dice.uniform(10, 20)])
            rival = irfft(self._voice(size, dice) * room.response(room.seat()))[:, -samples:]
            rival *= inverse_root(rival[0].square().mean()) * 10 ** (-ratio / 20)
            total, several = total + rival[:mics], ratio < RIVALRY
            other = rival[mics:] if ratio < TIE else other
        hiss = 10 ** (dice.uniform(-70, -30) / 20) * dice.normal(mics, samples)
        every = torch.cat([total * room.gains + hiss, talker[mics:], other])
        if dice(0.1):  # a lower sample rate, or a codec
            cut = dice.choice([4000, 4000, 3400, 5500, 7000]) * samples // self.rate
            every = irfft(rfft(every)[:, :cut], samples)
        every *= LEVEL * inverse_root(every[0].square().mean())
        early, dry = every[mics:].unflatten(0, (2, 2)).unbind(1)
        return Lesson(every[:mics], early, dry, torch.tensor([speaks, several]).float())

    def _talker(self, room: "Room", samples: int, dice: Dice) -> Tensor:
        """Mostly one who stays put. Some move, and some hand over to another."""
        voice = self._voice(room.size, dice, samples)
        heard = irfft(voice * room.response(room.talker))[:, -samples:]
        if room.count == 1 or room.has_headset or not dice(0.12):
            return heard
        if dice(0.6):
            place = room.inside(room.talker + dice.log_uniform(0.01, 0.2) * unit(dice.normal(3)))
            moved = irfft(voice * room.response(place))[:, -samples:]
            return heard.lerp(moved, torch.linspace(0, 1, samples))
        other = irfft(self._voice(room.size, dice) * room.response(room.seat()))[:, -samples:]
        other *= dice.log_uniform(0.6, 1.6) * heard[0].std() / (other[0].std() + 1e-9)
        turn = (torch.arange(samples) - dice.uniform(0.3, 0.7) * samples) / (0.02 * self.rate)
        return heard.lerp(other, turn.sigmoid())

    def _voice(self, size: int, dice: Dice, target: int = 0) -> Tensor:
        """A spectrum. A `target` is sure to speak in so many last samples, but may pause long."""
        speed = dice.choice(TALKER_SPEEDS)
        needed, last = size * speed // 20, target * speed // 20
        wave = self._excerpt(self.speech, needed, dice)
        if target:
            loudest = int(wave.abs().argmax())
            if loudest < needed - last and wave[-last:].std() < 0.7 * wave.std():
                wave = wave.roll(needed - dice.randint(last // 4, 3 * last // 4) - loudest)
            elif target > 2 * self.rate and dice(0.2):
                kept = dice.uniform(0.15, 0.45) * last
                middle = max(loudest, needed - last + kept)
                away = (torch.arange(needed) - middle).abs()
                wave = wave * ((kept - away) / (0.01 * self.rate)).sigmoid()
        return _spectrum(wave, size) * _equaliser(size, dice.uniform(0, 4), dice)

    def _noise(self, room: "Room", samples: int, dice: Dice, babble: bool) -> Tensor:
        """One or two kinds, each from one place or from all around, with a power of one."""
        total, size = torch.zeros(room.count, samples), room.size
        for layer in range(dice.choice([1, 1, 2])):
            kind = dice.choices(["recorded", "synthetic", "babble"], [6, 2.5, 1.7 * babble])[0]
            places = dice.choice([1, 1, 1, 2, 5, 8] if room.count > 1 else [1, 1, 2])
            if kind == "babble":
                sources = [self._voice(size, dice) for _ in range(dice.randint(4, 7))]
            elif kind == "recorded" and self.noise:
                needed = size * dice.choice(NOISE_SPEEDS) // 20
                chosen = dice.choices(self.noise, [min(s.seconds, 60) ** 0.7 for s in self.noise])
                waves = (self._excerpt(chosen, needed, dice) for _ in range(places))
                sources = [_spectrum(wave, size) for wave in waves]
            else:
                wave = noises.synthetic(size, self.rate, dice)
                sources = [rfft(wave.roll(dice.randrange(size))) for _ in range(places)]
            if room.count == 1:  # One response will do.
                sources = [torch.stack(sources).sum(0)]
            heard = sum(source * room.noise_response() for source in sources)
            colour = _equaliser(size, dice.uniform(0, 3 if kind == "babble" else 9), dice)
            if kind == "synthetic" or (kind == "recorded" and dice(0.3)):
                colour *= (torch.linspace(0, 8000, len(colour)) + 80) ** -dice.uniform(0, 1.1)
            wave = irfft(heard * colour)[:, -samples:]
            total += wave * inverse_root(wave.square().mean()) * dice.log_uniform(0.2**layer, 1)
        return total * inverse_root(total.square().mean())

    def _excerpt(self, sources: Sequence[Source], samples: int, dice: Dice) -> Tensor:
        """From anywhere in one of them, and looped if need be. Longer ones are likelier."""
        if sources is self.speech and not self._lengths:
            self._lengths.extend(torch.tensor([s.seconds for s in sources]).cumsum(0).tolist())
        lengths = self._lengths if sources is self.speech else None
        wave = decoded(dice.choices(sources, cum_weights=lengths)[0], self.rate, dice)
        start = dice.randrange(len(wave) - samples + 1 if len(wave) >= samples else len(wave))
        wave = wave if len(wave) >= samples else wave.repeat(samples // len(wave) + 2)
        wave = wave[start : start + samples]
        return wave * inverse_root(wave.square().mean())


class Room:
    """A box with an array of `count` microphones and a talker. Responses are spectra."""

    def __init__(self, count: int, size: int, rate: int, dice: Dice) -> None:
        self.count, self.size, self.rate, self.dice = count, size, rate, dice
        self.sides = torch.tensor(
            [dice.uniform(3.5, 10), dice.uniform(3, 8), dice.uniform(2.4, 3.6)]
        )
        self.rt60 = dice.uniform(0.05, 0.15) if dice(0.08) else dice.uniform(0.15, 0.85)
        self.damping = dice.uniform(0, 8) * dice(0.6)  # of high frequencies, in nepers a second
        self.centre = self.sides * torch.tensor([dice.uniform(0.25, 0.75) for _ in range(3)])
        self.centre[2] = dice.uniform(0.7, 1.5)
        self.mics = self.inside(self.centre + _array(count, dice), 0.05)
        self.talker, self.has_headset = self.seat(), dice(0.07)
        self.gains = 10 ** (dice.choice([0.5, 1, 1, 4]) * dice.normal(count, 1) / 20)
        self.gains[0], self.noise_gains = 1, torch.ones(count, 1)
        if self.has_headset:
            self.mics[0] = self.talker + dice.log_uniform(0.01, 0.1) * unit(dice.normal(3))
            nearness = torch.dist(self.mics[0], self.talker) / torch.dist(self.centre, self.talker)
            self.gains[1:] /= nearness
            self.noise_gains[1:] = 3 * nearness * dice.log_uniform(0.5, 3)
            self.noise_gains[0] = dice.log_uniform(0.03, 0.5)

    def inside(self, place: Tensor, margin: float = 0.3) -> Tensor:
        return torch.minimum(place.clamp_min(margin), self.sides - margin)

    def seat(self) -> Tensor:
        far = self.dice.uniform(0.6, 3) if self.dice(0.75) else self.dice.uniform(0.25, 0.7)
        towards = unit(self.dice.normal(3) * torch.tensor([1, 1, 0.2]))
        return self.inside(self.centre + far * towards)

    def response(self, place: Tensor) -> Tensor:
        """To each microphone, then the early part of the first, then the dry sound."""
        taps = self._taps(place, self.rt60)
        arrival = HALF_TAPS + self.rate * float(torch.dist(place, self.mics[0])) / SPEED_OF_SOUND
        after = ((torch.arange(taps.shape[1]) - arrival) / self.rate).clamp_min(0)
        if self.damping:
            dull = taps.lerp(taps.roll(1, 1), 0.25) + 0.25 * (taps.roll(-1, 1) - taps)
            taps = dull.lerp(taps, (-self.damping * after).exp())
        early = taps[0] * ((EARLY[1] - after) / (EARLY[1] - EARLY[0])).clamp(0, 1)
        dry = torch.zeros_like(early)
        dry[max(round(arrival - self.rate / 1000), 0)] = early.norm()
        return rfft(torch.cat([taps, early[None], dry[None]]), self.size)

    def noise_response(self) -> Tensor:
        shares = torch.rand(3, generator=self.dice.generator)
        taps = self._taps(self.inside(shares * self.sides), self.rt60)
        return rfft(taps * inverse_root(taps.square().sum()), self.size)

    def _taps(self, place: Tensor, rt60: float) -> Tensor:
        return long_response(self.sides, place, self.mics, rt60, self.rate, self.dice.generator)


def _array(count: int, dice: Dice) -> Tensor:
    """A line, a ring or a cloud, in any pose; now and then spread over a table."""
    shape, places = dice.choice(["line", "ring", "cloud"]), dice.normal(count, 3) / 2
    if shape == "line":
        places = torch.linspace(-1, 1, count)[:, None] + places[:, :1] / count
        places = places * unit(dice.normal(3) * torch.tensor([1, 1, 0.2]))
    elif shape == "ring":
        angles = 2 * math.pi * (torch.arange(count) / count + dice.random())
        places = torch.stack([angles.cos(), angles.sin(), 0 * angles], 1).roll(int(dice(0.2)), 1)
    return places * (dice.uniform(0.3, 1) if dice(0.05) else dice.log_uniform(0.02, 0.17))


def _spectrum(wave: Tensor, size: int) -> Tensor:
    """Of the wave, sped up or slowed down to `size` samples."""
    spectrum = rfft(wave)[: size // 2 + 1]
    return torch.cat([spectrum, spectrum.new_zeros(size // 2 + 1 - len(spectrum))])


def _equaliser(size: int, decibels: float, dice: Dice) -> Tensor:
    """Smooth random gains, with more detail at low frequencies."""
    curve = (decibels * math.log(10) / 20 * dice.curve(1024, dice.randint(3, 14))).exp()
    return curve[(1023 * torch.linspace(0, 1, size // 2 + 1).sqrt()).long()]

"""Training examples: the user's mixtures, or scenes simulated from speech and noise.

An example depends only on its key, so a run is the same with any workers and after a resume.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._util.checks import check_count, check_span
from ..._util.fft import irfft
from ...data import scenes
from ...data.resampling import resample
from ...data.utterance import Reader, Utterance

KEPT_SECONDS, KEPT_SAMPLES = 100, 1 << 30  # Short sources stay decoded, up to so much in all.
LONGEST = 120  # seconds of an utterance that has to be taken whole
GAINS = -6, 6  # dB, of a noise source


class Example(NamedTuple):
    wave: Tensor  # (mic, sample)
    references: Tensor | None  # (talker, mic, sample)
    text: str | None


class Batch(NamedTuple):
    wave: Tensor  # (batch, mic, sample)
    lengths: Tensor
    references: Tensor | None  # (batch, talker, mic, sample)
    texts: list[str | None]


def collate(examples: Sequence[Example]) -> Batch:
    waves, references, texts = zip(*examples, strict=True)
    lengths = [wave.shape[1] for wave in waves]

    def stacked(parts: Sequence[Tensor]) -> Tensor:
        return torch.stack([pad(part, (0, max(lengths) - part.shape[-1])) for part in parts])

    targets = None if references[0] is None else stacked(references)
    return Batch(stacked(waves), torch.tensor(lengths), targets, [*texts])


class Source(NamedTuple):
    """An utterance that has been looked at."""

    utterance: Utterance
    seconds: float
    channels: int
    text: str | None = None  # If there is one, the utterance is taken whole.
    references: tuple[Utterance, ...] = ()


@dataclass(frozen=True)
class Mixtures:
    """Examples by (epoch, index)."""

    sources: Sequence[Source]
    rate: int
    seconds: float
    seed: int

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, key: tuple[int, int]) -> Example:
        source, chance = self.sources[key[1]], random.Random(f"{self.seed} {key}")
        seconds = source.seconds if source.text is not None else min(self.seconds, source.seconds)
        start = chance.uniform(0, source.seconds - seconds)
        wave = _read(source.utterance, self.rate, start, seconds)
        images = [_read(image, self.rate, start, seconds) for image in source.references]
        fitted = [pad(x, (0, wave.shape[1] - x.shape[1])).expand_as(wave) for x in images]
        return Example(wave, torch.stack(fitted) if fitted else None, source.text)


@dataclass(frozen=True)
class Simulation:
    """Examples by (epoch, index). Without `noise`, the noises are synthetic machines."""

    speech: Sequence[Source]
    background: Sequence[Source]
    noise: Sequence[Source]
    rate: int
    seconds: float
    seed: int
    stage: scenes.Stage
    talkers: int = 1
    noises: Sequence[int] = (6, 10)
    babble: Sequence[int] = (0, 5)
    speed: Sequence[float] = (1.0, 1.0)
    used_mics: Sequence[int] | None = None
    batch_size: int = 1  # So many consecutive scenes use the same microphones.

    def __post_init__(self) -> None:
        check_count(self.talkers, "data.talkers", least=1)
        check_span(self.speed, "data.speed", "[0.5, 2]")
        mics = len(self.stage.mics)
        for name, interval in (
            ("noises", "[0, 100]"),
            ("babble", "[0, 100]"),
            ("used_mics", f"[2, {mics}]"),
        ):
            if (span := getattr(self, name)) is not None:
                check_span(span, f"data.{name}", interval)
                for end in span:
                    check_count(end, f"data.{name}")

    def __getitem__(self, key: tuple[int, int]) -> Example:
        chance = random.Random(f"{self.seed} {key}")
        generator = torch.Generator().manual_seed(chance.getrandbits(63))
        near = _drawn(self.speech, self.talkers, chance)
        whole = near[0].text is not None
        first = self._heard(near[0], None if whole else round(self.seconds * self.rate), chance)
        talkers = [first, *(self._heard(source, len(first), chance) for source in near[1:])]

        count, candidates = chance.randint(*self.noises), self.babble[1] + self.talkers
        others = [s for s in _drawn(self.background, candidates, chance) if s not in near]
        voices = min(chance.randint(*self.babble), count) if others and chance.random() < 0.5 else 0
        kinds = _drawn(self.noise, chance.randint(1, 2), chance) if self.noise else []
        far = _drawn(others, voices, chance) + (
            chance.choices(kinds, k=count - voices) if kinds else []
        )
        noises = [self._heard(source, len(first), chance) for source in far]
        noises += [scenes.machine(len(first), generator) for _ in range(count - len(far))]
        noises = [scenes.levelled(noise) * 10 ** (chance.uniform(*GAINS) / 20) for noise in noises]

        stage = self._stage(key)
        images = scenes.simulate(torch.stack(talkers), noises, self.rate, generator, stage)
        return Example(images.sum(0), images[:-1], near[0].text)

    def _stage(self, key: tuple[int, int]) -> scenes.Stage:
        if self.used_mics is None:
            return self.stage
        chance = random.Random(f"{self.seed} {key[0]} {key[1] // self.batch_size}")
        count = chance.randint(*self.used_mics)
        return replace(self.stage, mics=chance.sample(list(self.stage.mics), count))

    def _heard(self, source: Source, samples: int | None, chance: random.Random) -> Tensor:
        """All of its first channel, or so many samples from anywhere in it, at a random speed."""
        speed = chance.uniform(*self.speed)
        if source.seconds <= KEPT_SECONDS:
            wave = decoded(source, self.rate, chance)
        else:
            seconds = source.seconds if samples is None else speed * samples / self.rate
            start = chance.uniform(0, max(source.seconds - seconds, 0))
            wave = _read(source.utterance, self.rate, start, seconds)[0]
        if samples is None:
            samples = max(round(len(wave) / speed), 2)
        else:
            needed = round(speed * samples / 256) * 256 or samples  # a quick size to transform
            start = chance.randrange(len(wave) - needed + 1 if len(wave) >= needed else len(wave))
            wave = wave[(start + torch.arange(needed)) % len(wave)]
        return wave if len(wave) == samples else irfft(torch.fft.rfft(wave), samples)


def _drawn(sources: Sequence[Source], count: int, chance: random.Random) -> list[Source]:
    """Different ones, if there are enough."""
    if count > len(sources):
        return chance.choices(sources, k=count)
    return chance.sample(sources, count)


def decoded(source: Source, rate: int, chance: random.Random) -> Tensor:
    """Its first channel; of a long source, one of its parts."""
    parts = math.ceil(source.seconds / KEPT_SECONDS)
    return _KEPT.part(source, rate, chance.randrange(parts) if parts > 1 else 0, parts)


class Kept:
    """Decoded audio. Examples are drawn evenly, so dropping some for others would gain nothing."""

    def __init__(self) -> None:
        self.waves: dict[tuple, Tensor] = {}
        self.room = KEPT_SAMPLES

    def part(self, source: Source, rate: int, index: int, parts: int) -> Tensor:
        if (wave := self.waves.get(key := (source.utterance, rate, index))) is None:
            seconds = source.seconds / parts
            wave = _read(source.utterance, rate, index * seconds, seconds)[0].clone()
            if len(wave) <= self.room:
                self.waves[key], self.room = wave, self.room - len(wave)
        return wave


_KEPT = Kept()


def _read(utterance: Utterance, rate: int, start: float, seconds: float) -> Tensor:
    with Reader(utterance) as reader:
        first = min(round(start * reader.rate), reader.samples - 1)
        wave = reader.read(first, min(first + round(seconds * reader.rate), reader.samples))
        return resample(wave, reader.rate, rate)

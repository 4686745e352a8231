"""From `data` in the config to batches."""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning import LightningDataModule
from torch.utils.data import DataLoader

from ..._util.checks import check_count, check_flag, check_range
from ...data.corpus import open_corpus, paired
from ...data.corpus.base import digest
from ...data.scenes import SPEECH, TABLET, Stage
from ...data.utterance import UNEVEN, Reader, Utterance
from ..cluster import WORKERS
from .everyday import Everyday
from .examples import LONGEST, Mixtures, Simulation, Source, collate

Keys = list[tuple[int, int]]
Examples = Mixtures | Simulation | Everyday
SORTED = 32  # Utterances are sorted by length within so many batches.
VALIDATION = -1  # the epoch in its keys


class TrainingData(LightningDataModule):
    """Batches for `Training`. The trainer must reload them at every epoch, and leave them unsplit.

    Args:
        data: As in conf/train.yaml.
        mics: The simulated array, by default the CHiME tablet.
        with_text: Whether to give the transcripts that there are. Such utterances are not cropped.
        recipe: The `mics` and `seconds` of `Everyday` scenes, to simulate those instead.
    """

    def __init__(
        self,
        data: dict[str, Any],
        sample_rate: int = 16000,
        seed: int = 0,
        mics: Sequence[Sequence[float]] | None = None,
        with_text: bool = False,
        recipe: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.options, self.seed, self.with_text = data, seed, with_text
        for key in ("batch_size", "scenes", "validation_scenes"):
            check_count(data[key], f"data.{key}", least=1)
        check_count(data["workers"], "data.workers")
        check_range(data["held_out"], "data.held_out", "[0, 1)")
        check_flag(data["allow_pipes"], "data.allow_pipes")
        shared = (
            sample_rate,
            check_range(data["seconds"], "data.seconds", "[0.1, 120]"),
            seed,
        )
        self.training: Examples
        self.validation: Examples
        if recipe is not None:
            if data["mixtures"] or data["references"]:
                raise ValueError("a recipe simulates its scenes: give --speech and --noise")
            self.sources, noise = (self._sources(key, False) for key in ("speech", "noise"))
            self.training, self.validation = (
                Everyday(part, noise, sample_rate, seed, **recipe)
                for part in self._split(self.sources)
            )
        elif data["mixtures"]:
            if data["speech"] or data["noise"]:
                raise ValueError("give either mixtures, or speech and noise to simulate them from")
            self.sources = self._sources("mixtures", with_text, self._paths("references"))
            self.training, self.validation = (
                Mixtures(p, *shared) for p in self._split(self.sources)
            )
        elif data["references"]:
            raise ValueError("references go with mixtures")
        else:
            self.sources = self._sources("speech", with_text)
            stage = Stage(TABLET if mics is None else mics, **data["stage"])
            (used, held_out), noise = self._split(self.sources), self._sources("noise", False)
            names = "talkers", "noises", "babble", "speed", "used_mics", "batch_size"
            options = {name: data[name] for name in names}
            self.training = Simulation(
                used, self.sources if len(used) < 2 else used, noise, *shared, stage, **options
            )
            self.validation = replace(self.training, speech=held_out)

    @property
    def has_references(self) -> bool:
        return not isinstance(self.training, Mixtures) or bool(self.options["references"])

    @property
    def fingerprint(self) -> str:
        """Changes with what the data holds, but not with how its paths are spelled."""
        every = [*self.sources, *getattr(self.training, "noise", ())]
        return digest(repr([(s.utterance.id, *s[1:4], len(s.references)) for s in every]))

    def longest(self, source: Source) -> float:
        """The most seconds that an example made from this source can last."""
        if source.text is None:
            seconds = self.options["seconds"]
            return min(seconds, source.seconds) if isinstance(self.training, Mixtures) else seconds
        slowest = self.training.speed[0] if isinstance(self.training, Simulation) else 1
        return source.seconds / slowest

    def train_dataloader(self) -> DataLoader:
        """For the current epoch. Every process gets as many batches as the others."""
        assert self.trainer is not None
        batches = self._batches(self.training, self.trainer.current_epoch, self.options["scenes"])
        size = self.trainer.world_size
        return self._loader(self.training, (batches * size)[: len(batches) + -len(batches) % size])

    def val_dataloader(self) -> DataLoader:
        assert self.trainer is not None
        batches = self._batches(self.validation, VALIDATION, self.options["validation_scenes"])
        size = self.trainer.world_size
        return self._loader(self.validation, (batches * size)[: max(len(batches), size)])

    def _loader(self, examples: Any, batches: list[Keys]) -> DataLoader:
        assert self.trainer is not None
        if is_everyday := isinstance(examples, Everyday):  # No process then waits for another.
            size = self.options["batch_size"] * self.trainer.world_size
            examples = replace(examples, batch_size=size)
        return DataLoader(
            examples,
            batch_sampler=batches[self.trainer.global_rank :: self.trainer.world_size],
            collate_fn=None if is_everyday else collate,
            num_workers=self.options["workers"],
            multiprocessing_context=WORKERS if self.options["workers"] else None,
            pin_memory=self.trainer.strategy.root_device.type == "cuda",
        )

    def _batches(self, examples: Examples, epoch: int, scenes: int) -> list[Keys]:
        """Mixtures go together if they have as many channels, and a like length."""
        size, chance = self.options["batch_size"], random.Random(f"{self.seed} {epoch}")
        if not isinstance(examples, Mixtures):
            return _cut([(epoch, index) for index in range(scenes)], size)
        alike, batches = defaultdict(list), []
        for index in chance.sample(range(len(examples)), len(examples)):
            alike[examples.sources[index].channels].append((epoch, index))
        for pool in (pool for keys in alike.values() for pool in _cut(keys, SORTED * size)):
            if self.with_text:
                pool.sort(key=lambda key: examples.sources[key[1]].seconds)
            batches += _cut(pool, size)
        return chance.sample(batches, len(batches))

    def _split(self, sources: list[Source]) -> tuple[list[Source], list[Source]]:
        """For training and for validation. With too few, or none held out, both get them all."""
        order = random.Random(0).sample(sources, len(sources))  # the same for every seed
        count = math.ceil(self.options["held_out"] * len(sources)) if len(sources) > 2 else 0
        return (order[count:], order[:count]) if 0 < count < len(order) else (order, order)

    def _paths(self, key: str) -> list[Path]:
        given = self.options[key] or ([SPEECH] if key == "speech" else [])
        return [Path(str(path)) for path in (given if isinstance(given, list) else [given])]

    def _sources(self, key: str, with_text: bool, references: Sequence[Path] = ()) -> list[Source]:
        """Every file is opened now, so that a bad one does not stop a long run."""
        found, pipes = [], self.options["allow_pipes"]
        for path in self._paths(key):
            corpus = open_corpus(path, pipes)
            texts = corpus.texts() if with_text else {}
            images = [paired(corpus, open_corpus(other, pipes)) for other in references]
            for u in corpus.utterances:
                found.append((u, texts.get(u.id), tuple(image[u.id] for image in images)))
        with ThreadPoolExecutor() as pool:
            return [*pool.map(lambda item: _source(*item), found)]


def _source(utterance: Utterance, text: str | None, references: tuple[Utterance, ...]) -> Source:
    with Reader(utterance) as reader:
        seconds = reader.samples / reader.rate
    if text is not None and seconds > LONGEST:
        raise ValueError(
            f"{utterance.id} has a transcript and is over {LONGEST} s; segment it first"
        )
    for reference in references:
        with Reader(reference) as image:
            if abs(image.samples / image.rate - seconds) > UNEVEN:
                raise ValueError(f"{image.name} must be as long as {utterance.id}, {seconds:.2f} s")
            if len(image.slots) not in (1, len(reader.slots)):
                raise ValueError(f"{image.name} must have one channel, or those of {utterance.id}")
    return Source(utterance, seconds, len(reader.slots), text, references)


def _cut(keys: Keys, size: int) -> list[Keys]:
    return [keys[first : first + size] for first in range(0, len(keys), size)]

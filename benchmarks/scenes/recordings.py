"""Reading the downloaded datasets."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from numpy.random import Generator
from scipy.signal import resample_poly

from torchbss.data.files import lines, table

RATE = 16000


class Utterance(NamedTuple):
    path: Path
    text: str


class Recordings:
    """The datasets in a folder. Lists are sorted, since scenes draw from them by position."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def listed(self, dataset: str, pattern: str = "[!.]*") -> list[Path]:
        if not (paths := sorted((self.folder / dataset).glob(pattern))):
            raise FileNotFoundError(f"{self.folder / dataset} is incomplete; delete it and retry")
        return paths

    @cached_property
    def test_clean(self) -> list[list[Utterance]]:
        """For each talker, the utterances of 12 to 28 words, which take about 4 to 12 s."""
        talkers: dict[str, list[Utterance]] = {}
        for listing in self.listed("test-clean", "**/*.trans.txt"):
            for name, text in table(listing).items():
                if 12 <= len(text.split()) <= 28:
                    utterance = Utterance(listing.with_name(f"{name}.flac"), text)
                    talkers.setdefault(name.split("-")[0], []).append(utterance)
        return [*talkers.values()]

    @cached_property
    def test_other(self) -> list[Utterance]:
        """The utterances of 4 to 12 s."""
        listing = self.listed("test-other", "*.tsv")[0]
        texts = dict(line.split("\t")[:2] for _, line in lines(listing))
        return [
            Utterance(path, texts[path.stem])
            for path in self.listed("test-other", "*.flac")
            if 4 <= soundfile.info(path).duration <= 12
        ]


def read(path: Path, rate: int = RATE) -> np.ndarray:
    """(channel, sample)."""
    audio, native = soundfile.read(path, always_2d=True)
    return resample_poly(audio, rate, native, axis=0).T


def excerpt(audio: np.ndarray, length: int, rng: Generator) -> np.ndarray:
    """A stretch of unit power from a random offset, looped if need be."""
    part = np.resize(np.roll(audio, -rng.integers(len(audio))), length)
    return part / part.std()


def pick[T](items: Sequence[T], rng: Generator) -> T:
    return items[int(rng.integers(len(items)))]


def distinct[T](items: Sequence[T], count: int, rng: Generator) -> list[T]:
    return [items[k] for k in rng.choice(len(items), count, replace=False)]

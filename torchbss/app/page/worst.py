"""Which utterances of a corpus to show. There are no references, so the outputs must tell."""

import heapq
import math
from collections.abc import Sequence
from pathlib import Path

import torch

from ...data.journal import Record
from ...data.utterance import Reader, whole_file
from ...separators.base import COPIED
from ...stages.status import Status
from ..outputs import Saved
from .media import FRAME

NOT_ENHANCED = COPIED | Status.SILENT | Status.ONE_CHANNEL
TROUBLED = (
    Status.DEAD_CHANNEL
    | Status.BROKEN_CHANNEL
    | Status.UNALIGNED_CHANNEL
    | Status.SEVERAL_TALKERS
    | Status.NOT_CONVERGED
)
HEARD = 30  # seconds from the middle of an output
PAUSES, SPEECH = 0.1, 0.9  # quantiles of the frames' power


def worst(records: Sequence[Record], folder: Path, count: int) -> list[tuple[Record, float]]:
    """First those that were not enhanced, then those with faults, and of each the noisiest first.

    Each comes with the least contrast of its outputs.
    """
    found: list[tuple[Record, float]] = []
    for gravity in (2, 1, 0):
        each = (
            (record, min((contrast(folder / name) for name in record["outputs"]), default=0.0))
            for record in records
            if len(found) < count and _gravity(record, folder) == gravity
        )
        found += heapq.nsmallest(count - len(found), each, key=lambda pair: pair[1])
    return found


def _gravity(record: Record, folder: Path) -> int:
    status = Saved.of(record, folder).status
    return 2 if status & NOT_ENHANCED else int(bool(status & TROUBLED or record["missing"]))


def contrast(path: Path) -> float:
    """The dB by which a file's loud frames exceed its quiet ones. Noise that is left lowers it."""
    with Reader(whole_file(path)) as reader:
        start = max(reader.samples - HEARD * reader.rate, 0) // 2
        wave = reader.read(start, reader.samples - start)[0].double()
    size = min(round(FRAME * reader.rate), len(wave))
    power = wave.unfold(0, size, size).square().mean(1)
    quiet, loud = (power.quantile(torch.tensor([PAUSES, SPEECH]).double()) + 1e-12).tolist()
    return 10 * math.log10(loud / quiet)

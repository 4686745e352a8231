"""Which utterances go together, and the work on one such batch."""

import errno
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from ...data.journal import Journal, Record
from ...data.utterance import Reader, Utterance
from ...separators import Status
from ..engine import Engine, Piece
from ..meetings import turn_pieces
from ..memory import as_memory_error
from ..notes import flag_names
from ..outputs import Writer
from .destination import Claim

FAULTS = ValueError, OSError, MemoryError  # of one utterance
FILL = 0.8  # An utterance in a batch has at least this share of the longest one's length.

Result = Iterable[Piece] | Exception


class Task(NamedTuple):
    utterance: Utterance
    claim: Claim
    wanted: bool = True  # If not, it is done already, and is only there to keep the batch the same.


def plan(tasks: Sequence[Task], engine: Engine, seconds: float, threads: int) -> list[list[Task]]:
    """Batches of one rate and array and of like length, that are at most `seconds` once padded.

    The turns of a stretch are a batch of their own.
    """

    def measure(task: Task) -> tuple[tuple, float] | None:
        try:
            with engine.open(task.utterance) as reader:
                kind = reader.rate, reader.slots, reader.is_partial
                return (kind, reader.samples / reader.rate) if engine.is_short(reader) else None
        except FAULTS:  # It will fail again, and then be reported.
            return None

    stretches, kinds = defaultdict(list), defaultdict(list)
    for task in tasks:
        if task.utterance.stretch and task.wanted:
            stretches[task.utterance.unit].append(task)
    batches, tasks = [*stretches.values()], [t for t in tasks if t.utterance.stretch is None]
    if not seconds:
        return batches + [[task] for task in tasks if task.wanted]
    with ThreadPoolExecutor(threads) as pool:
        for task, found in zip(tasks, pool.map(measure, tasks), strict=True):
            if found is None:
                batches.append([task])
            else:
                kinds[found[0]].append((found[1], task))
    for alike in kinds.values():
        longest = float("inf")
        for length, task in sorted(alike, key=lambda pair: -pair[0]):
            if length < FILL * longest or (len(batches[-1]) + 1) * longest > seconds:
                batches.append([])
                longest = length
            batches[-1].append(task)
    return [batch for batch in batches if any(task.wanted for task in batch)]


@dataclass
class Job:
    """Reads, fits and writes a batch. What goes wrong with one utterance stays with it."""

    engine: Engine
    writer: Writer
    journal: Journal

    def __call__(self, batch: Sequence[Task]) -> list[Record]:
        records, began = [], time.perf_counter()
        with ExitStack() as stack:
            opened = []
            for task in batch:
                try:
                    with ExitStack() as own, as_memory_error():
                        reader = own.enter_context(self.engine.open(task.utterance))
                        is_alone = task.utterance.stretch is None
                        wave = reader.read() if is_alone and self.engine.is_short(reader) else None
                        if is_alone and wave is None:  # The rest are closed, to spare descriptors.
                            stack.enter_context(own.pop_all())
                    opened.append((task, reader, wave))
                except FAULTS as error:
                    records += [failure(task.utterance, error)] * task.wanted
            read = time.perf_counter()
            results = self._results([item[1:] for item in opened])
            shared = (read - began) / len(batch), (time.perf_counter() - read) / max(len(opened), 1)
            for (task, reader, _), pieces in zip(opened, results, strict=True):
                if task.wanted:
                    records.append(self._save(task, reader, pieces, *shared))
        return records

    def _results(self, opened: list[tuple[Reader, Tensor | None]]) -> list[Result]:
        """Together if they can be, and otherwise each alone."""
        readers, waves = [r for r, _ in opened], [wave for _, wave in opened if wave is not None]
        if readers and readers[0].utterance.stretch:
            try:
                return [*turn_pieces(self.engine, readers)]
            except FAULTS as error:
                return [error.with_traceback(None)] * len(readers)
        if len(opened) == 1 and not waves:
            return [self.engine.pieces(readers[0])]
        if waves and len(waves) == len(opened):
            try:
                return [[piece] for piece in self.engine.batch(readers, waves)]
            except FAULTS as error:
                if len(opened) == 1:
                    return [error.with_traceback(None)]
        return [result for item in opened for result in self._results([item])]

    def _save(
        self,
        task: Task,
        reader: Reader,
        pieces: Result,
        reading: float,
        fitting: float,
    ) -> Record:
        def paths(count: int) -> list[Path]:
            return [self.journal.folder / name for name in task.claim.names(count)]

        if isinstance(pieces, Exception):
            return failure(task.utterance, pieces)
        began, most = time.perf_counter(), max(len(reader.slots), self.engine.most_sources)
        companions = {key: task.claim.companion(key) for key, _ in task.utterance.companions}
        try:
            with as_memory_error():
                saved = self.writer.save(pieces, reader, paths)
                for key, other in task.utterance.companions:
                    with Reader(other, scratch=self.engine.scratch) as companion:
                        self.writer.copy(companion, self.journal.folder / companions[key])
        except FAULTS as error:  # What was written before that goes again.
            self.journal.remove([*task.claim.names(most), *companions.values()])
            return failure(task.utterance, error)
        writing = time.perf_counter() - began
        timing = {"read": reading, "fit": fitting, "write": writing}
        timing = timing if isinstance(pieces, list) else {}  # In blocks, these take turns.
        status = saved.status | Status.ONE_CHANNEL * (len(reader.slots) == 1)
        return {
            "id": task.utterance.id,
            "status": "ok",
            "flags": flag_names(status),
            "outputs": [path.relative_to(self.journal.folder).as_posix() for path in saved.paths],
            "rate": saved.rate,
            "samples": saved.samples,
            "channels": len(reader.slots),
            "reference": saved.reference,
            "dropped": sorted(saved.dropped),
            "missing": [*task.utterance.missing],
            "gain": saved.gain,
            **({"companions": companions} if companions else {}),
            **({"clocks": [s._asdict() for s in saved.shifts]} if saved.shifts else {}),
            **({} if saved.turns is None else {"turns": saved.turns}),
            "seconds": {
                name: round(value, 5)
                for name, value in (timing | {"total": reading + fitting + writing}).items()
            },
        }


def failure(utterance: Utterance, error: Exception) -> Record:
    """A full disk is no fault of the utterance's, and stops the run."""
    if getattr(error.__cause__ or error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        raise error
    reason = " ".join(str(error).split()) or "out of memory"
    return {"id": utterance.id, "status": "failed", "error": reason, "outputs": []}

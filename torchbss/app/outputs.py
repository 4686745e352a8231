"""From an utterance's pieces to files that do not clip."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any

import numpy as np
from torch import Tensor

from .._util.checks import check_choice, check_range
from ..cues import Turn
from ..data import audio
from ..data.corpus.kaldi import Kaldi
from ..data.files import Check, explained
from ..data.journal import Record
from ..data.resampling import resampled
from ..data.utterance import Reader
from ..stages.status import QUIET, Status, joined
from .engine import Piece, Shift, check

IN_MEMORY = 1 << 24  # bytes of a source; more wait on disk until the peak is known
CHUNK = 1 << 22


@dataclass
class Saved:
    rate: int
    paths: list[Path] = field(default_factory=list)
    samples: int = 0
    gain: float = 1.0  # one for all sources, which keeps their levels comparable
    status: Status = QUIET
    reference: int | None = None
    dropped: set[int] = field(default_factory=set)
    shifts: tuple[Shift, ...] = ()
    turns: list[Turn] | None = None

    @classmethod
    def of(cls, record: Record, folder: Path) -> "Saved":
        """From its line in the report of a corpus in this folder."""
        turns = record.get("turns")
        return cls(
            record["rate"],
            [folder / name for name in record["outputs"]],
            record["samples"],
            record["gain"],
            Status(sum(Status[name.upper()] for name in record["flags"])),
            record["reference"],
            set(record["dropped"]),
            tuple(Shift(**clock) for clock in record.get("clocks", ())),
            turns and [Turn(*turn) for turn in turns],
        )

    def take(self, piece: Piece) -> Tensor:
        check(piece.status)
        self.status = joined(self.status, piece.status)
        self.reference = piece.reference
        self.dropped.update(piece.dropped)
        self.shifts, self.turns = self.shifts or piece.shifts, piece.turns
        return piece.wave


@dataclass
class Writer:
    rate: int | None  # by default the input's
    subtype: str | None  # likewise
    drafts: Path | None = None  # by default the files' own folder
    check: Check | None = None  # called before a file is put in place
    comment: str | None = None

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Writer":
        rate, subtype = config["output"]["rate"], config["output"]["subtype"]
        if rate is not None and check_range(rate, "output.rate", "[1000, 384000]") % 1:
            raise ValueError(f"output.rate must be a whole number, got {rate}")
        if subtype is not None:
            check_choice(subtype, "output.subtype", audio.SUBTYPES)
        elif config.get("meeting", {}).get("corpus") == "kaldi":
            subtype = Kaldi.subtype
        return cls(rate and int(rate), subtype)

    def save(
        self, pieces: Iterable[Piece], reader: Reader, paths: Callable[[int], list[Path]]
    ) -> Saved:
        """`paths` gives, for a number of sources, the files of those to keep."""
        saved, peak, spools = Saved(self.rate or reader.rate), 0.0, list[IO[bytes]]()
        with ExitStack() as stack:
            for wave in resampled(map(saved.take, pieces), reader.rate, saved.rate):
                if not spools:
                    saved.paths = paths(0 if saved.turns == [] else len(wave))
                    spools = [stack.enter_context(self._spool(path)) for path in saved.paths]
                saved.samples += wave.shape[1]
                for path, spool, samples in zip(saved.paths, spools, wave.numpy(), strict=False):
                    peak = max(peak, float(np.abs(samples).max(initial=0)))
                    with explained("write", path):
                        spool.write(samples.tobytes())
            saved.gain, subtype = audio.headroom(peak), self.subtype or reader.subtype
            for path, spool in zip(saved.paths, spools, strict=True):
                chunks, size = _chunks(spool, saved.gain), (1, saved.samples)
                audio.write_chunks(
                    path, chunks, size, saved.rate, subtype, self.drafts, self.check, self.comment
                )
        return saved

    def copy(self, reader: Reader, path: Path) -> None:
        """All its channels, as they are."""
        edges = [*range(0, reader.samples, CHUNK // len(reader.slots)), reader.samples]
        chunks = (reader.read(*ends).T.numpy() for ends in pairwise(edges))
        size = len(reader.slots), reader.samples
        audio.write_chunks(path, chunks, size, reader.rate, reader.subtype, self.drafts, self.check)

    def _spool(self, path: Path) -> IO[bytes]:
        folder = self.drafts or next(filter(Path.is_dir, path.absolute().parents))
        return SpooledTemporaryFile(IN_MEMORY, dir=str(folder))


def _chunks(spool: IO[bytes], gain: float) -> Iterator[np.ndarray]:
    spool.seek(0)
    while data := spool.read(CHUNK):
        yield np.frombuffer(data, np.float32) * np.float32(gain)

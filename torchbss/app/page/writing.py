"""Filling in the template, which escapes all text, and putting the page in place."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files as resources
from pathlib import Path
from secrets import token_hex
from typing import Any

import yaml
from jinja2 import Environment, StrictUndefined
from matplotlib.ticker import MaxNLocator

from ..._util.checks import check_count
from ...data import files
from ...data.corpus import Corpus
from ...data.journal import Record
from ...data.ownership import HEADER, SEAL, UNSEALED, seal
from ...data.utterance import Reader
from ..engine import Engine
from ..notes import unusual
from ..outputs import Saved
from .cases import ALONE, AMONG_OTHERS, Case, case_of
from .media import RANGE, Span
from .worst import worst

WORST, MOST_CASES = 10, 100


@dataclass
class Page:
    """Made before the work, so that a path that will be refused costs none."""

    path: Path
    count: int | None = None  # of a corpus's utterances

    def __post_init__(self) -> None:
        if self.count is not None:
            check_count(self.count, "--worst", 1, MOST_CASES)
        if self.path.suffix.lower() not in (".html", ".htm"):
            raise ValueError(f"--html needs a name that ends in .html, got {self.path}")
        if os.path.lexists(self.path) and not _is_a_page(self.path):
            raise ValueError(
                f"{self.path} exists, and is not ours to replace; choose another --html"
            )

    def of_recording(self, reader: Reader, saved: Saved, engine: Engine) -> None:
        case = case_of(str(reader.name), reader, saved, engine, ALONE)
        self._write(case.name, [case], engine, None)

    def of_corpus(
        self, corpus: Corpus, folder: Path, engine: Engine, records: Sequence[Record]
    ) -> None:
        """From a record for each utterance, and the outputs in `folder`."""
        good, failed = ([r for r in records if r["status"] == s] for s in ("ok", "failed"))
        utterances, texts, cases = {u.id: u for u in corpus.utterances}, corpus.texts(), []
        for record, contrast in worst(good, folder, self.count or WORST):
            utterance = utterances[record["id"]]
            try:
                with engine.open(utterance) as reader:
                    saved = Saved.of(record, folder)
                    case = case_of(utterance.id, reader, saved, engine, AMONG_OTHERS)
            except (ValueError, OSError) as error:  # such as a command that now fails
                case = Case(utterance.id, notes=[f"it cannot be shown: {error}"])
            case.text = utterance.text or texts.get(utterance.id)
            case.facts.append(f"contrast {contrast:.0f} dB")
            cases.append(case)
        summary = {
            "folder": folder,
            "written": len(good),
            "minutes": sum(record["samples"] / record["rate"] for record in good) / 60,
            "failed": failed,
            "unusual": unusual(good).most_common(),
            "notes": corpus.notes,
        }
        self._write(str(corpus.path), cases, engine, summary)

    def _write(
        self, title: str, cases: list[Case], engine: Engine, corpus: dict[str, Any] | None
    ) -> None:
        jinja = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
        jinja.filters |= {"clock": _clock, "ticks": _ticks}
        template = jinja.from_string(
            resources(__package__).joinpath("page.html").read_text("utf-8")
        )
        settings = yaml.safe_dump(engine.settings.config, sort_keys=False, allow_unicode=True)
        parts = template.generate(
            title=title,
            cases=cases,
            corpus=corpus,
            settings=settings,
            decibels=RANGE,
            seal=UNSEALED,
            nonce=token_hex(16),
        )
        with files.replacing(self.path, check=seal) as file:
            # The stray bytes of a file name stay legible.
            file.writelines(part.encode(errors="backslashreplace") for part in parts)
        print(f"wrote {self.path}")


def _is_a_page(path: Path) -> bool:
    """As far as its start tells. `seal` also looks for changes."""
    if not path.is_file():
        return False
    with files.explained("read", path), path.open("rb") as file:
        return not (start := file.read(HEADER)) or bool(SEAL.search(start))


def _clock(seconds: float, digits: int = 1) -> str:
    """As a player shows it."""
    minutes, rest = divmod(round(seconds, digits), 60)
    hours, minutes = divmod(int(minutes), 60)
    start = f"{hours}:{minutes:02d}" if hours else str(minutes)
    return f"{start}:{rest:0{2 + digits + bool(digits)}.{digits}f}"


def _ticks(span: Span) -> list[tuple[float, str]]:
    """The marks of a time axis, each with its place in per cent."""
    start, end = span
    unit = 60 if end - start > 480 else 1
    locator = MaxNLocator(8, steps=[1, 2, 3, 5, 10], integer=end - start > 4)
    times = [unit * t for t in locator.tick_values(start / unit, end / unit)]
    marks = {
        _clock(t, 0 if end - start > 4 else 2): (t - start) / (end - start) for t in times[::-1]
    }
    return [(100 * place, text) for text, place in marks.items() if 0 <= place < 0.96]

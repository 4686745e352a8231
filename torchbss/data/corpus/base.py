"""What the formats share."""

import hashlib
import json
import math
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from .. import files
from ..utterance import Utterance

NOT_RUN = "is a shell command, which is run only with corpus.allow_pipes=true"
UNSAFE = re.compile(r"^\.|[^\w.+=,@-]")
NAME_BYTES = 200  # leaves room for a suffix within the usual 255


class Output(NamedTuple):
    """A file that was written."""

    id: str
    utterance: Utterance
    folder: Path  # absolute
    name: str  # within it
    rate: int
    samples: int
    companions: Mapping[str, str] = {}  # likewise, the copies of the utterance's, by their keys

    @property
    def path(self) -> Path:
        return self.folder / self.name

    @property
    def seconds(self) -> float:
        return self.samples / self.rate


class Spoken(NamedTuple):
    """A turn that was found, in the file of its talker."""

    recording: str
    talker: int
    start: float
    end: float
    file: Output

    @property
    def speaker(self) -> str:
        return f"{listable(self.recording)}_source{self.talker}"

    @property
    def id(self) -> str:
        return turn_id(self.speaker, self.start, self.end)


class Corpus:
    """Utterances with distinct ids."""

    subtype: ClassVar[str | None] = None  # the sample format that its tools need, if they mind

    def __init__(self, path: Path) -> None:
        self.path, self.utterances, self.notes = path, list[Utterance](), list[str]()

    def recordings(self) -> list[Utterance]:
        """What the utterances are parts of."""
        whole: dict[str, Utterance] = {}
        for u in sorted(self.utterances, key=lambda u: bool(u.problem)):
            own = u._replace(id=u.recording, start=0.0, end=None, companions=())
            first = whole.setdefault(u.recording, own)
            if not u.problem and (first.tracks, first.picked) != (u.tracks, u.picked):
                raise ValueError(
                    f"{self.path} takes different channels of {u.recording} in different entries, "
                    "so a turn could mean either; give each array a list of its own"
                )
        return [*whole.values()]

    def units(self) -> list[int]:
        """For each utterance, the number of the work that it is part of. Turns may share theirs."""
        numbers: dict[object, int] = {}
        return [numbers.setdefault(u.unit, len(numbers)) for u in self.utterances]

    def texts(self) -> dict[str, str]:
        """Transcripts by utterance id."""
        raise NotImplementedError

    def manifests(self, outputs: Sequence[Output]) -> dict[str, bytes]:
        """The files that make a corpus of the same kind from these outputs, by relative path."""
        raise NotImplementedError

    def samples(self) -> Sequence[Utterance]:
        """Enough of the utterances for `manifests` to name every file that it may write."""
        return self.utterances

    def name(self, utterance: Utterance) -> str:
        """The relative path of its output, without a suffix."""
        return f"audio/{safe(utterance.id)}"

    def names(self) -> dict[str, str]:
        """`name` by id, distinct even where file names ignore case and the form of accents."""
        options = [(name := self.name(u), f"{name}-{digest(u.id)}") for u in self.utterances]
        names = distinct(options, key=lambda name: unicodedata.normalize("NFC", name).casefold())
        return {u.id: name for u, name in zip(self.utterances, names, strict=True)}


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def safe(name: str) -> str:
    """As one file name that no list or shell takes for anything else."""
    found = UNSAFE.sub("_", name)
    if found == name and 0 < len(name.encode()) <= NAME_BYTES:
        return name
    return f"{found.encode()[: NAME_BYTES - 20].decode(errors='ignore')}-{digest(name)}"


def turn_id(name: str, start: float, end: float) -> str:
    """With its times in milliseconds, so that a speaker's turns sort by time."""
    return f"{name}-{round(1000 * start):08d}-{round(1000 * end):08d}"


def listable(name: str) -> str:
    """As one field of a line."""
    return re.sub(r"\s", "_", name)


def distinct(options: Sequence[Sequence[str]], key: Callable[[str], str] = str) -> list[str]:
    """For each item the first of its names that no other item takes."""
    ranks = [0] * len(options)
    while True:
        names = [choices[rank] for choices, rank in zip(options, ranks, strict=True)]
        counts = Counter(map(key, names))
        clashing = [k for k, name in enumerate(names) if counts[key(name)] > 1]
        if not clashing:
            return names
        if not (movable := [k for k in clashing if ranks[k] + 1 < len(options[k])]):
            raise ValueError(f"two utterances are both named {names[clashing[0]]}")
        for k in movable:
            ranks[k] += 1


def located(name: str, *folders: Path) -> Path:
    """A listed path. A relative one is sought in these folders in turn."""
    paths = [folder / os.path.expanduser(name) for folder in folders]
    return next(filter(os.path.lexists, paths), paths[0])


def is_manifest(path: Path) -> bool:
    return path.name.lower().endswith((".json", ".jsonl", ".json.gz", ".jsonl.gz"))


def json_entries(path: Path) -> list[tuple[str, dict[str, Any]]]:
    """The objects of a JSON list or of JSON lines, each after its place."""
    lines = [*files.lines(path)]
    is_list = bool(lines) and lines[0][1].startswith("[")
    found = []
    for place, text in [(str(path), "\n".join(line for _, line in lines))] if is_list else lines:
        try:
            value = json.loads(text)
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(f"{place}: not valid JSON: {error}") from None
        for entry in value if is_list else [value]:
            if not isinstance(entry, dict):
                raise ValueError(f"{place}: expected a JSON object, got {entry!r}")
            found.append((place, entry))
    return found


def seconds(value: object, place: str) -> float:
    try:
        number = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        number = math.nan
    if not 0 <= number < 1e9:
        raise ValueError(f"{place}: expected a time in seconds, got {value!r}")
    return number

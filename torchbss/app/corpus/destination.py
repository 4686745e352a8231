"""The output folder: what may be written there, and what makes it a corpus."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cache, cached_property
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import yaml
from filelock import FileLock, Timeout

from ..._util.checks import MAX_MICS
from ...data import files
from ...data.corpus import Corpus, Output
from ...data.corpus.base import Spoken, digest, safe
from ...data.corpus.found import lists_of
from ...data.journal import CONFIG, FORMAT, REPORT, Journal, Record, written_for
from ...data.ownership import not_ours
from ...data.utterance import Utterance
from ..config import differences, without_unused_block
from ..engine import Engine
from ..recording import check_folder

OVERWRITE = "choose another OUT, or replace them with corpus.overwrite=true"


class Claim(NamedTuple):
    """The names that an utterance's files may have."""

    stem: str
    suffix: str
    every_source: bool

    def endings(self, sources: int) -> list[str]:
        return [f"_source{k}" for k in range(sources)] if self.every_source else [""]

    def names(self, sources: int = MAX_MICS) -> list[str]:
        return [f"{self.stem}{ending}{self.suffix}" for ending in self.endings(sources)]

    def companion(self, key: str) -> str:
        return f"{safe(key)}/{self.stem}.wav"


class Destination(ExitStack):
    """While it is open, no run with other settings or another corpus can take the folder."""

    def __init__(self, folder: Path, corpus: Corpus, command: str, engine: Engine) -> None:
        super().__init__()
        settings = engine.settings
        check_folder(folder, "OUT")
        if "\n" in str(folder.absolute()):
            raise ValueError("OUT must not hold a line break, since lists will name it")
        self.folder, self.corpus = Path(os.path.abspath(folder)), corpus
        self.journal, suffix = Journal(self.folder), f".{settings.config['corpus']['format']}"
        self.claims = {
            k: Claim(n, suffix, command == "separate") for k, n in corpus.names().items()
        }
        self.config = {
            "command": command,
            "version": version("torchbss"),
            **settings.config,
            "sha256": settings.digests(),
        }
        self.key = digest(yaml.safe_dump(_decisive(self.config)))
        self._sources, self._listing = engine.most_sources, cache(self._list)
        self._diarises = engine.diarises

    def take(self, overwrite: bool) -> dict[str, Record]:
        """Refuse what would lose or mix anything, and return what was done here before."""
        if not self.journal.home.exists():  # A folder that is refused is left as it was.
            self._checked(overwrite)
        with files.explained("write to", self.folder):
            self.journal.drafts.mkdir(parents=True, exist_ok=True)
            gate = FileLock(self.journal.home / "start.lock").acquire()
        with gate:
            self._join()
            records, strangers = self._checked(overwrite, migrating=True)
            self.journal.remove(strangers)
            self._write(CONFIG, yaml.safe_dump(self.config, sort_keys=False).encode())
        return records

    def _join(self) -> None:
        """Each run holds a lock that is named for its work. The system frees it if it is killed."""
        work = digest(self.key + json.dumps(sorted(self.claims)))
        for path in self.journal.home.glob("run-*.lock"):
            with suppress(Timeout), FileLock(path, timeout=0):
                path.unlink(missing_ok=True)
            if path.exists() and not path.name.startswith(f"run-{work}"):
                raise ValueError(
                    f"a run with other settings or another corpus is writing to {self.folder}"
                )
        own = self.journal.home / f"run-{work}-{uuid4().hex}.lock"
        self.callback(own.unlink, missing_ok=True)
        self.enter_context(FileLock(own))

    def _checked(
        self, overwrite: bool, migrating: bool = False
    ) -> tuple[dict[str, Record], list[str]]:
        """The records, and the outputs that are not of this corpus."""
        # Owners are recorded before their files, so other processes cannot upset this order.
        self._listing.cache_clear()
        claimed = {u.id: [*filter(self._exists, self._planned(u))] for u in self.corpus.utterances}
        lists = [*filter(self._exists, [CONFIG, REPORT, *self._list_names])]
        records, journal = self.journal.records(), self.journal
        journal.read_written(migrating)
        held = {key: names for key, record in records.items() if (names := self.files_of(record))}
        self._check_inputs({*lists, *journal.lists()}.union(*claimed.values(), *held.values()))
        # A file in the way of an utterance that was begun here may be its own, cut short.
        theirs = [name for key in claimed.keys() - records.keys() for name in claimed[key]]
        if theirs := [name for name in (*theirs, *lists) if not journal.owns(name)]:
            raise ValueError(not_ours(self.folder / min(theirs)))

        strangers = [n for key in held.keys() - self.claims for n in held[key] if journal.owns(n)]
        if not overwrite and any(records[key]["made"]["config"] != self.key for key in held):
            raise ValueError(
                f"{self.folder} has outputs of other settings{self._changes()}; {OVERWRITE}"
            )
        if strangers and not overwrite:
            raise ValueError(
                f"{self.folder} has {len(strangers)} outputs that are not of this corpus, "
                f"such as {min(strangers)}; {OVERWRITE}"
            )
        return records, strangers

    def _planned(self, utterance: Utterance) -> list[str]:
        claim = self.claims[utterance.id]
        return [*claim.names(self._sources), *(claim.companion(k) for k, _ in utterance.companions)]

    @cached_property
    def _list_names(self) -> list[str]:
        """Those that a run would write if all went well. A mistake in the corpus's shows here."""
        outputs = [
            Output(u.id + ending, u, self.folder, name, 1, 1)
            for u in self.corpus.samples()
            for claim in [self.claims[u.id]]
            for ending, name in zip(claim.endings(1), claim.names(1), strict=True)
        ]
        return [*self.corpus.manifests(outputs), *self._turn_lists([])]

    def files_of(self, record: Record) -> list[str]:
        """Those that were there when this run began, and that a run may have written."""
        names = [*Claim(*record["made"]["claim"]).names(), *record["made"].get("companions", ())]
        found = filter(self._exists, names)
        return [name for name in found if record["status"] == "pending" or self.journal.knows(name)]

    def made_from(self, utterance: Utterance) -> dict[str, Any]:
        claim = self.claims[utterance.id]
        made = {"config": self.key, "input": fingerprint(utterance), "claim": [*claim]}
        names = [claim.companion(key) for key, _ in utterance.companions]
        return made | ({"companions": names} if names else {})

    def holds(self, record: Record | None, made_from: dict[str, Any]) -> bool:
        """Whether it tells of this input and these settings, and its files are still there."""
        if record is None or record["status"] == "pending":
            return False
        sizes = self.journal.sizes(written_for(record))
        return record["made"] == record["made"] | made_from | {"sizes": sizes}

    def complete(self, records: Sequence[Record]) -> list[str]:
        """Write the report and the lists, from a record for each utterance. Returns their names."""
        each = [
            [*self._outputs(*pair)] for pair in zip(self.corpus.utterances, records, strict=True)
        ]
        lists, old = self.corpus.manifests([*chain.from_iterable(each)]), self.journal.lists()
        turns = (
            Spoken(record["id"], talker, start, end, outputs[talker])
            for record, outputs in zip(records, each, strict=True)
            for talker, start, end in record.get("turns", ())
        )
        lists |= self._turn_lists([*turns])
        public = ({k: v for k, v in r.items() if k != "made"} | {"format": FORMAT} for r in records)
        lists[REPORT] = b"".join(map(files.json_line, public))
        self.journal.read_written()  # Other shards may have added to it.
        for name, content in lists.items():
            is_theirs = os.path.lexists(path := self.folder / name) and not self.journal.owns(name)
            if is_theirs and not (path.is_file() and path.read_bytes() == content):
                raise ValueError(not_ours(path))
        self.journal.remove({*old} - {*lists})
        self.journal.own_lists(lists)
        for name, content in lists.items():
            self._write(name, content)
        self.journal.clear_drafts()
        return [*lists]

    def _outputs(self, utterance: Utterance, record: Record) -> Iterator[Output]:
        endings = self.claims[utterance.id].endings(len(record["outputs"]))
        for name, ending in zip(record["outputs"], endings, strict=False):
            rest = record["rate"], record["samples"], record.get("companions", {})
            yield Output(utterance.id + ending, utterance, self.folder, name, *rest)

    def _turn_lists(self, turns: Sequence[Spoken]) -> dict[str, bytes]:
        if not self._diarises:
            return {}
        return lists_of(turns, "turns.rttm", "turns", self.config["meeting"]["corpus"])

    def _write(self, name: str, content: bytes) -> None:
        files.write(self.folder / name, content, self.journal.drafts, self.journal.will_write)

    def _list(self, folder: str) -> set[str]:
        path = self.folder / folder
        return {name.casefold() for name in os.listdir(path)} if path.is_dir() else set()

    def _exists(self, name: str) -> bool:
        folder, _, last = name.rpartition("/")
        return last.casefold() in self._listing(folder) and os.path.lexists(self.folder / name)

    def _check_inputs(self, at_risk: set[str]) -> None:
        inputs = {self.corpus.path, *(path for u in self.corpus.utterances for path in u.files)}
        home = os.path.realpath(self.folder)
        for path in sorted(inputs) if at_risk else ():
            if os.path.relpath(os.path.realpath(path), home) in at_risk:
                raise ValueError(f"{path} is an input, and would be replaced; choose another OUT")

    def _changes(self) -> str:
        try:
            old = _decisive(yaml.safe_load((self.folder / CONFIG).read_bytes()))
        except (OSError, yaml.YAMLError, KeyError, TypeError):
            return ""
        return "".join(f", {text}" for text in differences(old, _decisive(self.config))[:3])


def _decisive(config: dict[str, Any]) -> dict[str, Any]:
    """The settings that shape the outputs. Format 1 hashes a version too, which stays the same."""
    corpus = {key: config["corpus"][key] for key in ("format", "context")}
    # It lacks later settings, so those count only where they are given.
    newer = "align", "max_latency"
    front = {k: v for k, v in config["front_end"].items() if k not in newer or v is not None}
    config = without_unused_block(config)
    is_given = any(value is not None for value in config.get("meeting", {}).values())
    config = {key: value for key, value in config.items() if key != "meeting" or is_given}
    return config | {
        "front_end": front,
        "corpus": corpus,
        "version": "0.4.0",
        "device": None,
        "checkpoint": None,
    }


def fingerprint(utterance: Utterance) -> str:
    """Changes with the utterance, and with any of its files."""

    def stamp(path: Path) -> tuple[object, ...]:
        try:
            found = path.stat()
        except (OSError, ValueError):
            return ()
        return os.path.realpath(path), found.st_size, found.st_mtime_ns, found.st_ctime_ns

    tracks = [(getattr(source, "recipe", None), channels) for source, channels in utterance.tracks]
    times = utterance.start, utterance.end, utterance.context, utterance.turns
    more: list = [
        *(utterance.picked or ()),
        *(fingerprint(other) for _, other in utterance.companions),
    ]
    more += [utterance.stretch] if utterance.stretch else []
    return digest(
        json.dumps([tracks, [*map(stamp, utterance.files)], times, utterance.slots, *more])
    )

"""A Kaldi data directory: wav.scp, with `segments`, `text` and `utt2spk` if they are there."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby, pairwise
from pathlib import Path

from .. import files
from ..sources import Source, archived, piped
from ..utterance import Track, Utterance
from .base import NOT_RUN, Corpus, Output, Spoken, located, seconds
from .folder import SUFFIXES

BETWEEN_PATHS = re.compile(
    "(?:" + "|".join(rf"(?<=\.{suffix})" for suffix in SUFFIXES) + r")[ \t]+", re.I
)
IN_ARCHIVE = re.compile(r"(.+):(\d{1,18})")  # a file and an offset in bytes
CARRIED = "text", "utt2spk", "utt2lang", "utt2uniq", "utt2gender", "utt2category"


class Kaldi(Corpus):
    subtype = "PCM_16"  # Kaldi reads no other.

    def __init__(self, scp: Path, allow_pipes: bool) -> None:
        super().__init__(scp.parent)
        self._recordings = {
            key: self._recording(key, value, f"{scp}: {key}", allow_pipes)
            for key, value in files.table(scp).items()
        }
        self.utterances = self.recordings()
        if (segments := self.path / "segments").exists():
            self.utterances = [
                self._segment(key, value, f"{segments}: {key}")
                for key, value in files.table(segments).items()
            ]
        self._tables = {
            name: files.table(self.path / name)
            for name in (*CARRIED, "spk2gender")
            if (self.path / name).exists()
        }

    def recordings(self) -> list[Utterance]:
        return [*self._recordings.values()]

    def texts(self) -> dict[str, str]:
        return self._tables.get("text", {})

    def manifests(self, outputs: Sequence[Output]) -> dict[str, bytes]:
        tables = {
            name: {o.id: table[o.utterance.id] for o in outputs if o.utterance.id in table}
            for name, table in self._tables.items()
            if name in CARRIED
        }
        said = {o.id: o.utterance.text for o in outputs if o.utterance.text is not None}
        tables["text"] = tables.get("text", {}) | said
        labels = self._speakers(outputs)
        speakers = _sorting_alike(labels) if self._is_sorted else labels
        given = self._tables.get("spk2gender", {})
        genders = {speakers[key]: given[label] for key, label in labels.items() if label in given}
        tables |= {
            **_speaker_tables(speakers),
            "spk2gender": genders,
            "utt2dur": {o.id: f"{o.seconds:.7f}".rstrip("0").rstrip(".") for o in outputs},
            "wav.scp": {o.id: str(o.path) for o in outputs},
        }
        return {name: _listed(table) for name, table in tables.items() if table}

    @property
    def _is_sorted(self) -> bool:
        """Whether the input kept to Kaldi's rule, which the output then must as well."""
        return bool(self.utterances[0].turns) or _sorts_alike(self._tables.get("utt2spk", {}))

    def _speakers(self, outputs: Sequence[Output]) -> dict[str, str]:
        """An utterance that was its own speaker gives outputs that are."""
        known = self._tables.get("utt2spk", {})
        labels = (o.utterance.speaker or known.get(o.utterance.id, o.utterance.id) for o in outputs)
        return {
            o.id: o.id if label == o.utterance.id and "spk2gender" not in self._tables else label
            for o, label in zip(outputs, labels, strict=True)
        }

    def _source(self, name: str) -> Source:
        path, entry = located(name, Path(), self.path), IN_ARCHIVE.fullmatch(name)
        if entry and not os.path.lexists(path):
            return archived(located(entry[1], Path(), self.path), int(entry[2]))
        return path

    def _recording(self, key: str, value: str, place: str, allow_pipes: bool) -> Utterance:
        if value.endswith("|"):
            if not allow_pipes:
                return Utterance(key, key, (), problem=f"{place} {NOT_RUN}")
            return Utterance(key, key, (Track(piped(value[:-1].strip())),))
        # A path may hold spaces, so each ends with its suffix, if it has one that is known.
        for names in ([value], BETWEEN_PATHS.split(value), files.fields(value)):
            tracks = tuple(Track(self._source(name)) for name in names)
            if all(os.path.lexists(path) for track in tracks for path in track.files):
                break
        else:
            tracks = tuple(Track(self._source(name)) for name in BETWEEN_PATHS.split(value))
        problem = None if value else f"{place} has no path"
        return Utterance(key, key, tracks, problem=problem)

    def _segment(self, key: str, value: str, place: str) -> Utterance:
        if len(parts := files.fields(value)) not in (3, 4):
            raise ValueError(f"{place}: expected a recording, a start and an end, got {value!r}")
        recording, start, end, channel = [*parts, "-1"][:4]
        if not re.fullmatch(r"-1|[0-9]{1,4}", channel):
            raise ValueError(f"{place}: expected a channel's number, from 0, got {channel!r}")
        missing = Utterance(key, recording, (), problem=f"{place}: wav.scp has no {recording}")
        return self._recordings.get(recording, missing)._replace(
            id=key,
            start=seconds(start, place),
            end=None if re.fullmatch(r"-1(\.0*)?", end) else seconds(end, place),
            picked=None if channel == "-1" else (int(channel),),
        )


def segmented(turns: Sequence[Spoken]) -> dict[str, bytes]:
    """A data directory whose recordings are the talkers' files."""
    tables = {
        "wav.scp": {turn.speaker: str(turn.file.path) for turn in turns},
        "segments": {turn.id: f"{turn.speaker} {turn.start:.3f} {turn.end:.3f}" for turn in turns},
        "text": {turn.id: "" for turn in turns},  # Some tools need the file, even with no words.
        **_speaker_tables(_sorting_alike({turn.id: turn.speaker for turn in turns})),
    }
    return {name: _listed(table) for name, table in tables.items()}


def _speaker_tables(speakers: dict[str, str]) -> dict[str, dict[str, str]]:
    spoken = defaultdict(list)
    for key in sorted(speakers):
        spoken[speakers[key]].append(key)
    return {"utt2spk": speakers, "spk2utt": {name: " ".join(keys) for name, keys in spoken.items()}}


def _sorts_alike(speakers: dict[str, str]) -> bool:
    """Kaldi's rule: in the order of their ids, the utterances' speakers are in order too."""
    return all(a <= b for a, b in pairwise(speakers[key] for key in sorted(speakers)))


def _sorting_alike(speakers: dict[str, str]) -> dict[str, str]:
    """If what was added to the ids has broken that rule, a number before each speaker mends it."""
    if _sorts_alike(speakers):
        return speakers
    runs = groupby(sorted(speakers), speakers.__getitem__)
    width = len(str(len(speakers)))
    return {key: f"{n:0{width}d}-{name}" for n, (name, keys) in enumerate(runs) for key in keys}


def _listed(table: dict[str, str]) -> bytes:
    """In the order of `LC_ALL=C sort`, which for UTF-8 is that of the code points."""
    text = "".join(f"{key} {table[key]}".rstrip(" ") + "\n" for key in sorted(table))
    return text.encode(errors="surrogateescape")

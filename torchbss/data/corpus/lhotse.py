"""Lhotse's recordings and cuts, read and written by lhotse itself."""

import gzip
import json
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import lhotse
import soundfile
from lhotse.array import TemporalArray
from lhotse.cut.data import DataCut
from lhotse.serialization import deserialize_item

from ..files import Watched, json_line
from ..sources import Made, piped
from ..utterance import Track, Utterance
from .base import NOT_RUN, Corpus, Output, Spoken, located


class Lhotse(Corpus):
    def __init__(
        self, path: Path, entries: Sequence[tuple[str, dict[str, Any]]], allow_pipes: bool
    ) -> None:
        super().__init__(path)
        self._allow_pipes, self._items = allow_pipes, dict[str, Any]()
        for place, entry in entries:
            try:
                item = deserialize_item(deepcopy(entry))
                utterance = self._utterance(item, entry, place)
            except Exception as error:  # It has no error of its own for this.
                raise ValueError(f"{place}: not a Lhotse recording or cut: {error!r}") from error
            if self._items.setdefault(utterance.id, item) is not item:
                raise ValueError(f"{place}: {item.id} is listed twice")
            self.utterances.append(utterance._replace(companions=_companions(item, entry, place)))

    def texts(self) -> dict[str, str]:
        said = {
            key: sorted((s.start, s.text) for s in getattr(item, "supervisions", ()) if s.text)
            for key, item in self._items.items()
        }
        return {key: " ".join(text for _, text in parts) for key, parts in said.items() if parts}

    def manifests(self, outputs: Sequence[Output]) -> dict[str, bytes]:
        content = b"".join(json_line(self._item(output).to_dict()) for output in outputs)
        stem, _, rest = self.path.name.rpartition(".json")
        if any(utterance.turns for utterance in self.utterances):
            stem = stem.replace("recordings", "cuts")
        if rest.endswith(".gz"):
            return {f"{stem}.jsonl.gz": gzip.compress(content, mtime=0)}
        return {f"{stem}.jsonl": content}

    def samples(self) -> Sequence[Utterance]:
        return [utterance._replace(companions=()) for utterance in self.utterances[:1]]

    def _utterance(self, item: Any, entry: dict[str, Any], place: str) -> Utterance:
        key, is_cut = str(item.id), isinstance(item, DataCut)
        recording, sources = item.recording if is_cut else item, [*_sources(entry)]
        for source in sources:
            if source["type"] == "command" and not self._allow_pipes:
                return Utterance(key, key, (), problem=f"{place} {NOT_RUN}")
            if source["type"] not in ("file", "command"):
                return Utterance(key, key, (), problem=f"{place}: a {source['type']} is not a file")
            if source["type"] == "file":
                source["source"] = str(self._located(source["source"]).absolute())
        if not isinstance(recording, lhotse.Recording) or recording.transforms:
            is_excerpt = not isinstance(item, lhotse.Recording)
            made = Made(_load, json.dumps(entry), place, _paths(entry), is_excerpt)
            return Utterance(key, key, (Track(made),))

        wanted = item.channel if is_cut else recording.channel_ids
        tracks = []
        for source in recording.sources:
            held = enumerate(source.channels)
            if channels := tuple(k for k, c in held if c in lhotse.utils.to_list(wanted)):
                is_file = source.type == "file"
                origin = self._located(source.source) if is_file else piped(source.source)
                tracks.append(Track(origin, channels))
        start, end = (item.start, item.end) if is_cut else (0.0, item.duration)
        problem = None if tracks else f"{place}: {recording.id} has no channel {wanted}"
        return Utterance(key, str(recording.id), tuple(tracks), start, end, problem=problem)

    def _located(self, name: str) -> Path:
        return located(name, Path(), self.path.parent)

    def _item(self, output: Output) -> Any:
        recording, old = _recording(output.id, output), self._items.get(output.utterance.id)
        if isinstance(old, lhotse.Recording):
            return recording
        said = {"speaker": output.utterance.speaker, "text": output.utterance.text}
        turn = lhotse.SupervisionSegment(output.id, output.id, 0.0, output.seconds, **said)
        suffix = output.id.removeprefix(output.utterance.id) if old else ""
        supervisions = [
            replace(s, id=s.id + suffix, recording_id=output.id, channel=0)
            for s in (old.supervisions if old else [turn])
        ]
        for s in supervisions:  # Words are timed from the start of the recording, not of the cut.
            if s.alignment and isinstance(old, DataCut):
                timed = s.alignment.items()
                s.alignment = {k: [word.with_offset(-old.start) for word in v] for k, v in timed}
        custom = _custom(old, output) if old else None
        return lhotse.MonoCut(
            output.id, 0.0, output.seconds, 0, supervisions, recording=recording, custom=custom
        )


def cuts_of(turns: Sequence[Spoken]) -> dict[str, bytes]:
    """A cut of its talker's file for each turn."""
    lines = []
    for turn in turns:
        recording = _recording(turn.speaker, turn.file)
        duration = min(round(turn.end - turn.start, 3), turn.file.seconds - turn.start)
        said = lhotse.SupervisionSegment(turn.id, recording.id, 0.0, duration, speaker=turn.speaker)
        cut = lhotse.MonoCut(turn.id, turn.start, duration, 0, [said], recording=recording)
        lines.append(json_line(cut.to_dict()))
    return {"cuts.jsonl.gz": gzip.compress(b"".join(lines), mtime=0)}


def _recording(key: str, output: Output) -> Any:
    source = lhotse.AudioSource("file", [0], str(output.path))
    return lhotse.Recording(key, [source], output.rate, output.samples, output.seconds)


def _companions(item: Any, entry: dict[str, Any], place: str) -> tuple[tuple[str, Utterance], ...]:
    """The custom recordings that Lhotse reads from the cut's start, which in an output is 0."""
    if isinstance(item, lhotse.Recording) or (isinstance(item, DataCut) and not item.start):
        return ()
    custom, found = item.custom or {}, []
    for key, value in custom.items():
        if isinstance(value, lhotse.Recording) and not custom.get(f"{key}_unaligned"):
            source = Made(_load, json.dumps([entry, key]), f"{place}: {key}", _paths(entry))
            found.append((key, Utterance(key, key, (Track(source),))))
    return tuple(found)


def _custom(cut: Any, output: Output) -> dict[str, Any] | None:
    """A cut's custom fields, on the clock of its output."""
    custom = dict(cut.custom or {})
    for key, value in [*custom.items()]:
        if key in output.companions:
            path = output.folder / output.companions[key]
            custom[key] = lhotse.Recording.from_file(path, f"{output.utterance.id}-{key}")
            custom.pop(f"{key}_channel_selector", None)
        elif isinstance(value, TemporalArray) and isinstance(cut, DataCut):
            custom[key] = replace(value, start=value.start - cut.start)
        elif isinstance(value, TemporalArray):
            raise ValueError(f"{cut.id} is mixed, so its {key} cannot be timed to one output")
    return custom or None


def _paths(entry: dict[str, Any]) -> tuple[Path, ...]:
    return tuple(Path(s["source"]) for s in _sources(entry) if s["type"] == "file")


def _sources(value: Any) -> Iterator[dict[str, Any]]:
    """Every audio source in an entry, at any depth."""
    if isinstance(value, dict) and {"type", "source"} <= value.keys():
        yield value
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _sources(part)


def _load(recipe: str, file: IO[bytes]) -> None:
    """Let lhotse mix and transform what is not simply a part of some files.

    The recipe is an entry, or an entry and the name of one of its custom recordings.
    """
    lhotse.set_current_audio_backend("LibsndfileBackend")  # The others pass file names to a shell.
    entry, key = found if isinstance(found := json.loads(recipe), list) else (found, None)
    try:
        item = deserialize_item(entry)
        samples = item.load_audio() if key is None else item.load_custom(key)
    except Exception as error:  # It passes on those of any library.
        raise ValueError(f"lhotse cannot load it: {str(error).splitlines()[0]}") from error
    rate = (item if key is None else item.custom[key]).sampling_rate
    with Watched(file) as watched:
        soundfile.write(watched, samples.T, rate, "FLOAT", format="RF64")

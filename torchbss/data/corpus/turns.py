"""A corpus cut into speaker turns."""

import math
import re
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from ..utterance import Stretch, Utterance
from .base import Corpus, listable, turn_id
from .turn_lists import Turns, read_turns

STRETCH = 60.0  # seconds in which the turns start that share their work
# What diarisation calls those whom it finds. The same label in another recording is someone else.
ANONYMOUS = re.compile(
    r"(speaker|spkr?|talker|source|cluster|guest|s)?[_-]?(\d{1,3}|[a-z])|unk(nown)?|<NA>", re.I
)


def turns_by_recording(
    recordings: Sequence[Utterance], path: Path
) -> tuple[dict[str, Turns], dict[str, str]]:
    """What the file lists, and by each recording's id the name that it has there."""
    listed = read_turns(path)
    if not (keys := _matched(recordings, listed, path)):
        raise ValueError(
            f"no recording has turns in {path}: it names {', '.join([*listed][:3]) or 'none'}, "
            f"and the recordings are {', '.join(r.id for r in recordings[:3])}"
        )
    return listed, keys


def cut_into_turns(corpus: Corpus, path: Path, context: float, together: bool = False) -> None:
    """Replace its utterances by one for each turn, which knows its speaker's turns nearby.

    Turns that are done `together` also know their stretch of the recording.
    """
    listed, keys = turns_by_recording(recordings := corpus.recordings(), path)
    corpus.utterances, heard = [], Counter(label for turns in listed.values() for label in turns)
    for recording in recordings:
        if (key := keys.get(recording.id)) is None:
            problem = recording.problem or f"{path} has no turns for it"
            corpus.utterances.append(recording._replace(problem=problem))
            continue
        stretches = _stretches(listed[key], context) if together else {}
        for label, turns in sorted(listed[key].items()):
            session = key if recording.id.startswith(key) else recording.id
            is_local = heard[label] > 1 and ANONYMOUS.fullmatch(label)
            own = recording._replace(speaker=f"{label}-{session}" if is_local else label)
            corpus.utterances += [
                turn._replace(
                    text=turns[turn.start, turn.end or 0], stretch=stretches.get(turn.start)
                )
                for turn in _turns(own, label, sorted(turns), context)
            ]
    if unused := sorted(listed.keys() - keys.values()):
        corpus.notes.append(f"{len(unused)} recordings of {path} are not here, such as {unused[0]}")


def _stretches(turns: Turns, context: float) -> dict[float, Stretch]:
    """By the start of a turn."""
    every = sorted((span, label) for label, spans in turns.items() for span in spans)
    first, last = every[0][0][0], every[-1][0][0]
    count, spans = math.ceil((last - first) / STRETCH), defaultdict(list)
    for span, _ in every:
        spans[count and min(int(count * (span[0] - first) / (last - first)), count - 1)].append(
            span
        )
    found: dict[float, Stretch] = {}
    for own in spans.values():
        start, end = own[0][0], max(end for _, end in own)
        near = (
            (label, a, b) for (a, b), label in every if start - context < b and a < end + context
        )
        found |= dict.fromkeys((a for a, _ in own), Stretch(start, end, tuple(near)))
    return found


def _matched(recordings: Sequence[Utterance], listed: dict, path: Path) -> dict[str, str]:
    """By a recording's id, what the RTTM file calls it. A session may have several arrays."""
    keys, takers = {}, dict[tuple[str, str], str]()
    ids = {recording.id for recording in recordings}
    for recording in recordings:
        found = (pair for pair in _names(recording) if pair[0] in listed)
        # A name that is another recording's id means that one, unless it is their session's.
        found = (p for p in found if p[0] == recording.id or p[0] not in ids or p[0] != p[1])
        if (pair := next(found, None)) is None:
            continue
        if (rival := takers.setdefault(pair, recording.id)) != recording.id:
            raise ValueError(
                f"{pair[0]} in {path} may be {rival} or {recording.id}; call each by that name"
            )
        keys[recording.id] = pair[0]
    return keys


def _names(recording: Utterance) -> list[tuple[str, str]]:
    """What it may be called, with the name that this comes from: its id, its files' names, or the
    session in S02_U01 or ES2002a.Array1."""
    is_excerpt = any(getattr(track.source, "is_excerpt", False) for track in recording.tracks)
    own = [name for file in recording.files if not is_excerpt for name in (file.stem, file.name)]
    names = [recording.id, recording.id.rpartition("/")[2], *own]
    names += [listable(name) for name in names]
    sessions = [re.sub(r"(_U\d+|\.Array\d+)$", "", name, flags=re.I) for name in names]
    return [*zip([*names, *sessions], names * 2, strict=True)]


def _turns(
    recording: Utterance, label: str, turns: list[tuple[float, float]], context: float
) -> list[Utterance]:
    found, first = [], 0
    for start, end in turns:
        while turns[first][1] < start - context:
            first += 1
        last = bisect(turns, (end + context,))
        # The speaker comes first, since Kaldi needs the ids to sort by speaker.
        key = turn_id(f"{label}-{recording.id}", start, end)
        turn = recording._replace(id=key, label=label, start=start, end=end, context=context)
        found.append(turn._replace(turns=tuple(turns[first:last])))
    return found

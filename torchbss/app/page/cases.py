"""All that the page tells of one utterance. Its size does not grow with the audio's length."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ...data.utterance import Reader, whole_file
from ..engine import Engine
from ..notes import notes_on
from ..outputs import Saved
from .channels import Channel, channels_of
from .media import Sound, Span, clips, spectrograms

MOST_OUTPUTS = 8
EXCERPT = 20.0  # seconds


class Room(NamedTuple):
    """How much of an utterance can be played."""

    longest: float  # seconds, to be played whole
    total: float  # the same, summed over the players
    excerpts: int  # of one that is longer, unless each talker needs one
    is_for_each_talker: bool


ALONE, AMONG_OTHERS = Room(180, 900, 3, True), Room(45, 90, 1, False)


class Row(NamedTuple):
    label: str
    image: str
    clip: str | None


class View(NamedTuple):
    span: Span
    rows: list[Row]


@dataclass
class Case:
    name: str
    text: str | None = None
    notes: list[str] = field(default_factory=list)
    facts: list[str] = field(default_factory=list)
    channels: list[Channel] = field(default_factory=list)
    is_in_parts: bool = False  # so that a channel may be left out of only some
    turns: dict[str, list[Span]] | None = None  # by talker
    rate: int = 0  # of the players
    views: list[View] = field(default_factory=list)  # the whole, and perhaps excerpts


@torch.inference_mode()
def case_of(name: str, reader: Reader, saved: Saved, engine: Engine, room: Room) -> Case:
    """`saved` tells what was made of the utterance that `reader` has open."""
    whole = 0.0, len(reader.kept) / reader.rate
    case = Case(name, notes=notes_on(saved, len(reader.slots)))
    case.turns = _turns(reader, saved, engine.settings.config["cue"]["segments"] or ())
    case.facts = [f"{whole[1]:.1f} s", f"{reader.rate} Hz", engine.describe(len(reader.slots))]
    case.channels, case.rate = channels_of(reader, saved, engine), _rate(reader, saved)
    case.is_in_parts = saved.turns is not None or reader.samples > engine.block(reader)
    case.notes += [f"the file of channel {slot} is missing" for slot in reader.utterance.missing]
    if unseen := len(saved.paths[MOST_OUTPUTS:]):
        case.notes.append(f"{unseen} more outputs are not shown")
    if (slot := saved.reference) is None:  # A stream takes its own, or else the first live one.
        wanted = engine.settings.separator.reference
        used = [channel.number for channel in case.channels if channel.is_used] or reader.slots
        slot = wanted if wanted is not None and wanted in used else used[0]
    with ExitStack() as stack:
        sounds = [Sound(f"Before: channel {slot}", reader, reader.slots.index(slot), saved.gain)]
        for k, path in enumerate(saved.paths[:MOST_OUTPUTS]):
            talker = "" if saved.turns is None else f"talker {k}, "
            output = stack.enter_context(Reader(whole_file(path)))
            sounds.append(Sound(f"After: {talker}{path.name}", output))
        is_whole = whole[1] <= max(min(room.longest, room.total / len(sounds)), EXCERPT)
        case.views = [_view(sounds, whole, case.rate, is_whole)]
        for span in [] if is_whole else _excerpts(whole[1], saved, room):
            heard = {t.talker for t in saved.turns or () if t.start < span[1] and t.end > span[0]}
            own = [s for k, s in enumerate(sounds[1:]) if saved.turns is None or k in heard]
            case.views.append(_view([sounds[0], *own], span, case.rate, True))
    return case


def _rate(reader: Reader, saved: Saved) -> int:
    return 16000 if min(reader.rate, saved.rate) <= 16000 else 32000


def _view(sounds: Sequence[Sound], span: Span, rate: int, plays: bool) -> View:
    played = clips(sounds, span, rate) if plays else [None] * len(sounds)
    labels = [sound.label for sound in sounds]
    return View(span, [*map(Row, labels, spectrograms(sounds, span, rate), played)])


def _excerpts(seconds: float, saved: Saved, room: Room) -> list[Span]:
    """From the start of each talker's longest turn, or else spread evenly."""
    starts = [seconds * (k + 0.5) / room.excerpts - EXCERPT / 2 for k in range(room.excerpts)]
    if turns := sorted(saved.turns or (), key=lambda turn: turn.start - turn.end):
        longest = {turn.talker: turn for turn in reversed(turns) if turn.talker < MOST_OUTPUTS}
        chosen = longest.values() if room.is_for_each_talker else turns[: room.excerpts]
        starts = [turn.start - 1 for turn in chosen]
    found: list[Span] = []
    for start in sorted(min(max(start, 0.0), seconds - EXCERPT) for start in starts):
        if not found or start > found[-1][0] + EXCERPT / 2:  # or the one before covers it
            found.append((start, start + EXCERPT))
    return found


def _turns(reader: Reader, saved: Saved, cued: Sequence[Span]) -> dict[str, list[Span]] | None:
    """Those that were found or given, within the utterance."""
    utterance, found = reader.utterance, defaultdict(list)
    if saved.turns is not None:
        for talker, start, end in sorted(saved.turns):
            found[f"talker {talker}"].append((start, end))
        return dict(found)
    given = [(utterance.label, *span) for span in utterance.turns]
    given += [("the talker of cue.segments", *span) for span in cued]
    origin, seconds = utterance.start, len(reader.kept) / reader.rate
    for speaker, start, end in sorted(utterance.stretch.turns if utterance.stretch else given):
        if end > origin and start < origin + seconds:
            found[speaker].append((max(start - origin, 0), min(end - origin, seconds)))
    return dict(found) or None

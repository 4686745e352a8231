"""Telling the user what was unusual."""

import math
import sys
from collections import Counter
from collections.abc import Collection, Iterable

from ..data.journal import Record
from ..separators import Status
from .engine import Shift
from .outputs import Saved

NOTES = {
    Status.SILENT: "the recording is silent",
    Status.TOO_SHORT: "the recording is too short to enhance, so channel {reference} was copied",
    Status.DEAD_CHANNEL: "a dead channel was left out{dropped}",
    Status.BROKEN_CHANNEL: "a channel that crackles, clicks or drops out was left out{dropped}",
    Status.DEAD_REFERENCE: "the reference is unusable, so channel {reference} took its place",
    Status.ONE_CHANNEL: "only channel {reference} is usable, so there was no spatial filter",
    Status.CLEARER_REFERENCE: "another channel hears a talker far better, and is their reference",
    Status.PROCESSED_CHANNEL: "a channel that is a processed mix of others was left out{dropped}",
    Status.NO_SPEECH: "no speech was heard, so channel {reference} was copied",
    Status.WRONG_SOURCE: "a louder sound passed for the talker, so channel {reference} was copied; "
    "a cue can say when they speak",
    Status.SEVERAL_TALKERS: "where several talk at once, the loudest was kept; give a cue to "
    "choose, or use `torchbss separate`",
    Status.DEPENDENT_CHANNEL: "a channel that only repeats others was left out",
    Status.UNALIGNED_CHANNEL: "a device could not be aligned with the others, so the best group "
    "that shares a clock was used{dropped}",
    Status.NOT_CONVERGED: "separator.tol was not reached in separator.n_iter iterations",
}
STREAM_NOTES = {
    Status.SILENT: NOTES[Status.SILENT],
    Status.NONFINITE: "the input held NaN or infinity, which was taken as silence",
    Status.DEAD_CHANNEL: "a dead channel was left out",
    Status.DEAD_REFERENCE: "the reference channel was dead, so the first live one took its place",
}


def flag_names(status: Status) -> list[str]:
    """As the reports give them."""
    return [str(flag.name).lower() for flag in Status if flag & status]


def note(text: str) -> None:
    print(f"torchbss: note: {text}", file=sys.stderr)


def unusual(records: Iterable[Record]) -> Counter[str]:
    """How many of a corpus's finished utterances have each flag."""
    found = Counter[str]()
    for record in records:
        found.update(record["flags"])
        found.update(["missing_channel"] * bool(record["missing"]))
        found.update(["turned_down"] * (record["gain"] < 1))
    return found


def notes_on(saved: Saved, mics: int) -> list[str]:
    """All that there is to say of an utterance with so many channels."""
    found = ["the input has one channel, so there is nothing to separate"] * (mics == 1)
    if saved.turns == []:
        found.append("no speech was heard, so there is no file for a talker")
    else:
        found += status_notes(saved.status, saved.reference, saved.dropped)
    found += map(_shift_note, saved.shifts)
    if saved.gain < 1:
        decibels = -20 * math.log10(saved.gain)
        found.append(f"the output was turned down by {decibels:.1f} dB so as not to clip")
    return found


def status_notes(status: Status, reference: int | None, dropped: Collection[int]) -> list[str]:
    """A stream has no `reference` to tell of."""
    unused = f" (not used: {', '.join(map(str, sorted(dropped)))})"
    texts = STREAM_NOTES if reference is None else NOTES
    return [texts[f].format(reference=reference, dropped=unused) for f in texts if f in status]


def _shift_note(shift: Shift) -> str:
    channels, offset, ppm = shift
    return (
        f"the device with channel{'s' * (len(channels) > 1)} {', '.join(map(str, channels))} "
        f"was aligned: it started {abs(offset):.3f} s {'early' if offset > 0 else 'late'}, "
        f"and its clock is {abs(ppm):.1f} ppm {'fast' if ppm > 0 else 'slow'}"
    )

"""Telling the user what was unusual."""

import math
import sys
from collections.abc import Collection, Iterable

from ..separators import Status
from .engine import Shift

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


def note_status(status: Status, reference: int | None, dropped: Collection[int]) -> None:
    """A stream has no `reference` to tell of."""
    unused = f" (not used: {', '.join(map(str, sorted(dropped)))})"
    for flag, text in (STREAM_NOTES if reference is None else NOTES).items():
        if flag in status:
            note(text.format(reference=reference, dropped=unused))


def note_shifts(shifts: Iterable[Shift]) -> None:
    for channels, offset, ppm in shifts:
        note(
            f"the device with channel{'s' * (len(channels) > 1)} {', '.join(map(str, channels))} "
            f"was aligned: it started {abs(offset):.3f} s {'early' if offset > 0 else 'late'}, "
            f"and its clock is {abs(ppm):.1f} ppm {'fast' if ppm > 0 else 'slow'}"
        )


def note_gain(gain: float) -> None:
    if gain < 1:
        note(f"the output was turned down by {-20 * math.log10(gain):.1f} dB so as not to clip")

"""What the commands need for meetings: the choice to diarise, and turns that share their work."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._util.checks import MAX_MICS, check_choice, check_count
from ..cues import Activity
from ..data.corpus.found import KINDS
from ..data.utterance import Reader
from ..pipeline import BlockwiseFrontEnd
from .config import Settings
from .engine import Engine, Piece, piece_of

MARGIN = 2.0  # seconds on either side of a stretch that are enhanced with it


def diarises(settings: Settings, has_turns: bool = False) -> bool:
    """Whether this run of `separate` is to find the talkers."""
    if (options := settings.config.get("meeting")) is None:
        return False
    if options["talkers"] is not None:
        check_count(options["talkers"], "meeting.talkers", 1, MAX_MICS)
    if options["corpus"] is not None:
        check_choice(options["corpus"], "meeting.corpus", KINDS)
    if has_turns or not settings.takes_turns:
        if any(value is not None for value in options.values()):
            raise ValueError("meeting. settings need separator=speech or gss, and no --rttm")
        return False
    if settings.cue is not None:
        raise ValueError(
            "`separate` finds the talkers itself; a cue is for `enhance`, or for separator=auxiva"
        )
    return True


@torch.inference_mode()
def turn_pieces(engine: Engine, turns: Sequence[Reader]) -> list[list[Piece]]:
    """For turns of one stretch. Their readers may be closed."""
    first, rate = turns[0].utterance, turns[0].rate
    stretch = first.stretch
    assert stretch is not None
    # Only its start is sure to lie within the recording, so the rest is asked for as context.
    reach = stretch.end - stretch.start + first.context
    opened = first._replace(start=stretch.start, end=stretch.start + 1 / rate, context=reach)
    with engine.open(opened) as reader:
        skipped = max(round((stretch.start - first.context) * rate) - reader.offset, 0)
        origin, samples = reader.offset + skipped, reader.samples - skipped
        talkers = sorted({speaker for speaker, _, _ in stretch.turns})
        activity = Activity.of_turns(
            [
                (talkers.index(speaker), max(start - origin / rate, 0), end - origin / rate)
                for speaker, start, end in stretch.turns
                if end > origin / rate
            ]
        )
        span = range(
            max(round((stretch.start - MARGIN) * rate) - origin, 0),
            min(round((stretch.end + MARGIN) * rate) - origin, samples),
        )

        def read(start: int, stop: int) -> Tensor:
            return reader.read(skipped + start, skipped + stop)

        front, position = engine.front_end(reader), origin + span.start
        blocks, found = BlockwiseFrontEnd(front, engine.limit), [list[Piece]() for _ in turns]
        for fit in blocks.fits(read, samples, activity, engine.fitter(front), span):
            assert fit.references is not None
            piece, references = piece_of(fit, 0, reader.slots), fit.references[0].tolist()
            for pieces, turn in zip(found, turns, strict=True):
                k = talkers.index(turn.utterance.label)
                start, stop = (
                    max(turn.offset + edge - position, 0)
                    for edge in (turn.kept.start, turn.kept.stop)
                )
                if (wave := piece.wave[k, None, start:stop]).numel():
                    reference = reader.slots[references[k]]
                    pieces.append(piece._replace(wave=wave.clone(), reference=reference))
            position += piece.wave.shape[1]
        return found

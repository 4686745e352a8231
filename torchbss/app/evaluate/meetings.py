"""The scores of a meeting: with its true turns given, and with the turns found."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...asr import SequenceRecogniser
from ...asr.text import normalise
from ...cues import Turn
from ...data.resampling import resample
from ...pipeline import MeetingFrontEnd
from ..engine import Engine, check
from ..notes import flag_names
from .cases import Case
from .scores import RECOGNISER_RATE, TAPS, Scores, against_each, intelligibility

COLLAR = 0.25  # seconds on either side of a true turn's ends that are not scored
LONGEST = 30.0  # seconds that the recogniser hears at once


@torch.inference_mode()
def score_meeting(
    case: Case, engine: Engine, recogniser: SequenceRecogniser | None
) -> dict[str, Scores]:
    """By method."""
    assert case.turns is not None
    true, settings = [said.turn for said in case.turns], engine.settings
    front: Any = engine.front_end(case.reader) if case.reader else settings.front_end(case.rate)
    meeting, wave = MeetingFrontEnd(front, None, engine.limit), case.wave.to(settings.device)
    found = meeting(wave)
    errors, mapping = diarisation_errors(true, found.turns)
    given = meeting(wave, true)
    check(found.status | given.status)
    same = {turn.talker: turn.talker for turn in true}
    methods = {
        "microphone": (wave[0].expand(len(given.output), -1), true, same),
        "true_turns": (given.output, true, same),
        "front_end": (found.output, found.turns, mapping),
    }
    scores = {}
    for name, (output, turns, own) in methods.items():
        scores[name] = _ratios(case, true, output.cpu(), own)
        if recogniser is not None and all(said.text is not None for said in case.turns):
            heard = [_heard(recogniser, output[turn.talker], turn, case.rate) for turn in turns]
            spoken = [recogniser.normalise(said.text or "") for said in case.turns]
            scores[name] |= word_errors(true, spoken, turns, heard)
    scores[name] |= errors | {"talkers": len(found.output), "true_talkers": len(same)}
    scores[name]["flags"] = flag_names(found.status)
    return scores


def diarisation_errors(
    true: Sequence[Turn], found: Sequence[Turn]
) -> tuple[Scores, dict[int, int]]:
    """Seconds that are wrong and seconds of speech; and which found talker each true one is."""
    try:
        from pyannote.core import Annotation, Segment, Timeline
        from pyannote.metrics.diarization import DiarizationErrorRate
    except ImportError as error:
        raise _needs_extra(error) from error
    pair = Annotation(), Annotation()
    for annotation, turns in zip(pair, (true, found), strict=True):
        for n, (talker, start, end) in enumerate(turns):
            annotation[Segment(start, end), n] = talker
    whole = Timeline([Segment(0, max(turn.end for turn in (*true, *found)))])
    metric = DiarizationErrorRate(collar=2 * COLLAR)  # Its collar is the whole width.
    parts = metric(*pair, uem=whole, detailed=True)
    wrong = sum(parts[kind] for kind in ("missed detection", "false alarm", "confusion"))
    seconds = {"wrong_seconds": round(wrong, 3), "speech_seconds": round(parts["total"], 3)}
    return seconds, {k: ours for ours, k in metric.optimal_mapping(*pair, uem=whole).items()}


def word_errors(
    true: Sequence[Turn], spoken: Sequence[str], found: Sequence[Turn], heard: Sequence[str]
) -> Scores:
    """Of cpWER: each talker's words in a row, with the best pairing of talkers."""
    try:
        from meeteval.wer import cp_word_error_rate
    except ImportError as error:
        raise _needs_extra(error) from error

    def by_talker(turns: Sequence[Turn], texts: Sequence[str]) -> dict[int, str]:
        said: dict[int, list[str]] = defaultdict(list)
        for turn, text in sorted(zip(turns, texts, strict=True)):
            said[turn.talker] += normalise(text).split()
        return {talker: " ".join(parts) for talker, parts in said.items()} or {0: ""}

    pair = by_talker(true, spoken), by_talker(found, heard)
    result = cp_word_error_rate(*pair, reference_sort=False, hypothesis_sort=False)
    return {"errors": result.errors, "words": result.length}


def _needs_extra(error: Exception) -> ValueError:
    return ValueError(f"scoring a meeting needs the extra torchbss[meetings]: {error}")


def _heard(recogniser: SequenceRecogniser, wave: Tensor, turn: Turn, rate: int) -> str:
    own = resample(_cut(wave, turn, rate)[None].cpu(), rate, RECOGNISER_RATE).to(wave.device)
    parts = own.tensor_split(int((turn.end - turn.start) / LONGEST) + 1, 1)
    return recogniser.normalise(" ".join(recogniser.transcribe(part)[0] for part in parts))


def _ratios(case: Case, turns: Sequence[Turn], output: Tensor, own: dict[int, int]) -> Scores:
    """Means over the true turns that have an output and are long enough."""
    if case.images is None:
        return {}
    talkers = case.images[:, 0] if case.dry is None else case.dry
    each: dict[str, list[Any]] = defaultdict(list)
    for turn in (turn for turn in turns if turn.talker in own):
        s, y = (_cut(w, turn, case.rate) for w in (talkers[turn.talker], output[own[turn.talker]]))
        if len(s) > 2 * TAPS and s.any():
            each["sdr"].append(float(against_each(s[None], y)[0]))
            each["stoi"].append(intelligibility(s, y, case.rate))
    valid = {key: [v for v in values if v == v] for key, values in each.items()}
    return {key: round(statistics.fmean(values), 3) for key, values in valid.items() if values}


def _cut(wave: Tensor, turn: Turn, rate: int) -> Tensor:
    return wave[int(turn.start * rate) : int(turn.end * rate)]

"""Scoring every case, and telling of it."""

import re
import statistics
import sys
from argparse import Namespace
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..._util.checks import check_count
from ...asr import SequenceRecogniser
from ...data import files
from ..config import Settings
from ..engine import Engine
from ..memory import as_memory_error
from ..notes import note
from ..recogniser import recogniser_of
from .cases import cases
from .meetings import score_meeting
from .scores import RECOGNISER_RATE, Scores, score

REPORT_LINE = re.compile(
    rb'\{"id": .*, "status": ("ok", .*"microphone": .*|"failed", "error": ".*"), "format": \d+\}\n'
)
FORMAT = 1
COLUMNS = {"sdr": "SDR dB", "sir": "SIR dB", "snr_improvement": "SNRi dB", "stoi": "STOI %"}

Results = dict[str, dict[str, Scores]]  # by id and method


def evaluate(args: Namespace, settings: Settings) -> int:
    engine, config = Engine(settings), settings.config
    check_count(config["talkers"], "talkers", least=1)
    check_count(config["worst"], "worst")
    pattern = _pattern(args.group)
    if args.out is not None and args.out.exists() and not _is_report(args.out):
        raise ValueError(f"{args.out} exists, and is not an earlier report")
    loaders = cases(
        args.input,
        args.references,
        args.text,
        args.outputs,
        engine,
        args.channel_pattern,
        args.turns,
    )

    @cache
    def recogniser() -> SequenceRecogniser | None:
        if "Wav2Vec2" in str(config.get("recogniser")) and not find_spec("transformers"):
            note("word error rates need the extra torchbss[wav2vec2]")
            return None
        model = recogniser_of(config, RECOGNISER_RATE)
        return model and model.to(settings.device).eval()

    results: Results = {}
    lines, width = [], max(map(len, loaders))
    print(_heading("Utterance".ljust(width)))
    for key, load in loaders.items():
        try:
            with as_memory_error():
                case = load()
        except (ValueError, OSError, MemoryError) as error:
            lines.append(_failure(key, error))
            continue
        texts = [case.text] if case.turns is None else [said.text for said in case.turns]
        model = None if None in texts else recogniser()  # Its failure is not this case's.
        try:
            with as_memory_error():
                results[key] = (score if case.turns is None else score_meeting)(case, engine, model)
        except (ValueError, MemoryError) as error:
            lines.append(_failure(key, error))
            continue
        lines.append({"id": key, "status": "ok", **results[key]})
        print(_row(key.ljust(width), [_ours(results[key])]), flush=True)
    if args.out is not None:
        files.write(
            args.out, b"".join(files.json_line(line | {"format": FORMAT}) for line in lines)
        )
    if results:
        _summarise(results, pattern, config["worst"])
    if failed := len(lines) - len(results):
        print(f"torchbss: error: {failed} of {len(lines)} could not be scored", file=sys.stderr)
    return int(failed > 0)


def _pattern(group: str | None) -> re.Pattern | None:
    try:
        return None if group is None else re.compile(group)
    except re.error as error:
        raise ValueError(f"--group is not a regular expression: {error}") from None


def _is_report(path: Path) -> bool:
    with files.explained("read", path), path.open("rb") as file:
        return all(
            REPORT_LINE.fullmatch(line) for line in iter(lambda: file.readline(1 << 24), b"")
        )


def _failure(key: str, error: Exception) -> dict[str, Any]:
    reason = " ".join(str(error).split())
    print(f"torchbss: error: {key}: {reason}", file=sys.stderr)
    return {"id": key, "status": "failed", "error": reason}


def _summarise(results: Results, pattern: re.Pattern | None, worst: int) -> None:
    groups = defaultdict(list)
    for key, methods in results.items():
        if pattern and (match := pattern.search(key)):
            groups[match[match.lastindex or 0]].append(methods)
    for name, group in [*sorted(groups.items()), ("All", [*results.values()])]:
        print("\n" + _heading(f"{name}, {len(group)}".ljust(20)))
        for method in group[0]:
            print(_row(method.replace("_", " ").ljust(20), [methods[method] for methods in group]))

    def badness(key: str) -> float:
        scores = _ours(results[key])
        return (
            -scores["sdr"]
            if "sdr" in scores
            else scores.get("errors", 0) / max(scores.get("words", 0), 1)
        )

    if keys := sorted(results, key=badness, reverse=True)[:worst]:
        width = max(20, *map(len, keys))
        print("\n" + _heading("Worst".ljust(width)))
        for key in keys:
            scores = _ours(results[key])
            print(_row(key.ljust(width), [scores]), *scores["flags"])


def _ours(methods: dict[str, Scores]) -> Scores:
    return [*methods.values()][-1]


def _heading(title: str) -> str:
    return title + "".join(f"{name:>9}" for name in COLUMNS.values()) + f"{'WER %':>9}"


def _row(title: str, each: Sequence[Scores]) -> str:
    """Means of the ratios, and errors summed over all the words."""
    values = [[scores[key] for scores in each if key in scores] for key in COLUMNS]
    cells = [f"{statistics.fmean(column):.2f}" if column else "-" for column in values]
    errors, words = (sum(scores.get(key, 0) for scores in each) for key in ("errors", "words"))
    cells.append(f"{100 * errors / words:.1f}" if words else "-")
    return title + "".join(f"{cell:>9}" for cell in cells) + _diarisation(each)


def _diarisation(each: Sequence[Scores]) -> str:
    """For meetings whose turns were sought."""
    if not (own := [scores for scores in each if "talkers" in scores]):
        return ""
    keys = "wrong_seconds", "speech_seconds", "talkers", "true_talkers"
    wrong, speech, talkers, true = (sum(scores[key] for scores in own) for key in keys)
    rate = f"{100 * wrong / speech:.1f} %" if speech else "-"
    return f"  DER {rate}, {talkers} talkers for {true}"

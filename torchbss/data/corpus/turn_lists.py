"""Files that list speaker turns: RTTM, STM, and Lhotse's supervisions."""

import re
from collections import defaultdict
from pathlib import Path

from .. import files
from .base import is_manifest, json_entries, seconds

Turns = dict[str, dict[tuple[float, float], str | None]]  # by speaker and (start, end), the words

OTHER_RECORDS = re.compile(
    r"[;#%].*|(SEGMENT|NOSCORE|NO_RT_METADATA|LEXEME|NON-LEX|NON-SPEECH|FILLER|EDIT|IP|SU|CB|A/P"
    r"|SPKR-INFO)( .*)?"
)
# Some tools write the spaces in a file's or a speaker's name, and only the fields around them tell.
# The last two, a confidence and a lookahead, may be left out.
TURN = re.compile(
    r"SPEAKER (?P<file>.+?) \S+ (?P<start>[-+.\d]\S*) (?P<duration>[-+.\d]\S*) "
    r"[^\d\s]\S* [^\d\s]\S* (?P<speaker><NA>|[^<]+?)( (<NA>|NA|-?\d*\.\d+)( (<NA>|NA|[.\d]+))?)?",
    re.I,
)
STM = re.compile(r"(\S+) \S+ (\S+) (\S+) (\S+)(?: <[^>]*>)?(?: (.*))?")
UNSCORED = "ignore_time_segment_in_scoring", "inter_segment_gap"  # in an STM file


def read_turns(path: Path) -> dict[str, Turns]:
    """By the name of the recording. The suffix tells the format, which by default is RTTM."""
    if is_manifest(path):
        return _supervisions(path)
    return _stm(path) if path.suffix.lower() == ".stm" else _rttm(path)


def _nothing() -> dict[str, Turns]:
    return defaultdict(lambda: defaultdict(dict))


def _rttm(path: Path) -> dict[str, Turns]:
    found, spaced = _nothing(), set[str]()
    for place, text in files.lines(path):
        if OTHER_RECORDS.fullmatch(line := " ".join(files.fields(text))):
            continue
        if not (match := TURN.fullmatch(line)) or re.search(r"<NA>|SPEAKER ", match["file"]):
            raise ValueError(f"{place}: expected SPEAKER FILE 1 START DURATION <NA> <NA> NAME")
        start, duration = (round(seconds(match[key], place), 3) for key in ("start", "duration"))
        if duration:
            label = match["speaker"].replace(" ", "_")  # Kaldi's ids hold no spaces.
            spaced |= {label} if " " in match["speaker"] else set()
            found[match["file"]][label][start, round(start + duration, 3)] = None
    # In "Speaker 1" the number is a part of the name. If all of several names end in 0 or 1, it is
    # a confidence.
    spoken = [label.rpartition("_") for label in spaced]
    if len({name for name, _, _ in spoken}) > 1 and all(end in ("0", "1") for *_, end in spoken):
        for turns in found.values():
            for label in spaced & turns.keys():
                turns[label[:-2]] |= turns.pop(label)
    return found


def _stm(path: Path) -> dict[str, Turns]:
    found = _nothing()
    for place, text in files.lines(path):
        if (line := " ".join(files.fields(text))).startswith(";"):
            continue
        if not (match := STM.fullmatch(line)):
            raise ValueError(f"{place}: expected FILE CHANNEL SPEAKER START END WORDS")
        name, speaker, *times, words = match.groups("")
        start, end = (round(seconds(time, place), 3) for time in times)
        if end < start:
            raise ValueError(f"{place}: the turn ends before it starts")
        if start < end and not {speaker.lower(), words.lower()} & {*UNSCORED}:
            found[name][speaker][start, end] = words
    return found


def _supervisions(path: Path) -> dict[str, Turns]:
    """Listed by themselves, or within cuts, from whose start they then count."""
    found = _nothing()
    for place, entry in json_entries(path):
        is_cut = isinstance(entry.get("supervisions"), list) and "start" in entry
        for turn in entry["supervisions"] if is_cut else [entry]:
            if not isinstance(turn, dict) or not {"recording_id", "start", "duration"} <= {*turn}:
                raise ValueError(
                    f"{place}: expected a Lhotse supervision, or a plain cut with some"
                )
            if turn.get("speaker") is None:
                raise ValueError(f"{place}: supervision {turn.get('id')} names no speaker")
            start = turn["start"]
            if is_cut and isinstance(start, int | float):
                start = round(start + seconds(entry["start"], place), 6)
            start, duration = (seconds(time, place) for time in (start, turn["duration"]))
            if (span := (round(start, 3), round(start + duration, 3)))[0] < span[1]:
                label, words = "_".join(str(turn["speaker"]).split()), turn.get("text")
                words = None if words is None else " ".join(str(words).split())
                found[str(turn["recording_id"])][label][span] = words
    return found

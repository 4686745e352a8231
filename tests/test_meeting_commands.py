"""`separate`, `enhance --rttm` and `evaluate` on meetings."""

import json
import shutil
from pathlib import Path

import lhotse
import numpy as np
import pytest
import soundfile
import torch
from common import assert_close, run
from test_meetings import RATE, TURNS, cut, meeting
from test_speech import quality

from torchbss import MeetingFrontEnd, Turn
from torchbss.app.engine import Engine
from torchbss.app.evaluate.meetings import diarisation_errors, word_errors
from torchbss.data import files
from torchbss.data.corpus import turns as corpus_turns
from torchbss.data.corpus.turn_lists import read_turns

WORDS = "one", "two three", "four", "five"


@pytest.fixture
def recording(here):
    Path("in").mkdir()
    soundfile.write("in/our talk.wav", meeting(mics=2)[0].T, RATE, "FLOAT")
    return "in/our talk.wav"


def ok(capsys, *arguments):
    status, printed = run(capsys, *arguments)
    assert status == 0, printed
    return printed


def listed(name, turns=TURNS):
    """The turns in the format that the name tells."""
    rows = [(f"P{k}", a, b, text) for (k, a, b), text in zip(turns, WORDS, strict=False)]
    said = [
        lhotse.SupervisionSegment(f"s{a}", "our_talk", a, b - a, speaker=who, text=text)
        for who, a, b, text in rows
    ]
    if name.endswith(".stm"):
        lines = (f"our_talk 1 {who} {a} {b} <o,f0,male> {text}\n" for who, a, b, text in rows)
        Path(name).write_text(";; words\n" + "".join(lines))
    elif name.startswith("cuts"):
        cut = lhotse.MonoCut("c", 0.25, 13, 0, [s.with_offset(-0.25) for s in said])
        lhotse.CutSet([cut]).to_file(name)
    else:
        lhotse.SupervisionSet.from_segments(said).to_file(name)
    return name


def report(folder):
    return [*map(json.loads, Path(folder, "report.jsonl").read_text().splitlines())]


def test_separate_writes_talkers_turns_and_a_corpus(recording, capsys):
    printed = ok(capsys, "separate", recording, "out", "meeting.corpus=kaldi")
    assert "3 talkers and 4 turns" in printed
    expected = MeetingFrontEnd()(meeting(mics=2)[0])
    written = [soundfile.read(path)[0] for path in sorted(Path("out").glob("*.wav"))]
    assert_close(np.stack(written), expected.output, 2e-3)
    (turns,) = read_turns(Path("out/our talk.rttm")).values()
    assert {(int(k[-1]), *span) for k in turns for span in turns[k]} == {*expected.turns}
    _, supervisions, _ = lhotse.load_kaldi_data_dir("out/our talk_turns", RATE)
    assert sorted(s.start for s in supervisions) == [turn.start for turn in expected.turns]
    assert soundfile.info(files.table(Path("out/our talk_turns/wav.scp"))["our_talk_source2"])

    # Its own lists may go, and they serve as turns. Anyone else's stay.
    assert "is not from this run" in ok(capsys, "separate", recording, "out", "meeting.talkers=2")
    ok(capsys, "enhance", recording, "turns", "--rttm", "out/our talk.rttm", "separator=none")
    Path("out/our talk.rttm").write_text("mine")
    status, printed = run(capsys, "separate", recording, "out")
    assert (status, Path("out/our talk.rttm").read_text()) == (1, "mine")
    assert "not ours to replace" in printed


def test_separate_a_corpus(recording, capsys):
    soundfile.write("in/silent.wav", np.zeros((RATE, 2)), RATE)
    command = "separate", "in", "out", "corpus.workers=1", "meeting.corpus=lhotse"
    ok(capsys, *command)
    talk, silent = report("out")
    assert (len(talk["outputs"]), silent["outputs"], silent["turns"]) == (3, [], [])
    cuts = lhotse.load_manifest("out/turns/cuts.jsonl.gz")
    lhotse.validate(cuts, read_data=True)
    assert [cut.start for cut in cuts] == [start for _, start, _ in talk["turns"]]
    assert [*read_turns(Path("out/turns.rttm"))["our_talk"]] == ["source0", "source1", "source2"]
    assert "2 kept from before" in ok(capsys, *command)


@pytest.mark.parametrize("name", ["a.stm", "supervisions.jsonl.gz", "cuts.json"])
def test_lists_of_turns(here, name):
    found = read_turns(Path(listed(name)))["our_talk"]
    assert found == {
        "P0": {(0.5, 4.0): "one", (9.0, 12.5): "five"},
        "P1": {(3.0, 6.5): "two three"},
        "P2": {(6.0, 9.5): "four"},
    }


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.stm", "talk 1 Ann 2 1 hello", "a.stm:1: the turn ends before"),
        ("a.stm", "talk 1 Ann", "expected FILE CHANNEL"),
        ("a.jsonl", '{"recording_id": "a", "start": 0, "duration": 1}', "names no speaker"),
        ("a.jsonl", '{"audio_filepath": "a.wav"}', "expected a Lhotse supervision"),
    ],
)
def test_bad_lists_of_turns(here, name, text, message):
    Path(name).write_text(text)
    with pytest.raises(ValueError, match=message):
        read_turns(Path(name))


def test_turns_share_their_work_however_the_run_is_cut(recording, capsys, monkeypatch):
    monkeypatch.setattr(corpus_turns, "STRETCH", 5)
    fits, fit = [], Engine.fit
    monkeypatch.setattr(Engine, "fit", lambda *given: fits.append(1) or fit(*given))
    Path("wav.scp").write_text(f"our_talk {recording}\n")
    command = "--rttm", listed("a.jsonl"), "corpus.workers=1"
    ok(capsys, "enhance", "wav.scp", "out", *command)
    assert len(fits) == 2
    assert sorted(files.table(Path("out/text")).values()) == sorted(WORDS)
    wave, talkers = meeting(mics=2)
    for turn, line in zip(sorted(TURNS), report("out"), strict=True):
        y = torch.from_numpy(soundfile.read(f"out/{line['outputs'][0]}", dtype="float32")[0])
        said = cut(talkers[turn.talker], turn)
        assert quality(y, said) > quality(cut(wave[0], turn), said) + 3

    shutil.copytree("out/audio", "first")
    min(Path("out/audio").iterdir()).unlink()
    assert "1 utterances written" in ok(capsys, "enhance", "wav.scp", "out", *command)
    for shard in ("1/2", "2/2"):
        ok(capsys, "enhance", "wav.scp", "parts", *command, f"corpus.shard={shard}")
    assert len(fits) == 5
    for path in Path("first").iterdir():
        same = {Path(out, "audio", path.name).read_bytes() for out in ("out", "parts")}
        assert same == {path.read_bytes()}


def test_a_turn_past_the_end_fails_alone(recording, capsys):
    turns = listed("a.stm", [TURNS[0], Turn(1, 3, 40)])
    status, printed = run(capsys, "enhance", recording, "out", "--rttm", turns, "separator=gss")
    assert (status, [line["status"] for line in report("out")]) == (1, ["ok", "failed"])
    assert "too early" in printed


def test_the_scores_of_a_meeting():
    true, found = [Turn(0, 0, 10), Turn(1, 10, 20)], [Turn(1, 0.2, 12), Turn(0, 12, 20)]
    seconds = {"wrong_seconds": 1.75, "speech_seconds": 19.0}
    assert diarisation_errors(true, found) == (seconds, {0: 1, 1: 0})
    said, heard = ["A b, c", "d e"], ["a b c d", "e"]
    assert word_errors(true, said, found, heard) == {"errors": 2, "words": 5}
    assert word_errors(true, said, [], []) == {"errors": 5, "words": 5}


def test_evaluate_a_meeting(recording, capsys):
    tiny = "recogniser=custom", "recogniser.model._target_=common.TinyRecogniser"
    printed = ok(
        capsys, "evaluate", recording, "--turns", listed("a.stm"), "--out", "a.jsonl", *tiny
    )
    assert "3 talkers for 3" in printed
    scores = json.loads(Path("a.jsonl").read_text())["front_end"]
    assert scores["words"] == 5
    assert scores["wrong_seconds"] < 0.15 * scores["speech_seconds"]

    wave, talkers = meeting(mics=2)
    images = torch.cat([wave[None], torch.zeros(2, *wave.shape)])
    np.savez("a.npz", images=images, dry=talkers, rate=RATE, turns=TURNS)
    ok(capsys, "evaluate", "a.npz", "--out", "a.jsonl")
    scores = json.loads(Path("a.jsonl").read_text())
    assert (
        min(scores[k]["sdr"] for k in ("true_turns", "front_end")) > scores["microphone"]["sdr"] + 3
    )

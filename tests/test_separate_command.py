"""`torchbss separate`, on files and in a pipe."""

import io
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import torch
from common import assert_close, separation, streamed, talkers

from torchbss import OnlineAuxIVA, StreamingFrontEnd
from torchbss.app.cli import main
from torchbss.cues import Direction
from torchbss.data.scenes import TABLET

PIPE = ["separate", "-", "-", "--rate", "8000", "--channels", "2"]


@pytest.fixture
def recording(tmp_path):
    images = talkers(40)
    soundfile.write(tmp_path / "two talkers.wav", images.sum(0).T, 8000, "FLOAT")
    return tmp_path / "two talkers.wav", images


def outputs(folder):
    return torch.stack([torch.tensor(soundfile.read(p)[0]) for p in sorted(folder.iterdir())])


@pytest.mark.parametrize(
    "overrides", [["separator=auxiva"], ["separator=online_auxiva"], ["separator=online_ngiva"]]
)
def test_one_file_per_source(recording, tmp_path, overrides):
    path, images = recording
    assert main(["separate", str(path), str(tmp_path / "new"), *overrides]) == 0
    names = sorted(p.name for p in (tmp_path / "new").iterdir())
    assert names == ["two talkers_source0.wav", "two talkers_source1.wav"]
    assert separation(outputs(tmp_path / "new"), images, 30 * 8000) > 6


def test_a_direction_and_fewer_sources(tmp_path, capsys):
    wave = 0.1 * torch.randn(6, 9000)
    soundfile.write(tmp_path / "in.wav", wave.T, 16000, "FLOAT")
    command = [
        "separate",
        str(tmp_path / "in.wav"),
        str(tmp_path / "out"),
        "separator=online_auxiva",
    ]
    cue = ["array=chime_tablet", "cue.towards=[1,1,0]"]
    assert main([*command, *cue, "separator.n_src=2"]) == 0
    expected = streamed(
        StreamingFrontEnd(OnlineAuxIVA(2)), wave[None], cue=Direction(TABLET, [1, 1, 0])
    )
    assert_close(outputs(tmp_path / "out"), expected[0], 1e-4)
    assert main([*command, "separator.n_src=1"]) == 0
    assert "in_source1.wav is not from this run" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["IN", "IN"], "must be a folder"),
        (["IN", "out.wav"], "must be a folder"),
        (["IN", "-"], "both the input and the output"),
        (["IN", "out", "--rate", "8000"], "for a pipe"),
        (["-", "-"], "need --rate and --channels"),
        ([*PIPE[1:], "separator=ngiva"], "needs separator=online"),
        ([*PIPE[1:-1], "0"], "--channels must be"),
        (["IN", "out", "separator=online_auxiva", "separator.n_src=3"], "at most 2 sources"),
        (["IN", "out", "separator=online_ngiva", "rule=scaled"], "does not apply"),
        (["IN", "out", "cue.towards=[0,1,0]"], "needs both"),
        (["IN", "out", "array=chime_tablet", "cue.towards=ahead"], "lists of numbers"),
        (["IN", "out", "array=chime_tablet", "cue.towards=[0,1,0]"], "finds the talkers itself"),
        (
            ["IN", "out", "separator=auxiva", "array=chime_tablet", "cue.towards=[0,1,0]"],
            "6 mics, but",
        ),
        (["IN", "out", "separator.n_src=2"], "add separator=auxiva"),
        (["IN", "out", "separator=five", "meeting.talkers=2"], "need separator=speech"),
        (["IN", "out", "meeting.talkers=0"], "meeting.talkers must be"),
        (["IN", "out", "meeting.corpus=nemo"], "kaldi, lhotse"),
    ],
)
def test_mistakes(recording, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert main(["separate", *(str(recording[0]) if a == "IN" else a for a in arguments)]) == 1
    assert message in capsys.readouterr().err
    assert [*tmp_path.iterdir()] == [recording[0]]


class Trickle(io.BytesIO):
    """Gives a few bytes at a time, cutting through samples."""

    def read1(self, size):
        return self.read(1237)


@pytest.fixture
def piped(monkeypatch, capsysbinary):
    def run(data, *arguments):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(Trickle(data)))
        return main([*PIPE, *arguments]), *capsysbinary.readouterr()

    return run


@pytest.mark.parametrize(
    ("encoding", "dtype", "scale"),
    [("s16le", "<i2", 2**15), ("s32le", "<i4", 2**31), ("f32le", "<f4", 1)],
)
def test_a_pipe_gives_what_the_module_does(piped, encoding, dtype, scale):
    samples = (talkers(2).sum(0).T.numpy() * scale).astype(dtype)
    status, out, _ = piped(samples.tobytes(), "--encoding", encoding)
    wave = torch.tensor(samples / scale).T[None].float()
    expected = streamed(StreamingFrontEnd(sample_rate=8000), wave)[0].T
    assert status == 0
    assert_close(np.frombuffer(out, dtype).reshape(-1, 2) / scale, expected, 1e-3)


def test_bad_input_in_a_pipe(piped):
    assert piped(b"")[:2] == (0, b"")
    status, out, err = piped(b"RIFF" + bytes(4000))
    assert (status, out, b"-t raw" in err) == (1, b"", True)
    status, out, err = piped(bytes(4002))
    assert (status, len(out), b"within a sample" in err) == (1, 4000, True)
    samples = talkers(2).sum(0).T.numpy().copy()
    samples[5000::100, 1] = np.nan
    status, out, err = piped(samples.tobytes(), "--encoding", "f32le")
    assert (status, err.count(b"NaN")) == (0, 1)
    assert np.isfinite(np.frombuffer(out, "<f4")).sum() == samples.size


def test_a_pipe_answers_before_its_input_ends_and_stops_with_its_reader():
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-m", "torchbss", *PIPE], **streams) as process:
        second = (talkers(1).sum(0).T.numpy() * 2**15).astype("<i2").tobytes()
        process.stdin.write(second)
        process.stdin.flush()
        assert any(process.stdout.read(4 * (8000 - 2047)))
        process.stdout.close()
        process.stdin.write(second)
        process.stdin.close()
        assert process.wait(60) == 0
        assert b"rror" not in process.stderr.read()

import os
import re
from unittest import mock

import numpy as np
import pytest
import soundfile
import torch
from common import assert_close

from torchbss import FIVE, NGIVA, OGIVE, AuxIVA, FrontEnd, SpeechExtractor, priors
from torchbss.app import config
from torchbss.app.cli import main
from torchbss.data.scenes import demo_scene
from torchbss.ops import cpu


@pytest.fixture(scope="module")
def images():
    return torch.stack(demo_scene()[:2])[..., :24000]


@pytest.fixture
def wave(images, tmp_path, monkeypatch):
    """The recording, also saved as in.wav in the working directory."""
    monkeypatch.chdir(tmp_path)
    soundfile.write("in.wav", images.sum(0).T, 16000, "FLOAT")
    return images.sum(0)


def enhance(*arguments):
    assert main(["enhance", *arguments]) == 0
    return soundfile.read(arguments[1], dtype="float32")[0]


def refusal(capsys, *arguments):
    """The one line that a mistake earns. It leaves every file as it was."""
    before = {name: os.lstat(name).st_mtime_ns for name in os.listdir()}
    try:
        status = main(["enhance", *arguments])
    except SystemExit as stop:
        status = stop.code
    (line,) = capsys.readouterr().err.splitlines()
    assert status in (1, 2)
    assert {name: os.lstat(name).st_mtime_ns for name in os.listdir()} == before
    return line


def test_gives_what_the_module_does_through_the_kernels(wave):
    with mock.patch.object(cpu.past, "regress", wraps=cpu.past.regress) as steps:
        output = enhance("in.wav", "out.wav", "device=cpu")
    assert steps.call_count == SpeechExtractor().n_iter
    assert_close(output, FrontEnd()(wave[None])[0, 0], 1e-3)


@pytest.mark.parametrize(
    ("overrides", "separator"),
    [
        ("", SpeechExtractor()),
        ("separator=five", FIVE()),
        ("separator=five prior=speech", FIVE(prior=priors.Speech())),
        ("separator=ogive", OGIVE()),
        ("separator=ogive separator.step_size=0.1", OGIVE(step_size=0.1)),
        ("separator=auxiva", AuxIVA()),
        ("separator=five prior=smoothed", FIVE(prior=priors.Smoothed())),
        ("separator=five prior=low_rank", FIVE(prior=priors.LowRank())),
        ("separator=ngiva", NGIVA()),
        (
            "separator=five prior=student_t prior.nu=4 separator.tol=1e-2",
            FIVE(tol=0.01, prior=priors.StudentT(4)),
        ),
        (
            "separator=five prior=laplace separator.reference=3",
            FIVE(prior=priors.Laplace(), reference=3),
        ),
        ("prior=gauss separator=ngiva", NGIVA(prior=priors.Gauss())),
        *[
            (f"separator=ogive preconditioner={p}", OGIVE(preconditioner=p))
            for p in ("none", "band", "whiten", "natural")
        ],
        *[(f"separator=ogive rule={rule}", OGIVE(rule=rule)) for rule in ("gradient", "adagrad")],
        *[
            (f"separator=ngiva rule={r}", NGIVA(rule=r))
            for r in ("plain", "nonholonomic", "scaled")
        ],
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_group_builds_its_module(wave, overrides, separator):
    built = config.load(overrides.split()).separator
    assert repr(built) == repr(separator)
    assert vars(built.prior) == vars(separator.prior)
    assert enhance("in.wav", "out.wav", *overrides.split(), "separator.n_iter=3").std() > 0


def test_oracle_takes_the_target(wave, images):
    soundfile.write("target.wav", images[0].T, 16000, "FLOAT")
    output = enhance(
        "in.wav", "out.wav", "--target", "target.wav", "separator=ogive", "preconditioner=oracle"
    )
    assert_close(output, images[0, 0], 0.6)


@pytest.mark.parametrize(
    ("name", "kind", "subtype", "written"),
    [
        ("a = b, é [1].WAV", "WAV", "PCM_16", "PCM_16"),
        ("extensible.wav", "WAVEX", "PCM_24", "PCM_24"),
        ("wide.wav", "RF64", "PCM_32", "FLOAT"),
        ("packed.flac", "FLAC", "PCM_16", "PCM_16"),
    ],
)
def test_files_as_people_save_them(wave, name, kind, subtype, written):
    soundfile.write(name, wave.T, 44100, subtype, format=kind)
    output = enhance(name, f"new/{name}.wav", "separator=five")
    info = soundfile.info(f"new/{name}.wav")
    assert (info.samplerate, info.subtype, info.channels) == (44100, written, 1)
    assert_close(output, FrontEnd(FIVE(), 44100)(wave[None])[0, 0], 0.05)


def test_a_file_recorded_through_a_pipe_is_not_truncated(wave, tmp_path):
    data = (tmp_path / "in.wav").read_bytes()
    size = data.index(b"data") + 4
    (tmp_path / "piped.wav").write_bytes(data[:size] + b"\xff" * 4 + data[size + 4 :])
    assert np.array_equal(enhance("piped.wav", "a.wav"), enhance("in.wav", "b.wav"))


@pytest.mark.parametrize("name", ["out.wav", "out.flac"])
def test_never_clips(wave, capsys, name):
    soundfile.write("loud.wav", 100 * wave.T, 16000, "FLOAT")
    output, quiet = enhance("loud.wav", name), enhance("in.wav", "quiet.wav")
    assert "turned down" in capsys.readouterr().err
    assert_close(output, 0.99 * quiet / abs(quiet).max(), 5e-3)


@pytest.mark.parametrize(
    ("change", "note"),
    [
        (lambda wave: wave[:1], "one channel"),
        (lambda wave: 0 * wave, "silent"),
        (lambda wave: wave[:, :300], "too short"),
        (lambda wave: wave * torch.arange(6)[:, None], "channel 1 took its place"),
    ],
)
def test_unusual_recordings_get_a_note(wave, capsys, change, note):
    soundfile.write("odd.wav", change(wave).T, 16000, "FLOAT")
    assert len(enhance("odd.wav", "out.wav")) == change(wave).shape[1]
    assert note in capsys.readouterr().err


@pytest.mark.parametrize("name", ["mono.wav", "new/../mono.wav", "soft.wav", "hard.wav"])
def test_never_overwrites_its_input(wave, capsys, name):
    soundfile.write("mono.wav", wave[0], 16000)
    os.symlink("mono.wav", "soft.wav")
    os.link("mono.wav", "hard.wav")
    assert "is the input" in refusal(capsys, "mono.wav", name)


def test_swapped_arguments_do_not_destroy_the_recording(wave, capsys):
    enhance("in.wav", "out.wav")
    enhance("in.wav", "out.wav")
    assert "multichannel" in refusal(capsys, "out.wav", "in.wav")


def test_one_microphone_is_not_copied_over_the_next(wave, capsys):
    for mic in (1, 2):
        soundfile.write(f"CH{mic}.wav", wave[mic], 16000)
    assert "refusing" in refusal(capsys, "CH1.wav", "CH2.wav")


@pytest.mark.parametrize("kind", ["WAVEX", "RF64", "W64", "AIFF", "AU"])
def test_truncation_is_noticed(wave, capsys, kind):
    soundfile.write("take", wave.T, 16000, format=kind)
    enhance("take", "whole.wav", "separator.n_iter=1")
    os.truncate("take", 50000)
    assert "truncated" in refusal(capsys, "take", "out.wav")


def test_the_demo_spares_other_recordings(wave, capsys):
    os.rename("in.wav", "mixture.wav")
    assert main(["demo", "--out", "."]) == 1
    assert "not from an earlier demo" in capsys.readouterr().err
    assert soundfile.info("mixture.wav").frames == wave.shape[1]


def test_a_failed_write_keeps_the_old_output(wave, capsys):
    enhance("in.wav", "out.wav")
    with mock.patch(
        "soundfile.SoundFile.write", side_effect=OSError(28, "No space left on device")
    ):
        assert "cannot write out.wav: No space" in refusal(capsys, "in.wav", "out.wav")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in.wav", "required: OUT"),
        ("missing.wav out.wav", "cannot read missing.wav: No such file"),
        (". out.wav", "OUT must be a folder"),
        ("text.wav out.wav", "cannot read text.wav"),
        ("text.raw out.wav", "cannot read text.raw"),
        ("in.wav out.wav prior.nu=4", "does prior= name"),
        ("cut.wav out.wav", "cut.wav is truncated"),
        ("cut.flac out.wav", "cut.flac"),
        ("empty.wav out.wav", "no samples"),
        ("nan.wav out.wav", "NaN"),
        ("in.wav out.mp3", "must end in .wav or .flac"),
        ("in.wav text.wav/out.wav", "cannot write"),
        ("in.wav out.wav max_samples=1000", "more than max_samples"),
        ("in.wav out.wav ngiva", "key=value"),
        ("in.wav out.wav prior=cauchy", "one of gauss, laplace, low_rank, neural"),
        ("in.wav out.wav n_iter=5", "no setting n_iter"),
        ("in.wav out.wav +n_iter=5", "no setting n_iter"),
        ("in.wav out.wav separator.n_iter=many", "n_iter must be a whole number"),
        ("in.wav out.wav separator.reference=6", "mics are 0 to 5"),
        ("in.wav out.wav separator=ogive rule=scaled", "one of gradient, adagrad"),
        (
            "in.wav out.wav preconditioner=band",
            "does not apply to SpeechExtractor; try separator=ogive",
        ),
        ("in.wav out.wav separator.step_size=0.1", "no setting separator.step_size"),
        ("in.wav out.wav separator=none prior=gauss", "does not apply to Passthrough"),
        ("in.wav out.wav separator=mvdr", "--mask"),
        ("in.wav out.wav separator=ngiva preconditioner=band", "does not apply to NGIVA"),
        ("in.wav out.wav separator=ogive preconditioner=oracle", "--target"),
        (
            "in.wav out.wav separator=ogive preconditioner=oracle --target short.wav",
            "length and rate",
        ),
        ("in.wav out.wav device=cuda:99", "not available"),
        ("in.wav out.wav front_end.hop=600", "half"),
    ],
)
def test_a_mistake_gets_one_line(wave, tmp_path, capsys, arguments, message):
    for name in ("text.wav", "text.raw"):
        (tmp_path / name).write_text("not audio")
    for name in ("cut.wav", "cut.flac"):
        soundfile.write(name, wave.T, 16000)
        os.truncate(name, 50000)
    soundfile.write("empty.wav", np.zeros((0, 2)), 16000)
    soundfile.write("short.wav", wave.T[:100], 16000)
    soundfile.write("nan.wav", np.full((100, 2), np.nan), 16000, "FLOAT")
    assert message in refusal(capsys, *arguments.split())


def test_demo(tmp_path, capsys):
    assert main(["demo", "--out", str(tmp_path)]) == 0
    assert float(re.search(r"SNR improvement: (\S+) dB", capsys.readouterr().out)[1]) > 8.5
    assert (tmp_path / "before_after.png").read_bytes().startswith(b"\x89PNG")
    channels = {path.stem: soundfile.info(path).channels for path in tmp_path.glob("*.wav")}
    assert channels == {"mixture": 6, "before": 1, "after": 1}
    assert main(["demo", "--out", str(tmp_path), "separator.n_iter=1"]) == 0
    with (tmp_path / "before_after.png").open("ab") as picture:
        picture.write(b"edited")
    assert main(["demo", "--out", str(tmp_path)]) == 1

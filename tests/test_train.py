"""`torchbss train`, on short examples and a tiny recogniser."""

import csv
import json
import os
import shutil
from pathlib import Path

import pytest
import soundfile
import torch
import yaml
from common import assert_close, command, run, talkers
from sequence_models import save_whisper

import torchbss
from torchbss.app.train.module import Training
from torchbss.data.scenes import SPEECH

SMALL = "data.seconds=0.5 data.scenes=4 data.validation_scenes=2 trainer.max_epochs=2 device=cpu"
NETWORK = "prior.channels=4 prior.layers=1 separator.n_iter=2 front_end.n_fft=128"
TINY = "recogniser=custom recogniser.model._target_=common.TinyRecogniser"


def train(capsys, *arguments, folder="run"):
    status, printed = run(capsys, "train", "--out", folder, *" ".join([SMALL, *arguments]).split())
    assert status == 0, printed
    return torchbss.load(f"{folder}/front_end.pt")


def weights(front):
    return torch.nn.utils.parameters_to_vector(front.parameters())


def logged(name, folder="run"):
    with open(f"{folder}/logs/version_0/metrics.csv") as file:
        return [float(row[name]) for row in csv.DictReader(file) if row[name]]


@pytest.fixture
def recorded(here):
    """Mixtures of several lengths, rates and channel counts, with two talkers and a transcript."""
    lines = []
    for k, (mics, rate, samples) in enumerate(
        [(3, 16000, 9000), (3, 16000, 7000), (2, 8000, 6000)]
    ):
        images = talkers(1, mics, rate=rate, seed=k)[..., :samples]
        for name, wave in {"mix": images.sum(0), "a": images[0], "b": images[1, :1]}.items():
            Path(name).mkdir(exist_ok=True)
            soundfile.write(f"{name}/{k}.wav", wave.T, rate, "FLOAT")
        lines.append(json.dumps({"audio_filepath": f"mix/{k}.wav", "text": "A cat."}))
    Path("mix.jsonl").write_text("\n".join(lines))


def test_learns_from_the_bundled_speech_and_the_result_enhances(here, capsys):
    front = train(capsys, NETWORK, "data.scenes=16 data.seconds=1 optimizer.lr=1e-2")
    assert logged("val_sdr")[-1] > logged("val_sdr")[0] + 0.1
    assert yaml.safe_load(Path("run/config.yaml").read_text())["prior"]["channels"] == 4
    assert torch.equal(weights(torchbss.load("run/last.ckpt")), weights(front))
    assert torch.load("run/best.ckpt", weights_only=True)["torchbss"]["format"] == 1

    wave = talkers(1, 3, rate=16000).sum(0)
    soundfile.write("in.wav", wave.T, 16000, "FLOAT")
    for way in (["--checkpoint", "run/last.ckpt"], ["checkpoint=run/front_end.pt"]):
        assert (
            run(capsys, "enhance", "in.wav", "out.wav", *way, "front_end.postfilter=false")[0] == 0
        )
        expected = torchbss.load("run/last.ckpt", postfilter=False)(wave[None])[0, 0]
        assert_close(soundfile.read("out.wav")[0], expected, 1e-4)
    assert (
        "checkpoint decides" in run(capsys, "enhance", "in.wav", "out.wav", *way, "prior=gauss")[1]
    )


def test_a_resumed_run_equals_an_unbroken_one(here, capsys, monkeypatch):
    unbroken = train(capsys, NETWORK, "trainer.max_epochs=3", folder="whole")
    step = Training.training_step

    def failing(self, batch):
        if self.global_step == 3:
            raise OSError("power cut")
        return step(self, batch)

    with monkeypatch.context() as patch, pytest.raises(AssertionError, match="power cut"):  # noqa: PT012
        patch.setattr(Training, "training_step", failing)
        train(capsys, NETWORK, "trainer.max_epochs=3")
    resumed = train(capsys, NETWORK, "trainer.max_epochs=3 data.workers=1")
    assert_close(weights(resumed), weights(unbroken), 1e-5)
    assert not torch.allclose(
        weights(train(capsys, NETWORK, "seed=1", folder="b")), weights(resumed)
    )
    with pytest.raises(AssertionError, match="a run in which seed was 0"):
        train(capsys, NETWORK, "seed=1")


def test_a_run_goes_on_only_with_its_data_and_its_checkpoint(recorded, capsys):
    data = f"{NETWORK} --references a --mixtures"
    train(capsys, data, "mix")
    train(capsys, data, "./mix/", "trainer.max_epochs=3")
    for change, message in [
        (lambda: None, "trainer: .*max_epochs"),
        (lambda: os.truncate("run/last.ckpt", 999), "damaged"),
        (lambda: os.remove("run/last.ckpt"), "no last.ckpt"),
        (lambda: os.remove("mix/0.wav"), "data_fingerprint was"),
    ]:
        change()
        with pytest.raises(AssertionError, match=message):
            train(capsys, data, "mix", "trainer.max_epochs=1")
    with pytest.raises(AssertionError, match="needs an end"):
        train(capsys, NETWORK, "trainer.max_epochs=-1", folder="endless")


def test_the_reference_follows_the_front_end_off_a_dead_microphone(here, capsys):
    images = talkers(1, mics=4, rate=16000) * torch.arange(4).sign()[:, None]
    soundfile.write("mix.wav", images.sum(0).T, 16000)
    soundfile.write("talker.wav", images[0].T, 16000)
    train(capsys, NETWORK, "--mixtures mix.wav --references talker.wav")
    assert logged("val_sdr")[0] > -10


def test_two_processes_learn_what_one_does_from_their_joint_batches(here, capsys):
    options = f"{NETWORK} optimizer._target_=torch.optim.SGD ~optimizer.betas optimizer.lr=0.1"
    both = f"train --out two {SMALL} {options} data.batch_size=1 trainer.devices=2"
    process = command(*both.split())
    alone = train(capsys, options, "data.batch_size=2")
    printed = process.communicate(timeout=300)[0]
    assert process.returncode == 0, printed
    assert printed.count("Trained to step 4") == 1
    assert alone.separator.prior.out_of_bands.weight.abs().max() > 1e-3
    assert_close(weights(torchbss.load("two/front_end.pt")), weights(alone), 1e-4)


@pytest.mark.parametrize("separator", ["ogive", "ngiva"])
def test_step_sizes_and_nu(here, capsys, separator):
    options = "separator.n_iter=3 separator.learn_steps=true prior=student_t prior.learn=true"
    noise = f"--speech {SPEECH} --noise {SPEECH}/synthetic_background.flac data.used_mics=[2,4]"
    front = train(capsys, f"separator={separator}", options, noise)
    assert len(set(front.separator.step_size().tolist())) == 3
    assert front.separator.prior.nu().item() != pytest.approx(10, abs=1e-4)


def test_a_separator_from_mixtures_with_references(recorded, capsys):
    data = "--mixtures mix --references a --references b separator=auxiva separator.n_src=2"
    swapped = data.replace("a --references b", "b --references a")
    assert_close(*(weights(train(capsys, d, NETWORK, folder=d[28])) for d in (data, swapped)), 1e-4)


@pytest.mark.parametrize("data", ["", "--mixtures mix.jsonl", "--speech mix.jsonl"])
def test_ctc_falls_through_a_frozen_recogniser(recorded, capsys, data):
    front = train(capsys, data, NETWORK, "loss=ctc trainer.max_epochs=3 data.held_out=0", TINY)
    assert front.separator.prior.out_of_bands.weight.abs().max() > 1e-3
    if "--mixtures" in data:  # It then validates on what it learned from.
        assert logged("val_ctc")[-1] < logged("val_ctc")[0]
    assert len(logged("val_wer")) == 4
    assert not any("recogniser" in name for name in torch.load("run/last.ckpt")["state_dict"])


@pytest.mark.parametrize("model", ["whisper", "custom"])
def test_a_sequence_models_own_loss_falls(recorded, capsys, model):
    own = {"whisper": f"name={save_whisper('tiny')}", "custom": "_target_=sequence_models.Quiet"}
    options = f"--mixtures mix.jsonl loss=asr recogniser={model} recogniser.model.{own[model]}"
    train(capsys, options, NETWORK, "data.held_out=0 trainer.max_epochs=1")
    assert logged("val_asr")[-1] < logged("val_asr")[0]
    assert model == "whisper" or logged("val_wer") == [50, 50]


def test_whisper_refuses_a_long_utterance_before_the_run(here, capsys):
    options = f"loss=asr recogniser=whisper recogniser.model.name={save_whisper('tiny')}"
    status, printed = run(capsys, "train", "data.seconds=3", *options.split())
    assert status == 1
    assert "synthetic_background: Whisper's loss takes up to 2 s" in printed
    assert not Path("torchbss-train").exists()


def test_a_run_from_before_loss_asr_resumes(here, capsys):
    train(capsys, NETWORK, "data.scenes=1 data.validation_scenes=1 trainer.max_epochs=1")
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    del config["loss"]["asr"], config["separator"]["block"]
    config["separator"]["background"] = "varying"
    Path("run/config.yaml").write_text(yaml.safe_dump(config))
    train(capsys, NETWORK, "data.scenes=1 data.validation_scenes=1")
    assert torch.load("run/last.ckpt")["global_step"] == 2


def test_a_recogniser_trains_along(recorded, capsys):
    options = "--mixtures mix.jsonl loss=ctc recogniser.frozen=false recogniser_lr=0.1"
    train(capsys, options, NETWORK, TINY, "trainer.precision=bf16-mixed")
    assert logged("val_ctc")[-1] < 0.9 * logged("val_ctc")[0]
    assert "recogniser.model.layers.0.weight" in torch.load("run/last.ckpt")["state_dict"]


def test_a_sweep(here, capsys, monkeypatch):
    jobs = []

    def start(line):
        jobs.append(line[3:])
        return type("Done", (), {"returncode": run(capsys, *line[3:])[0]})

    monkeypatch.setattr("subprocess.run", start)
    shutil.copytree(SPEECH, "a = é")
    sweep = f"-m {SMALL} {NETWORK} seed=range(2) data.speed=[1,1],[0.9,1] trainer.max_epochs=1"
    assert run(capsys, "train", "--speech", "a = é", *sweep.split())[0] == 0
    configs = [
        yaml.safe_load(Path(f"torchbss-train/{k}/config.yaml").read_text()) for k in range(4)
    ]
    assert [(c["seed"], c["data"]["speed"][0]) for c in configs] == [
        (0, 1),
        (0, 0.9),
        (1, 1),
        (1, 0.9),
    ]
    assert configs[3]["data"]["speech"] == ["a = é"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("prior=gauss", "nothing to learn"),
        ("separator=online_auxiva", "batch separator"),
        ("--mixtures mix", "needs --references"),
        (f"--mixtures mix loss=ctc {TINY}", "0 has no transcript"),
        (f"loss=ctc {TINY} recogniser.frozen=false", "only a frozen recogniser"),
        (f"--mixtures mix.jsonl loss=ctc {TINY} recogniser.tokens=_abc", "no token for ['t']"),
        ("loss.ctc=1", "needs a recogniser"),
        ("loss=asr", "needs a recogniser"),
        ("loss=ctc recogniser=custom recogniser.model._target_=sequence_models.Quiet", "loss=asr"),
        ("--mixtures mix --speech a", "either mixtures"),
        (f"--mixtures mix --references {SPEECH}", "has no 0"),
        ("--speech nowhere", "cannot read nowhere"),
        ("data.stage.snr=[5,0]", "in that order"),
        ("data.used_mics=[2,9]", "used_mics"),
        ("+data.second=1", "no setting data.second"),
        ("+trainer.epochs=1", "epochs"),
        ("optimizer._target_=torch.optim.SGD", "~optimizer.NAME"),
        ("separator.n_iter=0", "nothing to learn"),
        ("seed=0,1", "--multirun"),
    ],
)
def test_a_mistake_gets_one_line(recorded, capsys, arguments, message):
    status, printed = run(capsys, "train", *arguments.split())
    assert (status, printed.count("\n")) == (1, 1)
    assert message in printed
    assert not Path("torchbss-train").exists()

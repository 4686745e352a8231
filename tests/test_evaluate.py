import json
import re
from pathlib import Path

import fast_bss_eval
import numpy as np
import pytest
import soundfile
import torch
from common import TinyRecogniser, assert_close, run, talkers
from sequence_models import save_whisper

from torchbss import FrontEnd
from torchbss.asr import Recogniser, Whisper, word_errors
from torchbss.baselines import delay_and_sum
from torchbss.cues import Direction
from torchbss.data.scenes import demo_scene
from torchbss.metrics import snr_improvement

TINY = ["recogniser=custom", "recogniser.model._target_=common.TinyRecogniser"]


@pytest.fixture
def scenes(here):
    target, noise = (image[:, 4000:36000] for image in demo_scene()[:2])
    found = {"0_loud": torch.stack([target, noise]), "1_mild": torch.stack([target, noise / 2])}
    for folder in ("mix", "talker", "scenes"):
        Path(folder).mkdir()
    for key, images in found.items():
        soundfile.write(f"mix/{key}.wav", images.sum(0).T, 16000, "FLOAT")
        soundfile.write(f"talker/{key}.wav", images[0].T, 16000, "FLOAT")
        np.savez(f"scenes/{key}.npz", images=images, rate=16000, text="the kettle")
    Path("mix/text").write_text("0_loud the kettle\n1_mild The kettle.\n")
    return found


def report(capsys, *arguments, status=0):
    found, printed = run(capsys, "evaluate", *arguments, "--out", "scores.jsonl")
    assert found == status, printed
    lines = map(json.loads, Path("scores.jsonl").read_text().splitlines())
    return {line["id"]: line for line in lines}, printed


def test_scores_are_the_librarys(scenes, capsys):
    lines, printed = report(capsys, "mix", "--references", "talker", "--group", r"_(\w+)", *TINY)
    images, front = scenes["0_loud"], FrontEnd()
    fit, ours = front.estimate(images.sum(0)[None]), lines["0_loud"]["front_end"]
    sdr, sir, *_ = fast_bss_eval.bss_eval_sources(
        images[:, 0].double().numpy(), fit.output[0].double().numpy()
    )
    gain = snr_improvement(fit.demix, images[:1], images[1:], front.stft)
    assert [ours[key] for key in ("sdr", "sir", "snr_improvement")] == pytest.approx(
        [sdr[0], sir[0], gain.item()], abs=0.02
    )
    (heard,) = Recogniser(TinyRecogniser()).transcribe(fit.output[0])
    assert (ours["errors"], ours["words"]) == word_errors(heard, "the kettle")
    assert (
        lines["0_loud"]["microphone"]["sdr"] < lines["0_loud"]["delay_and_sum"]["sdr"] < ours["sdr"]
    )

    mean = np.mean([line["front_end"]["sdr"] for line in lines.values()])
    assert re.search(
        rf"All, 2 .*\nmicrophone .*\ndelay and sum .*\nfront end +{mean:.2f} ", printed
    )
    assert "loud, 1" in printed
    assert re.search(r"Worst .*\n0_loud .*\n1_mild", printed)

    same, _ = report(capsys, "scenes", *TINY)
    for key in ("sdr", "sir", "snr_improvement", "errors"):
        assert same["0_loud"]["front_end"][key] == pytest.approx(ours[key], abs=0.01)


def test_outputs_that_exist_and_one_that_does_not(scenes, capsys):
    own, _ = report(capsys, "mix", "--references", "talker", "recogniser=none")
    assert run(capsys, "enhance", "mix", "out", "output.rate=32000")[0] == 0
    Path("out/1_mild.wav").rename("out/other.wav")
    lines, printed = report(
        capsys, "mix", "--references", "talker", "--outputs", "out", *TINY, status=1
    )
    assert lines["0_loud"]["outputs"]["sdr"] == pytest.approx(
        own["0_loud"]["front_end"]["sdr"], abs=0.2
    )
    assert "out has no 1_mild" in printed
    assert lines["1_mild"]["status"] == "failed"


@pytest.mark.parametrize("separator", ["auxiva", "online_auxiva"])
def test_several_talkers_in_any_order(here, capsys, separator):
    images = talkers(12)
    for name, wave in {"mix": images.sum(0), "a": images[0, :1], "b": images[1, :1]}.items():
        soundfile.write(f"{name}.wav", wave.T, 8000, "FLOAT")
    found = [
        report(
            capsys,
            "mix.wav",
            "--references",
            f"{x}.wav",
            "--references",
            f"{y}.wav",
            f"separator={separator}",
        )[0]["mix"]
        for x, y in ("ab", "ba")
    ]
    assert found[0]["front_end"]["sdr"] == pytest.approx(found[1]["front_end"]["sdr"], abs=0.01)
    assert found[0]["front_end"]["sir"] >= found[0]["front_end"]["sdr"] > 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("talker", "needs --references, or transcripts"),
        ("mix --out mix/text", "not an earlier report"),
        ("mix --references talker --outputs talker separator.reference=7", "mics are 0 to 5"),
        ("mix --group (", "regular expression"),
        ("scenes talkers=3", "3 or more"),
    ],
)
def test_mistakes(scenes, capsys, arguments, message):
    status, printed = run(capsys, "evaluate", *arguments.split(), *TINY)
    assert status == 1
    assert message in printed


@pytest.mark.parametrize("direction", [None, Direction([[0, 0, 0], [0.343, 0, 0]], [-1, 0, 0])])
def test_delay_and_sum_aligns(direction):
    source = torch.randn(16000)
    summed, *_ = delay_and_sum(torch.stack([source, source.roll(16)])[None], 16000, direction)
    assert_close(summed[0, 0], source, 0.05)


def test_whisper_is_scored_after_its_own_normaliser(scenes, capsys):
    Path("said").write_text("0_loud Twenty one kettles\n")
    options = "recogniser=whisper", f"recogniser.model.name={save_whisper('tiny')}"
    lines, _ = report(capsys, "mix/0_loud.wav", "--text", "said", *options)
    ours, whisper = lines["0_loud"]["front_end"], Whisper("tiny")
    assert [ours["heard"]] == whisper.transcribe(FrontEnd()(scenes["0_loud"].sum(0)[None])[0])
    assert ours["words"] == 2
    assert ours["errors"] == word_errors(ours["heard"], "21 kettles", whisper.normalise)[0]

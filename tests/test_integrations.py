"""Each against the real toolkit, and each example of docs/pipelines.md."""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import lhotse
import numpy as np
import pytest
import soundfile
import torch
from common import assert_close
from lhotse.dataset import AudioSamples, K2SpeechRecognitionDataset
from sequence_models import save_whisper
from torch.nn.functional import pad

import torchbss
from torchbss.data.scenes import demo_scene
from torchbss.integrations import espnet, speechbrain
from torchbss.integrations.huggingface import enhanced
from torchbss.integrations.lhotse import Enhance

PAGE = (Path(__file__).parents[1] / "docs" / "pipelines.md").read_text("utf-8")


def examples(heading, language="python"):
    section = PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return "".join(re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL))


def ran(code):
    exec(code, names := {})
    return names


@pytest.fixture(scope="module")
def scene():
    target, noise, _ = demo_scene()
    wave = (target + noise)[:3, 4000:28000]
    return wave, torchbss.FrontEnd()(wave[None])[0, 0]


@pytest.fixture
def speech(scene, here):
    """What the default makes of array.wav."""
    soundfile.write("array.wav", scene[0].T, 16000, "FLOAT")
    return scene[1]


def test_numpy(speech):
    assert_close(ran(examples("NumPy"))["speech"], speech, 1e-4)
    samples = soundfile.read("array.wav")[0]
    for kind in (np.int16, np.int32):
        whole = (samples * np.iinfo(kind).max).round().astype(kind)
        assert_close(torchbss.enhance(whole, 16000), speech, 1e-2)
    assert torchbss.enhance(samples[:, 0], 8000).shape == (24000,)
    front = torchbss.FrontEnd(torchbss.AuxIVA(2))
    assert torchbss.enhance(samples, 16000, front).shape == (24000, 3)


@pytest.mark.parametrize(
    ("samples", "rate", "message"),
    [
        (np.ones((2, 8000)), 16000, r"axes \(sample, channel\)"),
        (np.ones((0, 2)), 16000, r"axes \(sample, channel\)"),
        (np.ones((8000, 2), np.uint8), 16000, "signed integers"),
        (np.full((8000, 2), np.nan), 16000, "NaN"),
        (np.ones((8000, 2)), 48000, "front end is for 16000 Hz"),
    ],
)
def test_numpy_mistakes(samples, rate, message):
    with pytest.raises((TypeError, ValueError), match=message):
        torchbss.enhance(samples, rate, torchbss.FrontEnd(torchbss.FIVE()))


def test_hugging_face(speech):
    names = ran(examples("Hugging Face").replace("openai/whisper-base", save_whisper("tiny")))
    assert_close(enhanced("array.wav")["raw"], speech, 1e-4)
    assert names["text"] == names["recognise"](speech.numpy(), return_timestamps=True)["text"] != ""


def test_lhotse_on_the_fly_and_stored(speech):
    expected = lhotse.Fbank().extract(speech.numpy(), 16000)
    assert_close(ran(examples("Lhotse"))["inputs"][0], expected, 1e-3)
    (cut,) = lhotse.CutSet.from_file("enhanced_cuts.jsonl.gz")
    assert_close(cut.load_features(), expected, 1e-3)
    assert cut.supervisions[0].text == "Hello"


def test_a_lhotse_cut_keeps_what_it_carries(scene, speech):
    cut = lhotse.Recording.from_file("array.wav").to_cut()
    cut.supervisions = [lhotse.SupervisionSegment("one", "array", 0.75, 0.25, cut.channel, "a")]
    cut.target, cut.accent = cut.recording, "Scottish"
    cut = cut.attach_tensor("labels", np.arange(150), frame_shift=0.01, temporal_dim=0)
    cut = cut.truncate(offset=0.5, duration=0.75).with_channels([0, 2])
    new = Enhance()(cut)
    lhotse.validate(new)
    assert (new.id, new.accent, new.supervisions[0].start) == (cut.id, "Scottish", 0.25)
    assert_close(new.load_audio(), torchbss.FrontEnd()(scene[0][None, ::2, 8000:20000])[0], 1e-4)
    assert_close(new.load_target(), cut.load_target(), 1e-2)
    assert new.load_labels().tolist() == [*range(50, 125)]

    dataset = K2SpeechRecognitionDataset(cut_transforms=[Enhance()], input_strategy=AudioSamples())
    padded = lhotse.CutSet([cut.pad(1.0)])
    assert dataset[padded]["inputs"].shape == (1, 16000)
    with pytest.raises(ValueError, match="no recording"):
        Enhance()(lhotse.MonoCut("bare", 0, 1, 0))


def test_speechbrains_axes_and_lengths(scene):
    wave, front = scene[0][None].repeat(2, 1, 1).requires_grad_(), torchbss.FrontEnd()
    beamformer = speechbrain.Beamformer(front)
    output = beamformer(wave.mT, torch.tensor([1, 1 / 3]))
    assert_close(output.mT, front(wave, [24000, 8000]), 1e-4)
    assert output.requires_grad
    with pytest.raises(ValueError, match="relative"):
        beamformer(wave.mT, torch.tensor([24000, 8000]))
    with pytest.raises(ValueError, match="axes in order"):
        beamformer(wave)


def test_speechbrain(speech):
    """In a process of its own, since its lazy modules break tools that look at every module."""
    checks = f"""
import hyperpyyaml, torch
from speechbrain.lobes.beamform_multimic import DelaySum_Beamformer
output = hyperpyyaml.load_hyperpyyaml({examples("SpeechBrain", "yaml")!r})["beamformer"](wavs[:1])
assert output.shape == DelaySum_Beamformer()(wavs[:1]).shape
torch.save([output, features], "found.pt")
"""
    subprocess.run([sys.executable, "-c", examples("SpeechBrain") + checks], check=True)
    output, features = torch.load("found.pt")
    assert_close(output[0, :, 0], speech, 1e-4)
    assert features.shape == (2, 151, 40)


@pytest.mark.skipif(
    not find_spec("espnet2"), reason="ESPnet pins old libraries, so no extra has it"
)
def test_espnet(scene, speech):
    names = ran(examples("ESPnet"))
    frontend, wave = names["frontend"], scene[0][None]
    # Spectra do not tell where in its last hop a recording ended, and ESPnet mirrors it there.
    whole = torchbss.FrontEnd()(pad(wave, (0, 63), "reflect"))[:, 0]
    expected, frames = frontend(whole, torch.tensor([24063]))
    assert torch.equal(names["frames"], frames)
    assert_close(names["features"], expected, 1e-3)

    # With a front end that only copies a microphone, nothing but an item's last frames may change.
    copying = torchbss.FrontEnd(False, remove_offset=False)
    beamformer = espnet.Beamformer(copying, frontend.stft)
    wave = scene[0].T[None].repeat(2, 1, 1).requires_grad_()
    parts, frames = frontend.stft(wave, torch.tensor([24000, 9000]))
    Y, lengths, _ = beamformer(X := torch.view_as_complex(parts.contiguous()), frames)
    assert_close(Y[1, : frames[1] - 4], X[1, : frames[1] - 4, 0], 1e-4)
    assert torch.equal(lengths, frames)
    assert Y.shape == X[:, :, 0].shape
    assert not Y[1, frames[1] :].any()
    assert torch.autograd.grad(Y.abs().sum(), wave)[0][0, :, 0].all()

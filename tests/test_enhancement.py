"""The blind front end on recordings with faults, a second talker, little noise, and other sizes."""

from functools import cache

import numpy as np
import pytest
import soundfile
import torch
from common import SEPARATORS, STEPPING, assert_close, gradient, mixture, separation
from torch.autograd import gradcheck
from torch.nn.functional import interpolate

from torchbss import FIVE, STFT, WPE, AuxIVA, FrontEnd, SpeechExtractor, Status
from torchbss.app.cli import main
from torchbss.cues import Activity, Direction, Mask
from torchbss.data import audio
from torchbss.data.rooms import convolve, impulse_response
from torchbss.data.scenes import SPEECH, TABLET, demo_scene
from torchbss.linalg import abs2
from torchbss.stages.guidance import on_frames

SAMPLES = 64000
ROOM, MIDDLE = torch.tensor([7, 6, 3.0]), torch.tensor([3.3, 2.6, 1.2])


@cache
def scene():
    """(target or noise, mic, sample)."""
    return torch.stack(demo_scene(seed=1)[:2])[..., :SAMPLES]


@cache
def rivals(mics=None):
    """Two equally loud talkers, in front and to the right."""
    images = []
    for name, place in (("talker", [0, 1, 0]), ("background", [0.87, 0.5, 0])):
        speech = audio.read(SPEECH / f"synthetic_{name}.flac").wave[0, :SAMPLES]
        response = impulse_response(
            ROOM, MIDDLE + torch.tensor(place), MIDDLE + torch.tensor(mics or TABLET), 0.2, 16000
        )
        images.append(0.02 * (image := convolve(speech, response)) / image.std())
    return torch.stack(images)


def broken(fault, mic, wave):
    wave, size = wave.clone(), wave.std()

    def stretches(samples):
        return torch.rand(SAMPLES // samples).repeat_interleave(samples)

    if fault == "crackle":
        wave[mic] += 10 * size * torch.randn(SAMPLES) * stretches(640) ** 6
    elif fault == "clicks":
        wave[mic] = 1e-3 * wave[mic] + size * torch.randn(SAMPLES) * (stretches(80) < 0.02)
    else:
        wave[mic] *= torch.where(stretches(800) < 0.15, 0.03, 1)
    return wave


@pytest.mark.parametrize("mic", [0, 4])
@pytest.mark.parametrize("fault", ["crackle", "clicks", "dropouts"])
def test_a_broken_channel_is_named_and_left_out(fault, mic):
    wave = torch.stack([scene().sum(0), broken(fault, mic, scene().sum(0))])
    fit, reference = FrontEnd(FIVE()).estimate(wave.requires_grad_()), int(mic == 0)
    assert fit.dropped.nonzero().tolist() == [[1, mic]]
    assert fit.status.tolist() == [
        Status.OK,
        Status.BROKEN_CHANNEL | Status.DEAD_REFERENCE * reference,
    ]
    assert fit.reference.tolist() == [0, reference]
    assert_close(fit.output[:1], FrontEnd(FIVE())(wave[:1]), 1e-4)
    assert_close(fit.output[1], FrontEnd(FIVE())(wave[1:, torch.arange(6) != mic])[0], 1e-2)
    fit.output.square().sum().backward()
    assert wave.grad.isfinite().all()


@pytest.mark.parametrize("kind", [*SEPARATORS, SpeechExtractor])
def test_every_separator_screens_unless_told_not_to(kind):
    wave = broken("crackle", 2, scene().sum(0))[None]
    assert FrontEnd(kind(1)).estimate(wave).dropped.nonzero().tolist() == [[0, 2]]
    assert FrontEnd(kind(1, screen=False)).estimate(wave).status == Status.OK


def test_two_broken_channels_of_four():
    wave = broken("crackle", 2, broken("crackle", 3, scene().sum(0)[:4]))
    assert FrontEnd(FIVE()).estimate(wave[None]).dropped.tolist() == [[False, False, True, True]]


def test_a_fixed_reference_stays():
    fit = FrontEnd(FIVE(reference=2)).estimate(broken("dropouts", 2, scene().sum(0))[None])
    assert (fit.status, fit.reference) == (Status.BROKEN_CHANNEL, 2)
    assert separation(fit.output[0], scene(), mic=2) > 5


@pytest.mark.parametrize("fault", ["crackle", "dropouts"])
def test_with_one_good_microphone_that_comes_back(fault):
    wave = broken(fault, 0, scene().sum(0)[:2])[None]
    fit = FrontEnd(FIVE()).estimate(wave)
    assert fit.status == Status.BROKEN_CHANNEL | Status.DEAD_REFERENCE | Status.ONE_CHANNEL
    assert_close(fit.output[0, 0], wave[0, 1] - wave[0, 1].mean(), 1e-3)


def test_healthy_microphones_are_kept():
    far = rivals(((0, 0, 0), (0.1, 0, 0), (-0.1, 0, 0), (-2, -1.5, 0.5))).sum(0)
    ears = rivals()[:, [0, 2]] * torch.tensor([[1, 0.25], [0.25, 1]])[..., None]
    backward = scene().clone()
    backward[0, 1] = 0.1 * convolve(backward[0, 1], 0.7 ** torch.arange(20))
    phone = scene()[1, :2] + scene()[0, :2] * torch.tensor([[2], [0.1]])
    for wave in (far, ears.sum(0), backward.sum(0), scene()[0], phone):
        assert (
            FrontEnd(FIVE()).estimate(wave[None] + 1e-5 * torch.randn(wave.shape)).status
            == Status.OK
        )
    assert not FrontEnd(AuxIVA(1)).estimate(rivals()[None, :, 0]).dropped.any()  # a phone call


def test_dry_mixtures_of_abrupt_noises_seldom_look_broken():
    loudness = torch.rand(40, 4, 32).repeat_interleave(1000, 2)
    wave = torch.randn(40, 4, 4) @ (loudness * torch.randn_like(loudness))
    assert FrontEnd(FIVE(0)).estimate(wave).dropped.sum() <= 4


def cue_for(kind, talker, stft):
    images = rivals()[[talker, 1 - talker]]
    X = stft(images)
    if kind == "direction":
        return Direction(TABLET, [[0, 1, 0], [0.87, 0.5, 0]][talker])
    if kind == "steering":
        return torch.linalg.eigh(X[0] @ X[0].mH)[1][..., -1]
    if kind == "mask":
        return Mask(abs2(X[0, :, 0]) / (abs2(X[:, :, 0]).sum(0) + 1e-20))
    power = images[0, 0].view(-1, 800).square().mean(1)
    return Activity(power > 0.1 * power.mean(), rate=20)


@pytest.mark.parametrize("cue", ["direction", "steering", "activity", "mask"])
@pytest.mark.parametrize("kind", [*SEPARATORS, SpeechExtractor])
def test_a_cue_puts_either_talker_first(kind, cue):
    front = FrontEnd(AuxIVA(10, n_src=2) if kind is AuxIVA else kind())
    wave = rivals().sum(0) + 1e-3 * torch.randn(6, SAMPLES)
    for talker in range(2):
        y = front(wave[None], cue=cue_for(cue, talker, front.stft))[0, :1]
        assert separation(y, rivals()[talker:]) > (2.5 if kind in STEPPING else 5)


def test_the_ways_to_give_activity_agree():
    front, wave = FrontEnd(FIVE()), rivals().sum(0)[None]
    per_sample = (torch.arange(SAMPLES) // 8000 % 3 == 1).float()
    expected = front(wave, cue=Activity(per_sample))
    per_frame = on_frames(
        Activity(per_sample), front.stft, 16000, SAMPLES, torch.tensor([SAMPLES])
    ).values
    for cue in (Activity(per_frame), Activity.of_segments([(0.5, 1), (2, 2.5), (3.5, 4)])):
        assert_close(front(wave, cue=cue), expected, 1e-4)
    alone = front(wave[..., :60000], cue=Activity(per_sample[:60000]))
    assert_close(front(wave, [60000], Activity(per_sample))[..., :60000], alone, 1e-4)


@pytest.mark.parametrize("kind", SEPARATORS)
def test_cues_per_item_with_padding_and_gradients(kind):
    X, mask = mixture(2, 3, 2, 12), 0.1 + 0.8 * torch.rand(2, 3, 12).double()

    def run(X, mask):
        return kind(2)(X, [12, 9], Mask(mask), postfilter=True)

    assert_close(
        run(X, mask)[1:, ..., :9],
        kind(2)(X[1:, ..., :9], None, Mask(mask[1, :, :9]), postfilter=True),
        1e-8,
    )
    assert gradcheck(run, (X.requires_grad_(), mask.requires_grad_()), fast_mode=True)
    for value in (0, 1):  # These say nothing.
        results = gradient(
            lambda mask: run(X.detach().cfloat(), mask), torch.full((3, 12), float(value))
        )
        assert all(result.isfinite().all() for result in results)


def test_mistakes_in_cues():
    wave = torch.randn(1, 2, 4000)
    for message, call in [
        ("between 0 and 1", lambda: Mask(torch.full((5, 5), torch.nan))),
        ("must be real", lambda: Mask(torch.ones(5))),
        ("start < end", lambda: Activity.of_segments([(2, 1)])),
        ("in seconds", lambda: FrontEnd(FIVE())(wave, cue=Activity.of_segments([(100, 200)]))),
        ("pairs", lambda: Activity.of_segments([1, 2])),
        ("4000 samples or 17 frames", lambda: FrontEnd(FIVE())(wave, cue=Activity([0, 1]))),
        (r"\(1, 513, 17\)", lambda: FrontEnd(FIVE())(wave, cue=Mask(torch.ones(257, 17)))),
        ("no clock", lambda: FIVE()(STFT()(wave), cue=Activity([1], rate=10))),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_the_post_filter_gains_and_can_be_switched_off():
    wave = scene().sum(0)[None]
    linear, front = FrontEnd(FIVE(), postfilter=False).estimate(wave), FrontEnd(FIVE())
    filtered = front.stft.inverse(
        linear.demix @ front.stft(wave - wave.mean(2, keepdim=True)), SAMPLES
    )
    assert_close(linear.output, filtered, 1e-3)
    assert separation(front(wave)[0], scene()) > separation(linear.output[0], scene()) + 1


def test_a_clean_recording_passes_but_one_that_starts_quietly_does_not():
    target, noise = scene()
    assert_close(FrontEnd(FIVE())(target[None])[0, 0], target[0], 1e-2)
    assert_close(
        FrontEnd(FIVE())(target[None], cue=Direction(TABLET, [0, 1, 0]))[0, 0], target[0], 0.1
    )
    assert_close(FrontEnd(FIVE())(target[None, :, 16000:32000])[0, 0], target[0, 16000:32000], 0.1)
    wave = target + noise * (torch.arange(SAMPLES) > 16000)
    assert separation(FrontEnd(FIVE())(wave[None])[0], scene()) > separation(wave[:1], scene()) + 5


@pytest.mark.parametrize(
    ("mics", "rate", "seconds", "gain"),
    [
        ([0, 5], 16000, 4, 2),
        ([0, 2, 3, 5], 8000, 4, 5),
        (range(6), 48000, 4, 6),
        (range(6), 16000, 1, 3),
    ],
)
def test_other_sizes(mics, rate, seconds, gain):
    images = interpolate(scene()[:, list(mics)], scale_factor=rate / 16000, mode="linear")
    images = images[..., -seconds * rate :]
    y = FrontEnd(FIVE(), rate)(images.sum(0)[None])[0]
    assert separation(y, images) > separation(images.sum(0)[:1], images) + gain


@pytest.mark.parametrize("cue", ["direction", "steering", "activity", "mask"])
def test_cues_on_the_command_line(cue, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("in.wav", (rivals().sum(0) + 1e-3 * torch.randn(6, SAMPLES)).T, 16000, "FLOAT")
    given = cue_for(cue, 1, FrontEnd(FIVE()).stft)
    if cue == "direction":
        arguments = ["array=chime_tablet", "cue.towards=[0.87,0.5,0]"]
    elif cue == "activity":
        spoken = given.values[0].nonzero()[:, 0].tolist()
        arguments = [f"cue.segments={[[k / 20, (k + 1) / 20] for k in spoken]}"]
    else:
        np.save("cue.npy", (given.values[0] if cue == "mask" else given).numpy())
        arguments = [f"--{cue}", "cue.npy"]
    assert main(["enhance", "in.wav", "out.wav", *arguments]) == 0
    assert separation(audio.read(tmp_path / "out.wav").wave, rivals()[1:]) > 5


def test_the_command_names_a_broken_channel_and_runs_no_pickle(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    soundfile.write("in.wav", broken("clicks", 3, scene().sum(0)).T, 16000, "FLOAT")
    assert main(["enhance", "in.wav", "out.wav", "dereverb=wpe", "front_end.postfilter=false"]) == 0
    assert "drops out was left out (not used: 3)" in capsys.readouterr().err
    np.save("cue.npy", np.array([print]))
    assert main(["enhance", "in.wav", "out.wav", "--mask", "cue.npy"]) == 1
    assert "file of numbers" in capsys.readouterr().err


@pytest.mark.parametrize(("hum", "gain"), [(0, 1), (30, 1), (0, 1e-36)])
def test_wpe_in_single_precision_is_as_good_as_in_double(hum, gain):
    wave = sum(demo_scene()[:2])[None, :, :48000]
    mains = (1 + 0.2 * torch.randn(6, 1)) * torch.sin(
        torch.arange(48000) * 2 * torch.pi * 50 / 16000
    )
    X = STFT()(wave + hum * wave.std() * mains)[:, :20]
    X = X / X.abs().max() * gain
    assert_close(WPE()(X).cdouble() / gain, WPE()(X.cdouble()) / gain, 1e-3)
    if gain == 1:
        assert_close(gradient(WPE(), X)[1], gradient(WPE(), X.cdouble())[1], 2e-2)


def test_moving_pairs_of_rows_converges_sooner_and_to_the_same_place():
    X = mixture(1, 33, 2, 400)
    settled = AuxIVA(300, update="ip")(X)
    errors = {
        u: torch.dist(AuxIVA(4, update=u)(X), settled) / settled.norm() for u in ("ip", "ip2")
    }
    assert errors["ip2"] < min(0.02, errors["ip"] / 3)

"""The default front end, with its shipped weights."""

import hashlib
from functools import cache
from pathlib import Path

import pytest
import soundfile
import torch
from common import SEPARATORS, assert_close, gradient, mixture, run
from pystoi import stoi
from torch import nn
from torch.autograd import gradcheck

import torchbss
from torchbss import FIVE, STFT, AuxIVA, FrontEnd, SpeechExtractor, Status, priors, stages
from torchbss.cues import Activity, Mask
from torchbss.data import audio, noises
from torchbss.data.resampling import resample
from torchbss.data.rooms import convolve, long_response
from torchbss.data.scenes import SPEECH
from torchbss.functional import apply_filters
from torchbss.objectives import sdr
from torchbss.priors.speech import WEIGHTS
from torchbss.priors.speech.bands import BANDS, bands_for

SAMPLES = 56000
ROOM, MIDDLE = torch.tensor([6, 5, 2.8]), torch.tensor([2.8, 2.3, 1.0])


@cache
def dry(name="talker"):
    speech = audio.read(SPEECH / f"synthetic_{name}.flac").wave[0, :SAMPLES]
    return speech / speech.std()


def heard(sound, place, mics=4, rt60=0.4):
    """By a ring, with a power of one."""
    angles = torch.arange(mics) * 2 * torch.pi / mics
    ring = MIDDLE + 0.05 * torch.stack([angles.cos(), angles.sin(), 0 * angles], 1)
    generator = torch.Generator().manual_seed(mics)
    image = convolve(sound, long_response(ROOM, torch.tensor(place), ring, rt60, 16000, generator))
    return image / image.std()


@cache
def recording(mics=4, snr=5, kind="_hiss", rt60=0.4):
    dice = noises.Dice(kind)
    noise = heard(getattr(noises, kind)(SAMPLES, 16000, dice), (1, 4, 1.5), mics, rt60)
    wave = heard(dry(), (3.9, 2.9, 1.3), mics, rt60) + 10 ** (-snr / 20) * noise
    return 0.03 * (wave + 5e-3 * dice.normal(mics, SAMPLES))


def quality(y, reference=None):
    reference = dry() if reference is None else reference
    return float(sdr(y[None, None], reference[None, None], taps=768))


@pytest.mark.parametrize(
    ("mics", "snr", "kind", "gain"),
    [
        (1, 0, "_hiss", 2),
        (2, 5, "_hiss", 5),
        (4, 0, "_knocks", 7),  # burstier than the talker
        (4, 5, "_notes", 7),
        (4, 40, "_hiss", 5),  # only the room
        (8, 5, "_hum", 7),
    ],
)
def test_the_talker_comes_out_clearer(mics, snr, kind, gain):
    wave = recording(mics, snr, kind)
    fit = FrontEnd().estimate(wave[None])
    assert fit.status == Status.OK
    assert quality(fit.output[0, 0]) > quality(wave[0]) + gain
    before, after = (
        stoi(dry()[:-80].numpy(), y[80:].numpy(), 16000) for y in (wave[0], fit.output[0, 0])
    )
    assert after > before + 0.03


@pytest.mark.parametrize("rate", [8000, 22050, 48000])
def test_other_rates_get_the_same_frames_and_as_much_gain(rate):
    front, wave = FrontEnd(sample_rate=rate), resample(recording(), 16000, rate)
    assert front.stft.n_fft / rate == pytest.approx(0.064, rel=0.01)
    y = resample(front(wave[None])[0, 0], rate, 8000)[: SAMPLES // 2]
    usual, reference = (
        resample(x, 16000, 8000) for x in (FrontEnd()(recording()[None])[0, 0], dry())
    )
    assert quality(y, reference) > quality(usual, reference) - 1.5


@pytest.mark.parametrize("mics", [2, 8])
@pytest.mark.parametrize("snr", [5, 40])
def test_half_a_second_is_no_worse_than_the_microphone(mics, snr):
    wave, reference = recording(mics, snr)[:, 4000:12000], dry()[4000:12000]
    assert quality(FrontEnd()(wave[None])[0, 0], reference) > quality(wave[0], reference) - 0.5


def test_clean_speech_is_kept():
    wave = 0.03 * dry() + 3e-5 * torch.randn(2, SAMPLES)
    assert_close(FrontEnd()(wave[None])[0, 0], wave[0], 0.06)


@pytest.mark.parametrize("kind", ["_hiss", "_knocks"])
def test_with_no_speech_the_microphone_comes_back_flagged(kind):
    wave = 0.03 * heard(getattr(noises, kind)(SAMPLES, 16000, noises.Dice(kind)), (1, 4, 1.5))
    wave = wave + 1e-4 * torch.randn(4, SAMPLES)
    fit = FrontEnd().estimate(wave[None])
    assert fit.status == Status.NO_SPEECH
    assert_close(fit.output[0, 0], wave[0] - wave[0].mean(), 1e-2)
    assert_close(fit.demix.weights[0, -1, 9, 0], torch.eye(len(fit.demix.lags) * 4)[0], 0)


def test_a_little_speech_in_a_long_recording_is_found():
    wave = 0.01 * heard(torch.randn(30 * 16000), (1, 4, 1.5), 2)
    wave[:, :24000] += 0.03 * heard(dry()[:24000], (3.9, 2.9, 1.3), 2)
    fit = FrontEnd().estimate(wave[None])
    assert fit.status == Status.OK
    assert fit.output[..., 32000:].std() < 0.3 * wave[0, 32000:].std()


@pytest.mark.parametrize("loud", [0, 1])
def test_of_two_at_once_the_louder_is_kept_and_a_cue_overrules_that(loud):
    voices, places = [dry(), dry("background")], [(3.6, 2.9, 1.3), (2.0, 2.9, 1.2)]
    images = [0.03 * heard(*pair, 6, 0.25) for pair in zip(voices, places, strict=True)]
    wave = (images[loud] + 0.65 * images[1 - loud] + 3e-4 * torch.randn(6, SAMPLES))[None]
    fit = FrontEnd().estimate(wave)
    assert fit.status == Status.SEVERAL_TALKERS
    assert quality(fit.output[0, 0], voices[loud]) > 8
    power = voices[1 - loud].view(-1, 800).square().mean(1)
    fit = FrontEnd().estimate(wave, cue=Activity(power > 0.1 * power.mean(), rate=20))
    assert fit.status == Status.OK
    assert quality(fit.output[0, 0], voices[1 - loud]) > 5


def test_a_loud_yelp_does_not_cost_the_talker():
    """The network takes these bursts of a voice, sped up and reversed, for the louder talker."""
    voice = resample(dry("background"), 28000, 16000).flip(0).repeat(3)[:SAMPLES]
    yelps = heard(voice * (torch.arange(SAMPLES) % 20000 < 3000), (2.3, 1.9, 1.3), 2)
    wave = 0.03 * (heard(dry(), (3.9, 2.9, 1.3), 2) + 2 * yelps + 0.01 * torch.randn(2, SAMPLES))
    fit = FrontEnd().estimate(torch.stack([wave, recording(2)]))
    assert fit.status.tolist() == [Status.WRONG_SOURCE, Status.OK]
    assert_close(fit.output[0, 0], wave[0], 1e-2)
    learning = FrontEnd(SpeechExtractor(prior=priors.Speech(learn=True)))
    lost = learning.estimate(wave[None])
    assert not Status.WRONG_SOURCE.is_set(lost.status)
    assert quality(lost.output[0, 0].detach()) < quality(wave[0]) - 3
    assert Status.WRONG_SOURCE.is_set(learning.eval().estimate(wave[None]).status)


def test_the_filters_give_the_linear_output_and_keep_the_talker():
    X = STFT(1024, 256)(recording()[None])
    fit = SpeechExtractor().estimate(X, postfilter=False)
    assert_close(apply_filters(fit.demix, X), fit.output, 1e-3)
    assert_close(fit.mixing[:, :, 0], torch.ones(1, 513, 1), 1e-4)
    assert_close(fit.demix.weights[:, 0, ..., :4] @ fit.mixing, torch.ones(1, 513, 1, 1), 1e-2)
    assert SpeechExtractor()(X).norm() < fit.output.norm()
    scaled = SpeechExtractor().estimate(X, scaling=True, postfilter=False)
    assert_close(apply_filters(scaled.demix, X), scaled.output, 1e-3)


def test_the_post_filter_follows_any_separator():
    wave = recording()[None]
    for separator in (False, FIVE(), AuxIVA(5, n_src=2)):
        linear, filtered = (
            max(map(quality, FrontEnd(separator, postfilter=stage)(wave)[0]))
            for stage in (False, stages.SpeechPostFilter())
        )
        assert filtered > linear + 1


@pytest.mark.parametrize("kind", SEPARATORS)
def test_the_prior_serves_every_blind_separator(kind):
    wave = recording(4, 0, "_knocks", 0.2)[None, :, :32000]
    y = FrontEnd(kind(8, prior=priors.Speech()), n_fft=1024, postfilter=False)(wave)[0]
    before, gain = quality(wave[0, 0], dry()[:32000]), 2 if len(y) == 1 else 0.5
    assert max(quality(x, dry()[:32000]) for x in y) > before + gain


@pytest.mark.parametrize("cued", [False, True])
def test_gradients_are_exact_and_items_keep_apart(cued):
    X = STFT(32, 8)(recording(2)[None, :, 4000:4400].double()).repeat(2, 1, 1, 1)
    cue = Mask(0.1 + 0.8 * torch.rand(17, 51).double()) if cued else None
    extractor = SpeechExtractor(prior=priors.Speech(learn=True))
    with torch.no_grad():
        extractor.prior.network.facts.bias[0] = 1e3  # It is to take this for speech.
    assert gradcheck(lambda X: extractor(X, [51, 40], cue), X.requires_grad_(), fast_mode=True)
    alone = extractor(X[1:, ..., :40], None, cue and Mask(cue.values[..., :40]))
    assert_close(extractor(X, [51, 40], cue)[1:, ..., :40], alone, 1e-7)


def test_the_kernels_agree_with_torch_in_double():
    wave = recording(3)[None, :, :16000]
    found, expected = gradient(FrontEnd(), wave), gradient(FrontEnd(), wave.double())
    assert_close(found[0], expected[0], 2e-3)
    assert_close(found[1], expected[1], 5e-2)


def test_the_weights_are_frozen_unless_asked_for():
    model = nn.ModuleDict({"front": FrontEnd(), "head": nn.Linear(2, 2)})
    assert [*model.state_dict()] == ["head.weight", "head.bias"]  # as with the blind default
    assert not [*model["front"].parameters(), *model["front"].buffers()]
    learning, wave = FrontEnd(SpeechExtractor(prior=priors.Speech(True))), recording(2)[None]
    assert_close(y := learning(wave), model["front"](wave), 1e-4)
    y.square().sum().backward()
    unused = {name for name, p in learning.named_parameters() if p.grad is None or not p.grad.any()}
    assert all(".facts." in name for name in unused)


def test_the_weights_leave_the_random_numbers_alone():
    torchbss.priors.speech._shipped.cache_clear()
    before = torch.get_rng_state()
    SpeechExtractor()(torch.ones(1, 5, 1, 9) + 0j)
    assert torch.equal(before, torch.get_rng_state())


def test_the_weights_are_small_and_have_a_card():
    assert WEIGHTS.stat().st_size < 3e6
    assert hashlib.sha256(WEIGHTS.read_bytes()).hexdigest() in WEIGHTS.with_name(
        "README.md"
    ).read_text("utf-8")


@pytest.mark.parametrize("seed", range(6))
def test_bands_keep_a_flat_spectrum_flat(seed):
    torch.manual_seed(seed)
    bins, rate = int(torch.randint(2, 3000, ())), [8000, 16000, 44100][seed % 3]
    bands = bands_for(513 if seed == 1 else bins, rate, torch.ones(1))
    pooled = bands.pool(torch.ones(513 if seed == 1 else bins))
    assert_close(pooled[:150], torch.ones(150), 1e-5)
    spread = bands.spread(torch.ones(BANDS))
    assert_close(spread, torch.ones_like(spread), 1e-5)


@pytest.mark.parametrize(("bins", "rate"), [(513, 16000), (129, 8000), (1537, 48000), (3, 500)])
def test_bands_block_by_block(bins, rate, monkeypatch):
    bands = bands_for(bins, rate, torch.ones(1))
    power, gains = torch.rand(2, bins), torch.rand(2, BANDS)
    whole = bands.pool(power), bands.spread(gains)
    monkeypatch.setattr("torchbss.priors.speech.bands.MANY", 0)
    assert_close(bands.pool(power), whole[0], 1e-6)
    assert_close(bands.spread(gains), whole[1], 1e-6)


def test_mistakes():
    for error, message, call in [
        (TypeError, "FIVE takes any other", lambda: SpeechExtractor(prior=priors.Laplace())),
        (TypeError, "looks ahead", lambda: torchbss.OnlineAuxIVA(prior=priors.Speech())),
        (ValueError, "needs learn=True", lambda: priors.Speech(pretrained=False)),
        (ValueError, "no history", lambda: SpeechExtractor().estimate(mixture(), history=True)),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_the_command_tells_what_it_heard(here, capsys):
    soundfile.write("hiss.wav", 0.01 * torch.randn(32000, 2), 16000)
    assert "no speech was heard" in run(capsys, "enhance", "hiss.wav", "out.wav")[1]
    status, printed = run(capsys, "enhance", "hiss.wav", "other.wav", "prior=laplace")
    assert (status, "try separator=five" in printed) == (1, True)


def test_the_recipe_trains_through_the_filter_and_its_result_runs(here, capsys):
    small = "data.scenes=2 data.validation_scenes=2 data.batch_size=1 trainer.max_epochs=1"
    small = [*small.split(), "recipe.seconds=[0.5]", "--noise", SPEECH]
    assert run(capsys, "train", "--out=a", "recipe=speech_mono", *small)[0] == 0
    second = "--out=b", "--checkpoint=a/front_end.pt", "recipe=speech", "recipe.mics=[2]"
    assert "validation: SDR" in run(capsys, "train", *second, *small)[1]
    first, trained = (torchbss.load(Path(name, "front_end.pt")) for name in "ab")
    assert not first.separator.prior.network.filters.weight.any()
    assert trained.separator.prior.network.filters.weight.any()
    assert trained(recording(2)[None]).isfinite().all()


def test_soap_solves_an_ill_conditioned_problem_that_adam_does_not():
    from torchbss.app.train.soap import SOAP

    inputs = torch.linalg.qr(torch.randn(12, 12))[0] * torch.logspace(0, -2, 12)
    goal, left = torch.randn(5, 12), {}
    for kind in (SOAP, torch.optim.Adam):
        W = torch.zeros(5, 12, requires_grad=True)
        optimizer = kind([W], lr=0.05, weight_decay=0)
        for _ in range(200):
            optimizer.zero_grad()
            ((W - goal) @ inputs).square().sum().backward()
            optimizer.step()
        left[kind] = float(torch.dist(W.detach(), goal))
    assert left[SOAP] < left[torch.optim.Adam] / 2


def test_a_long_recording_in_blocks_is_as_good_as_its_parts():
    wave, front = recording(2).repeat(1, 5), FrontEnd()
    y = torchbss.BlockwiseFrontEnd(front, 2 * 10 * 16000)(wave[None])[0, 0]
    whole = quality(front(recording(2)[None])[0, 0])
    assert min(map(quality, y.split(SAMPLES))) > whole - 1.5

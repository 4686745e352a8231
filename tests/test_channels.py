"""Channels as equipment makes them: idle inputs, calls, inverted wires, headsets and mixes."""

import pytest
import torch
from common import SEPARATORS, assert_close
from test_speech import SAMPLES, dry, quality, recording
from torch.nn.functional import avg_pool2d, pad

from torchbss import FIVE, STFT, AuxIVA, FrontEnd, Passthrough, SpeechExtractor, Status
from torchbss.cues import Activity, Direction
from torchbss.data.rooms import convolve

EXTRACTORS = [SpeechExtractor, FIVE]


def brief(kind):
    return FrontEnd(kind() if kind in EXTRACTORS else kind(10))


def best(fit, reference=None):
    return max(quality(y, reference) for y in fit.output[0])


IDLE = {
    "hiss": lambda: 0.1 * torch.randn(SAMPLES),
    "rumble": lambda: convolve(1e-3 * torch.randn(SAMPLES), 0.98 ** torch.arange(400)),
    "hum": lambda: 0.02 * (torch.arange(SAMPLES) * 0.0196).sin() + 1e-3 * torch.randn(SAMPLES),
}


@pytest.mark.parametrize(
    ("kind", "idle"),
    [*((kind, "hiss") for kind in [SpeechExtractor, *SEPARATORS]), (FIVE, "rumble"), (FIVE, "hum")],
)
def test_a_first_channel_that_hears_nothing_is_not_the_reference(kind, idle):
    wave, front = recording(3, rt60=0.2), brief(kind)
    fit = front.estimate(torch.cat([IDLE[idle]()[None], wave])[None])
    assert (Status.CLEARER_REFERENCE | Status.DEAD_REFERENCE).is_set(fit.status)
    assert fit.reference == 1
    assert best(fit) > best(front.estimate(wave[None])) - 1.5


def test_a_reference_that_the_user_chose_stays():
    wave = torch.cat([IDLE["hiss"]()[None], recording(2)])[None]
    assert FrontEnd(Passthrough()).estimate(wave).reference == 1
    for kind in EXTRACTORS:
        assert FrontEnd(kind(reference=0)).estimate(wave).reference == 0


def call():
    """Two talkers in turn, each alone on a channel."""
    turn = torch.arange(SAMPLES) // 14000 % 2
    return 0.03 * torch.stack([dry() * (1 - turn), dry("background") * turn]), turn


@pytest.mark.parametrize("kind", EXTRACTORS)
def test_a_party_to_a_call_keeps_their_level(kind):
    talkers, turn = call()
    wave, front = (talkers + 1e-4 * torch.randn(2, SAMPLES))[None], brief(kind)
    fit = front.estimate(wave)
    assert_close(fit.output[0, 0], talkers[int(fit.reference)], 0.2)
    fit = front.estimate(wave, cue=Activity(turn))
    assert fit.reference == 1
    assert_close(fit.output[0, 0], talkers[1], 0.2)


@pytest.mark.parametrize("bleed", [0, 0.03])
def test_each_party_to_a_call_has_a_reference_of_their_own(bleed):
    talkers = call()[0]
    wave = talkers + bleed * talkers.flip(0) + 1e-4 * torch.randn(2, SAMPLES)
    fit = FrontEnd(AuxIVA(10)).estimate(wave[None])
    assert sorted(fit.references[0].tolist()) == [0, 1]
    assert_close(fit.output[0], talkers[fit.references[0]], 0.05)


@pytest.mark.parametrize("kind", [SpeechExtractor, *SEPARATORS])
@pytest.mark.parametrize("signs", [(1, -1), (-1, 1), (1, -1, -1, 1)], ids=str)
def test_polarity_costs_nothing(kind, signs):
    wave, front = recording(len(signs))[None, :, :24000], brief(kind)
    found = front(wave * torch.tensor(signs)[:, None])
    assert_close(signs[0] * found[:, 0], front(wave)[:, 0], 2e-2)


def test_polarity_does_not_mislead_a_direction():
    wave, cue = recording(2)[None, :, :24000], Direction([[0.05, 0, 0], [-0.05, 0, 0]], [2, 1, 0])
    front = FrontEnd(FIVE())
    assert_close(front(wave * torch.tensor([[1], [-1]]), cue=cue), front(wave, cue=cue), 1e-2)


@pytest.mark.parametrize("place", [0, 2])
def test_a_headset_is_the_reference_and_comes_to_no_harm(place):
    headset = 0.1 * dry() + 1e-3 * torch.randn(SAMPLES)
    array = recording(4, 0)
    fit = FrontEnd().estimate(torch.cat([array[:place], headset[None], array[place:]])[None])
    assert (fit.reference, fit.dropped.any()) == (place, False)
    assert best(fit) > quality(headset) - 1


def processed(wave, latency):
    """A sum with noise suppression."""
    stft = STFT()
    Y = stft(wave.mean(0)[None, None])
    power = avg_pool2d(Y[:, :, 0].abs().square(), 3, 1, 1)[:, :, None]
    gain = (1 - 2 * power.quantile(0.3, 3, keepdim=True) / power).clamp_min(0.1)
    return pad(stft.inverse(Y * gain, SAMPLES)[0], (latency, 0))[:, :SAMPLES]


@pytest.mark.parametrize("kind", EXTRACTORS)
@pytest.mark.parametrize(("mics", "latency"), [(2, 160), (4, 0), (4, 700), (8, 256)])
def test_a_devices_own_mix_is_left_out(kind, mics, latency):
    wave, front = recording(mics), brief(kind)
    fit = front.estimate(torch.cat([processed(wave, latency), wave])[None])
    assert fit.dropped[0].nonzero().tolist() == [[0]]
    assert fit.status == Status.PROCESSED_CHANNEL | Status.DEAD_REFERENCE
    assert best(fit) > best(front.estimate(wave[None])) - 0.7


def test_a_channel_of_clicks_is_no_headset():
    wave = recording(4, -3).clone()
    clicks = torch.randn(SAMPLES) * (torch.rand(SAMPLES // 80) < 0.02).repeat_interleave(80)
    wave[2] = 1e-3 * wave[2] + 0.03 * convolve(clicks, 0.3 * 0.95 ** torch.arange(200))
    fit = FrontEnd().estimate(wave[None])
    assert (fit.reference, fit.dropped[0].tolist()) == (0, [False, False, True, False])

"""Several talkers who take turns, with those turns given and without."""

from functools import cache

import numpy as np
import pytest
import torch
from common import assert_close, mixture
from test_speech import SAMPLES, dry, heard, quality
from torch.autograd import gradcheck

from torchbss import GSS, FrontEnd, MeetingFrontEnd, SpeechExtractor, Status, Turn, diarisation
from torchbss import functional as F
from torchbss.cues import Activity
from torchbss.diarisation.linking import link
from torchbss.diarisation.places import Place
from torchbss.diarisation.signatures import BAND
from torchbss.separators.turns import _excerpts
from torchbss.stages.selection import ranked_channels

RATE, LENGTH = 16000, SAMPLES / 16000
SEATS = (3.9, 2.9, 1.3), (1.6, 2.8, 1.3), (2.9, 1.0, 1.3), (2.5, 3.6, 1.3)
TURNS = tuple(Turn(k, start, start + LENGTH) for k, start in ((0, 0.5), (1, 3), (2, 6), (0, 9)))


@cache
def meeting(turns=TURNS, mics=4, seats=None):
    """The recording and each talker without the room. `seats` has one for each turn."""
    samples = int((max(turn.end for turn in turns) + 0.5) * RATE)
    wave, talkers = torch.zeros(mics, samples), torch.zeros(3, samples)
    for n, turn in enumerate(turns):
        voice, own = torch.zeros(samples), cut(talkers[turn.talker], turn)
        own += dry(("talker", "background")[n % 2]).roll(-9000 * n - 8000)[: len(own)]
        cut(voice, turn).copy_(own)
        wave += voice.std() * heard(voice, SEATS[seats[n] if seats else turn.talker], mics, 0.3)
    hiss = torch.randn(wave.shape, generator=torch.Generator().manual_seed(0))
    return 0.03 * (wave + 0.02 * hiss), talkers


def cut(wave, turn):
    return wave[int(turn.start * RATE) : int(turn.end * RATE)]


def gains(output, wave, talkers, turns=TURNS):
    """Of SDR in each turn, over the first microphone."""
    each = [[cut(x, t) for x in (output[t.talker], wave[0], talkers[t.talker])] for t in turns]
    return torch.tensor([quality(y, s) - quality(x, s) for y, x, s in each])


def guided_case(dtype=torch.cdouble):
    n, frames = torch.arange(360, dtype=torch.double).view(1, 3, 3, 40), torch.arange(40)
    X = torch.complex((0.37 * n**2).sin(), (0.11 * n**2).cos())
    return X.to(dtype), torch.stack([frames < 25, frames >= 15])[None]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.cdouble, 1e-5), (torch.cfloat, 1e-3)])
def test_cacgmm_gives_what_pb_bss_does(dtype, tolerance):
    """Frame 18 of its CACGMMTrainer at commit 10acc34, after five guided iterations."""
    expected = [
        [0.01122, 0.021888, 0.966892],
        [0.009176, 0.046657, 0.944167],
        [0.032734, 0.467255, 0.500011],
    ]
    assert_close(F.cacgmm(*guided_case(dtype), n_iter=5)[0, ..., 18], expected, tolerance)


@pytest.mark.parametrize("stride", [1, 3])
def test_cacgmm_ignores_padding_level_and_dead_channels(stride):
    X, activity = mixture(2, 40, 3, 90).cfloat(), torch.rand(2, 2, 90).round()
    X += 0.3 * torch.randn_like(X)
    alone = F.cacgmm(X[1:, ..., :60], activity[1:, :, :60], n_iter=3, stride=stride)
    X[1, ..., 60:] = torch.nan
    X = torch.cat([0 * X[:, :, :1], 1e-12 * X], 2)
    masks = F.cacgmm(X, activity, [90, 60], n_iter=3, stride=stride)
    assert_close(masks[1:, ..., :60], alone, 5e-3)
    assert_close(masks[0].sum(1), torch.ones(40, 90), 1e-5)
    assert not masks[1, ..., 60:].any()
    assert not (masks[:, :, :2] * (1 - activity[:, None])).any()


def test_cacgmm_has_gradients():
    X, activity = guided_case()
    inputs = (
        X[:, :1, :2, ::3].requires_grad_(),
        (0.1 + activity[..., ::3]).double().requires_grad_(),
    )
    assert gradcheck(lambda X, a: F.cacgmm(X, a, n_iter=2), inputs, fast_mode=True)


@pytest.mark.parametrize(
    ("activity", "message"),
    [(torch.ones(1, 40), "axes"), (torch.ones(1, 2, 9), "frame"), (-torch.ones(1, 2, 40), "negat")],
)
def test_cacgmm_refuses(activity, message):
    with pytest.raises(ValueError, match=message):
        F.cacgmm(guided_case()[0], activity)


@pytest.mark.parametrize(("separator", "least"), [(SpeechExtractor(), 7), (GSS(3, taps=3), 3)])
def test_each_talker_gets_an_output(separator, least):
    wave, talkers = meeting()
    fit = FrontEnd(separator).estimate(wave[None], cue=Activity.of_turns(TURNS))
    assert fit.status.tolist() == [Status.OK]
    assert gains(fit.output[0], wave, talkers).min() > least
    assert not fit.output[0, 1, 7 * RATE :].any()
    assert_close(fit.mixing[0, 20:, 0].abs().median(0).values, [1, 1, 1], 0.2)


def test_a_change_of_seats_and_a_turn_of_one_word():
    turns = (*TURNS[:2], Turn(2, 4.6, 5.0), Turn(0, 5.5, 9))
    wave, talkers = meeting(turns, seats=(0, 1, 2, 3))
    assert gains(MeetingFrontEnd()(wave, turns).output, wave, talkers, turns).min() > 4


def test_a_batch_is_its_items_and_has_gradients():
    wave = meeting()[0][None, :2, 2 * RATE : 5 * RATE].repeat(3, 1, 1)
    wave[2, 0, 9] = torch.nan
    values = torch.tensor([[1.0, 1, 0], [0, 1, 1]]).repeat(3, 1, 1)
    alone = FrontEnd()(wave[:1, :, : 2 * RATE], cue=Activity(values[:1], 1))
    fit = FrontEnd().estimate(
        wave.requires_grad_(), [3 * RATE, 2 * RATE, RATE], Activity(values, 1)
    )
    assert_close(fit.output[1:2, :, : 2 * RATE], alone, 1e-2)
    assert Status.NONFINITE.is_set(fit.status).tolist() == [False, False, True]
    assert fit.output[2, :, :RATE].isnan().all()
    fit.output[:2].square().sum().backward()
    assert 0 < wave.grad[:2].norm() < torch.inf


@pytest.mark.parametrize("seed", range(5))
def test_excerpts_cover_each_active_frame_once(seed):
    rng = np.random.default_rng(seed)
    lengths, runs = [600, int(rng.integers(600))], rng.choice([3, 50, 300])
    gate = torch.from_numpy(rng.random((2, 3, 600 // runs)) < 0.6).repeat_interleave(runs, 2)
    gate[1, :, lengths[1] :] = False
    covered = torch.zeros(gate.shape)
    for item, talker, heard_frames, kept in _excerpts(gate, lengths, 10):
        assert (
            0 <= heard_frames.start <= kept.start < kept.stop <= heard_frames.stop <= lengths[item]
        )
        assert min(20, lengths[item]) <= len(heard_frames) <= 202
        covered[item, talker, kept.start : kept.stop] += 1
    assert gate.le(covered).all()
    assert covered.max() <= 1


def test_each_talker_gets_the_channels_that_hear_them():
    activity, X = torch.eye(3)[None, :2].repeat_interleave(30, 2), torch.randn(1, 33, 32, 90) + 0j
    X[:, :, 9:16, :30] *= 9
    X[:, :, 20:27, 30:60] *= 9
    ranked = ranked_channels(X * torch.rand(32, 1), torch.tensor([90]), activity, 3)[0]
    assert [sorted(row) for row in ranked.tolist()] == [[3, *range(9, 16)], [3, *range(20, 27)]]


def test_many_channels_keep_their_numbers():
    wave, talkers = meeting(TURNS[:2], mics=12)
    front = FrontEnd(SpeechExtractor(reference=10))
    fit = front.estimate(wave[None], cue=Activity.of_turns(TURNS[:2]))
    assert (fit.references.tolist(), fit.dropped.shape) == ([[10, 10]], (1, 12))
    assert gains(fit.output[0], wave, talkers, TURNS[:2]).min() > 7


@pytest.mark.parametrize(("mics", "window"), [(2, 60), (4, 5)])
def test_talkers_and_turns_are_found(mics, window, monkeypatch):
    """With more talkers than microphones; and across windows and blocks."""
    monkeypatch.setattr(diarisation, "WINDOW", window)
    wave, talkers = meeting(mics=mics)
    found = MeetingFrontEnd(max_samples=40 * RATE)(wave)
    assert [turn.talker for turn in found.turns] == [0, 1, 2, 0]
    assert (torch.tensor(found.turns) - torch.tensor(TURNS)).abs().max() < 0.7
    assert gains(found.output, wave, talkers).min() > 3
    speaking, silent = (cut(found.output[1], turn).norm() for turn in TURNS[1::2])
    assert silent < 0.03 * speaking


def test_two_who_never_speak_alone():
    turns = Turn(0, 0, LENGTH), Turn(1, 0, LENGTH), Turn(1, LENGTH, 7), Turn(0, LENGTH, 7)
    wave, talkers = meeting(turns)
    found = MeetingFrontEnd()(wave)
    assert len(found.output) == 2
    for talker in talkers[:2]:
        assert max(quality(y, talker) for y in found.output) > quality(wave[0], talker) + 6


@pytest.mark.parametrize(
    ("change", "options", "count"),
    [
        (lambda wave: wave[:, : 3 * RATE].double(), {}, 1),
        (lambda wave: wave[:, RATE : 2 * RATE][None], {}, 1),
        (lambda wave: wave[:1], {}, 1),
        (lambda wave: wave[:2], {"talkers": 2}, 2),
        (lambda wave: 0 * wave, {}, 0),
        (lambda wave: torch.randn(2, 3 * RATE), {}, 0),
        (lambda wave: wave[:, :5], {}, 0),
    ],
)
def test_odd_meetings(change, options, count):
    found = MeetingFrontEnd(**options)(wave := change(meeting()[0]))
    assert (found.output.shape, found.output.dtype) == ((count, wave.shape[-1]), wave.dtype)
    assert found.output.isfinite().all()
    assert {turn.talker for turn in found.turns} == {*range(count)}


@pytest.mark.parametrize(
    ("steps", "count"),
    [
        (([(0, 40)], [(60, 100)]), 1),  # One who has shifted.
        (([(0, 40)], [(30, 70)]), 2),  # Two at once.
        (([(0, 40), (200, 240)], [(100, 140), (300, 340)]), 2),  # Two by turns.
    ],
)
def test_places_in_one_direction(steps, count):
    direction = torch.randn(50)
    places = [
        Place(
            torch.cat([direction, torch.randn(50 * BAND) / 3]),
            torch.cat([torch.arange(*run) for run in runs]),
            (k,),
        )
        for k, runs in enumerate(steps)
    ]
    assert len(link(places)) == count
    assert len(link(places, 1)) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: MeetingFrontEnd(FrontEnd(False)), "SpeechExtractor or GSS"),
        (lambda x: MeetingFrontEnd()(x.expand(2, -1, -1)), "one recording"),
        (lambda x: MeetingFrontEnd()(x / 0), "NaN"),
        (lambda x: MeetingFrontEnd()(x, [(0, 500, 900)]), "ends at 1 s"),
        (lambda x: MeetingFrontEnd()(x, [("Ann", 0, 1)]), "whole number"),
        (lambda x: MeetingFrontEnd()(x, [(0, 1)]), "talker, start, end"),
        (lambda x: FrontEnd(GSS())(x[None]), "needs speaker turns"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.randn(2, RATE))

"""What a CUDA graph can record, on the stand-in card. It shares the process of `on_card.py`."""

from functools import partial
from unittest import mock

import pytest
import torch
from card import Card, Graph
from common import assert_close, humming, mixture, talkers

from torchbss import FIVE, GEV, MVDR, NGIVA, OGIVE, WPE, FrontEnd, ops, priors
from torchbss._util import constants
from torchbss._util.branches import Forecast
from torchbss.cues import Activity, Direction, Mask
from torchbss.functional import wpe
from torchbss.ops import gpu

CARD = torch.device("standin:0")
CUES = {
    "none": (lambda: None, lambda: ()),
    "direction": (Direction, lambda: (torch.eye(3) / 20, torch.rand(2, 3))),
    "steering": (lambda a: a, lambda: (torch.randn(2, 17, 3, dtype=torch.cfloat),)),
    "mask": (Mask, lambda: torch.rand(2, 2, 17, 126)),
    "frames": (Activity, lambda: (torch.rand(2, 126),)),
    "samples": (Activity, lambda: (torch.rand(2, 1000),)),
    "timed": (partial(Activity, rate=100), lambda: (torch.rand(2, 20),)),
}
CASES = [
    (partial(FIVE, 1), "direction", True),
    (partial(FIVE, 1), "frames", False),
    (MVDR, "mask", True),
    (GEV, "mask", False),
    (partial(OGIVE, 2), "steering", False),
    (partial(OGIVE, 2, learn_steps=True, preconditioner="band"), "none", False),
    (partial(OGIVE, 2, 1e-3, prior=priors.StudentT(learn=True)), "timed", True),
    (partial(NGIVA, 2, learn_steps=True), "samples", False),
]


def captured(run):
    """Pairs of the results of a call that the card captures, and of an ordinary one."""
    on_it = mock.patch.object(torch.Tensor, "is_cuda", property(lambda t: t.device == CARD))
    with Card(), ops.backend("triton"), on_it:
        expected, graph = run(), Graph()
        graph.capture_begin()
        found = run()
        graph.capture_end()  # It fails on a wait or an upload.
        return [(a.detach().cpu(), b.detach().cpu()) for a, b in zip(found, expected, strict=True)]


def on_card(*things):
    with Card():
        return [thing.to(CARD) for thing in things]


@pytest.mark.parametrize(("make", "cue", "training"), CASES)
def test_a_front_end_needs_no_host(make, cue, training):
    wave = talkers(1, mics=3, count=1, rate=1000).repeat(2, 1, 1) + 0.01 * torch.randn(2, 3, 1000)
    front, (kind, values) = FrontEnd(make(screen=False), 4000, n_fft=32, align=False), CUES[cue]
    front, wave, lengths, *values = on_card(front, wave, torch.tensor([1000, 700]), *values())

    def run():
        with torch.set_grad_enabled(training):
            y = front(wave.requires_grad_(), lengths, kind(*values))
        return torch.autograd.grad(y.square().sum(), wave) if training else [y]

    for found, expected in captured(run):
        assert_close(found, expected, 1e-3)


def test_branches_that_no_earlier_call_took_need_no_host():
    """Screening has kernels and constants of its own."""
    (wave,) = on_card(talkers(1, mics=3, count=1, rate=1000) + 0.01 * torch.randn(1, 3, 1000))
    front = FrontEnd(None, 4000, n_fft=64)
    with mock.patch.object(gpu, "constant", constants.kept(constants.constant.__wrapped__)):
        assert_close(*captured(lambda: [front(wave)])[0], 1e-3)


def test_a_prior_for_one_length_needs_no_host():
    (X,) = on_card(mixture(2, 9, 2).cfloat())
    assert_close(*captured(lambda: [FIVE(1, prior=priors.Smoothed(1), screen=False)(X)])[0], 1e-4)


def test_dereverberation_needs_no_host_and_keeps_its_precision():
    X, lengths = on_card(humming(), torch.tensor([60, 50]))

    def run():
        z = WPE(2, 1, 1)(X.requires_grad_(), lengths)
        return z, *torch.autograd.grad(z.abs().square().sum(), X)

    for found, expected in captured(run):
        assert_close(found, expected, 1e-5)


def test_dereverberation_asks_before_it_uses_double_precision():
    X = mixture(2, 5, 2, 60).cfloat()
    with Forecast(set()).answering() as forecast:
        wpe(X, taps=2)
        assert not forecast.missed
        wpe(humming(), taps=2)
    assert len(forecast.missed) == 1
    assert forecast.declined

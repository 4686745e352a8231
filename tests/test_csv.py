"""The constant separating vector model of FIVE and OGIVE."""

import pytest
import torch
from common import Smoothed, assert_close, gradient, mixture
from torch.autograd import gradcheck

from torchbss import FIVE, OGIVE, ops, priors
from torchbss.separators import csv, ogive
from torchbss.stages import Mixture

KINDS = pytest.mark.parametrize("kind", [FIVE, OGIVE])


def moving(blocks=12, block=40, bins=24, mics=4):
    """Images of a talker whose mixing vector changes by block, and of one steady noise."""
    loudness = torch.rand(1, 1, 1, blocks * block) ** 4
    speech = torch.randn(1, bins, 1, blocks * block, dtype=torch.cfloat) * loudness
    places = 1 + 0.6 * torch.randn(1, bins, mics, blocks, dtype=torch.cfloat)
    noise = torch.randn(1, bins, mics, 1, dtype=torch.cfloat) * torch.randn_like(speech)
    hiss = 0.01 * torch.randn_like(noise)
    return places.repeat_interleave(block, 3) * speech, 0.3 * noise + hiss


@KINDS
def test_one_filter_serves_a_talker_in_every_place(kind):
    talker, noise = moving()

    def ratio(separator):
        W = separator.estimate(talker + noise).demix
        return 20 * ((W @ talker).norm() / (W @ noise).norm()).log10()

    assert ratio(kind(block=40)) > ratio(kind()) + 1


def test_the_step_follows_the_gradient_of_the_contrast(monkeypatch):
    monkeypatch.setattr(csv, "SHRINKAGE", 0)
    own = Mixture.of(mixture(1, 4, 3, 24)).iterating(priors.Gauss(), 1)
    v = torch.randn(1, 4, 1, 3, dtype=torch.cdouble, requires_grad=True)
    weight, power = own.weighting.weights(v).detach(), (v @ own.frames.spectra()).abs().square()
    V, C = (part.unflatten(3, (3, 8)).mean(4) for part in (weight * power, power))
    (expected,) = torch.autograd.grad((V / C).log().sum() / 6, v)
    moment = own.frames.moment(torch.cat([v, v], 2), csv.by_block(own.weighting, v, 8))
    assert_close(ogive.gradient(v, *moment.split(1, 2), 0), expected, 1e-9)


@pytest.mark.parametrize(
    ("kind", "options"),
    [(FIVE, {"background": "steady"}), (FIVE, {"background": "varying"}), (OGIVE, {})],
)
def test_one_block_is_the_static_model(kind, options):
    X = mixture()
    assert_close(kind(5, block=60, **options)(X), kind(5, **options)(X), 1e-6)


@KINDS
@pytest.mark.parametrize("prior", [priors.Gauss, Smoothed])
def test_an_item_is_the_same_alone(kind, prior):
    X, separator = mixture(), kind(3, block=16, prior=prior())
    X[1, ..., 27:] = torch.nan
    assert_close(separator(X, [60, 27])[1:, ..., :27], separator(X[1:, ..., :27]), 1e-9)


@KINDS
def test_gradients(kind):
    X, separator = mixture(2, 5, 3, 30), kind(3, block=8)
    X[0, :, :, 8:16] = 0  # a block of silence

    def run(X):
        return separator(X, [30, 19])

    assert gradcheck(run, X.requires_grad_(), fast_mode=True)
    with ops.backend("numba"):
        found = gradient(run, X.cfloat())
    for single, double in zip(found, gradient(run, X), strict=True):
        assert_close(single, double, 1e-3)


@KINDS
def test_a_block_must_hold_frames(kind):
    with pytest.raises(ValueError, match="block"):
        kind(block=0)

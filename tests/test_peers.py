"""FIVE, AuxIVA and WPE against other implementations."""

import pytest
import torch
import torchiva
from common import assert_close, gradient
from nara_wpe.wpe import wpe_v8
from pyroomacoustics.bss import auxiva
from torch.autograd import gradcheck

from torchbss import FIVE, WPE, AuxIVA, FrontEnd
from torchbss.priors import Gauss, Laplace, LowRank, Smoothed


def scene(talkers, mics=4, bins=24, frames=1500):
    """The images of talkers at microphone 0, and their mixture with steady noises."""
    sources = torch.randn(1, bins, mics, frames, dtype=torch.cdouble)
    sources[:, :, :talkers] *= 0.05 + 2 * torch.rand(talkers, frames) ** 3
    mixing = torch.eye(mics) + 0.3 * torch.randn(bins, mics, mics, dtype=torch.cdouble)
    mixing[:, 0], mixing[:, :, 0] = 1, 1
    return sources[:, :, :talkers], mixing @ sources


def assert_same_sources(ours, theirs, tolerance):
    """In the median bin, up to their order and scale. torchiva loses the odd bin."""
    ours, theirs = (
        torch.nn.functional.normalize(torch.as_tensor(Y), dim=-1) for Y in (ours, theirs)
    )
    overlap = (ours @ theirs.to(ours.dtype).mH).abs().square().median(1).values.amax(-1)
    assert (1 - overlap).max() < tolerance**2


@pytest.mark.parametrize("dtype", [torch.cfloat, torch.cdouble])
@pytest.mark.parametrize("talkers", [1, 2, 4])
def test_auxiva_ends_where_the_peers_do(talkers, dtype):
    _, X = scene(talkers)
    ours = AuxIVA(100, n_src=talkers, prior=Laplace(1e-12), balance=1)(X.to(dtype))
    theirs = auxiva(X[0].permute(2, 0, 1).numpy(), talkers, 100).transpose(1, 2, 0)[None]
    assert_same_sources(ours, theirs, 2e-3)
    theirs = torchiva.AuxIVA_IP(100, n_src=talkers)(X.transpose(1, 2)).transpose(1, 2)
    assert_same_sources(ours, theirs, 2e-2)


@pytest.mark.parametrize("background", ["steady", "varying"])
def test_five_finds_what_the_peers_do(background):
    talker, X = scene(1)
    ours = FIVE(10, background=background, prior=Gauss(1e-6), balance=1)(X.cfloat())
    theirs = torchiva.FIVE(10, model=torchiva.models.GaussModel())(X.transpose(1, 2)).transpose(
        1, 2
    )
    assert_same_sources(ours, theirs, 2e-2)
    theirs = auxiva(X[0].permute(2, 0, 1).numpy(), 1, 30, model="gauss").transpose(1, 2, 0)[None]
    assert_same_sources(ours, theirs, 2e-2)
    assert_close(ours, talker, 0.1)


def test_a_steady_step_is_the_smallest_eigenvector():
    _, X = scene(1, frames=300)
    y = X.mean(2, keepdim=True)
    r = (y / y.abs().square().mean(3, keepdim=True).sqrt()).abs().square().mean(1, keepdim=True)
    white = torch.linalg.solve(torch.linalg.cholesky(X @ X.mH), X)
    w = torch.linalg.eigh((white / (r + 0.01)) @ white.mH)[1][..., :1]
    assert_same_sources(FIVE(1, prior=Gauss(0.01), balance=1)(X), w.mH @ white, 1e-5)


@pytest.mark.parametrize("prior", [LowRank, Smoothed])
@pytest.mark.parametrize("kind", [FIVE, AuxIVA])
def test_priors_over_frequency(kind, prior):
    talker, X = scene(1, mics=3, bins=80, frames=400)
    X = torch.cat([X, X.flip(3)]).cfloat()
    Y, grad = gradient(lambda X: kind(10, prior=prior())(X, [400, 300]), X)
    assert_close(Y[:1, :, :1], talker, 0.25)
    assert_close(Y[1:, :, :1, :300], kind(10, prior=prior())(X[1:, ..., :300])[:, :, :1], 1e-3)
    assert grad.isfinite().all()


def test_the_low_rank_prior_learns_a_low_rank_power():
    variance = (torch.rand(30, 2) ** 3 @ torch.rand(2, 200) ** 3)[None, :, None]
    prior, state = LowRank(floor=1e-6), ()
    for _ in range(300):
        weight, *state = prior(variance, *state)
    assert_close(
        weight * variance / variance.mean(3, keepdim=True), torch.ones_like(variance), 0.02
    )


@pytest.mark.parametrize(("taps", "delay"), [(5, 3), (2, 1)])
def test_wpe_equals_nara_wpe(taps, delay, monkeypatch):
    monkeypatch.setattr("torchbss._util.cache.SHARED_BYTES_PER_THREAD", 80000)
    X = scene(2, mics=3, bins=7, frames=300)[1]
    X = X + 0.6 * X.roll(4, 3).flip(2)
    expected = wpe_v8(X[0].numpy(), taps, delay, 3)
    assert_close(WPE(taps, delay, floor=1e-12)(X)[0], expected, 1e-6)
    assert_close(WPE(taps, delay)(X.cfloat())[0], expected, 1e-2)


def test_wpe_on_awkward_items():
    X = scene(1, mics=3, bins=5, frames=200)[1].repeat(6, 1, 1, 1)
    X[1, :, 1], X[2, :, 1], X[3], X[4, 0, 0, 0], X[0, ..., 150:] = (
        0,
        X[2, :, 0],
        0,
        torch.nan,
        torch.nan,
    )
    Y, grad = gradient(lambda X: WPE()(X, [150, 200, 200, 200, 200, 30]), X)
    assert_close(Y[:1, ..., :150], WPE()(X[:1, ..., :150]), 1e-8)
    assert_close(Y[1:2, :, ::2], WPE()(X[1:2, :, ::2]), 1e-6)
    assert_close(Y[2, :, 1], Y[2, :, 0], 1e-6)
    assert not Y[3].any()
    assert Y[4].isnan().sum() == 1
    assert torch.equal(Y[5, ..., :30], X[5, ..., :30])
    assert grad.isfinite().all()
    assert gradcheck(WPE(1, 1, 2), X[5:, :1, :2, :12].clone().requires_grad_(), fast_mode=True)


def test_wpe_takes_an_echo_out_before_the_separator():
    dry = torch.randn(1, 1, 32000) * torch.rand(40).repeat_interleave(800) ** 3
    wave = torch.cat([dry + 0.7 * dry.roll(lag, 2) for lag in (256, 320)], 1) + 1e-3 * torch.randn(
        2, 32000
    )
    plain, cleaned = (
        FrontEnd(FIVE(), n_fft=128, dereverb=stage)(wave) for stage in (None, WPE(8, 4))
    )
    assert (cleaned - dry).norm() < 0.5 * (plain - dry).norm()

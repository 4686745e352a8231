"""What can be learned, what it is learned from, and how much memory that takes."""

import gc
import weakref

import fast_bss_eval
import pytest
import torch
from common import Smoothed, assert_close, gradient, mixture, talkers, trained_prior
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.memory import peak_bytes
from torchbss import FIVE, NGIVA, OGIVE, AuxIVA, FrontEnd, ops, priors
from torchbss.objectives import best_sdr, sdr
from torchbss.priors import neural
from torchbss.separators import loop

LONG = {
    "ogive": lambda n: OGIVE(n, learn_steps=True),
    "ogive, tol": lambda n: OGIVE(n, tol=0.02, prior=Smoothed()),
    "ngiva": lambda n: NGIVA(n, prior=priors.StudentT(learn=True)),
    "five": lambda n: FIVE(n, prior=trained_prior()),
    "auxiva": lambda n: AuxIVA(n, prior=priors.LowRank()),
}


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("name", LONG)
def test_recomputing_changes_no_gradient(name, backend, monkeypatch):
    module, X = LONG[name](8), mixture().cfloat()

    def gradients(segment):
        monkeypatch.setattr(loop, "SEGMENT", segment)
        leaves = [X.clone().requires_grad_(), *module.parameters()]
        with ops.backend(backend):  # which has ended by the time of the backward pass
            fit = module.estimate(leaves[0], [60, 41], history=name == "ngiva")
        loss = fit.output.abs().sum() + (fit.history.demix.abs().sum() if fit.history else 0)
        once = torch.autograd.grad(loss, leaves, retain_graph=True)
        return [*once, torch.autograd.grad(loss, leaves[0])[0]]

    for found, expected in zip(gradients(3), gradients(100), strict=True):
        assert_close(found, expected, 1e-5)


@pytest.mark.parametrize("name", ["ogive", "ngiva", "five"])
def test_memory_hardly_grows_with_iterations(name):
    X = mixture(1, 17, 3, 120).cfloat().requires_grad_()

    def peak(n_iter):
        module = LONG[name](n_iter)
        return peak_bytes(lambda: module(X).abs().sum().backward(), X.device)

    assert peak(200) <= 1.5 * peak(10)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("name", LONG)
def test_nothing_outlives_the_output(name, backward):
    wave = talkers(1, rate=400).sum(0)[None].requires_grad_()
    scaled = 2 * wave
    y = FrontEnd(LONG[name](21), n_fft=16, postfilter=True)(scaled)
    if backward:
        y.sum().backward(retain_graph=True)
    leaf = weakref.ref(wave)
    del wave, scaled, y
    gc.collect()
    assert leaf() is None


@pytest.mark.parametrize(
    "separator",
    [
        lambda: FIVE(2, prior=trained_prior()),
        lambda: OGIVE(12, learn_steps=True, prior=priors.StudentT(learn=True)),
        lambda: NGIVA(2, learn_steps=True),
        lambda: AuxIVA(2, update="iss", prior=trained_prior()),
    ],
)
def test_gradients_are_exact_and_finite_on_padding_and_silence(separator):
    front = FrontEnd(separator(), n_fft=16).double()
    wave = talkers(1, rate=400).sum(0).double().repeat(4, 1, 1)
    wave[1, :, 250:], wave[2], wave[3, :, :200] = torch.nan, 0, 0
    lengths, references = [400, 250, 400, 400], talkers(1, rate=400)[None, :, 0].repeat(4, 1, 1)

    wave.requires_grad_()

    def loss():
        return best_sdr(front(wave, lengths), references.double(), lengths, taps=4).sum()

    found = torch.autograd.grad(loss(), [wave, *front.parameters()])
    assert all(grad.isfinite().all() for grad in found)
    for parameter, grad in zip(front.parameters(), found[1:], strict=True):
        nudge = 1e-6 * torch.randn_like(parameter)
        ends = []
        for k in (1, -2, 1):
            parameter.data += k * nudge
            ends.append(loss().item())
        assert (ends[0] - ends[1]) / 2 == pytest.approx(float((grad * nudge).sum()), 1e-3, 1e-11)


def test_the_untrained_network_is_gauss():
    X = mixture()
    assert_close(FIVE(prior=priors.Neural()).double()(X), FIVE()(X), 1e-6)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(1, 20), st.integers(2, 5), st.lists(st.integers(0, 40), min_size=1, max_size=3))
def test_the_network_serves_any_size_and_ignores_padding(bins, mics, lengths):
    torch.manual_seed(0)
    module, X = AuxIVA(2, prior=trained_prior()).double(), mixture(len(lengths), bins, mics, 40)
    Y = module(X, lengths)
    for item, length in enumerate(lengths):
        if length:
            assert_close(Y[item, ..., :length], module(X[item, None, ..., :length])[0], 1e-6)


def test_learned_values_stay_positive():
    module = OGIVE(4, learn_steps=True, prior=priors.StudentT(3, learn=True))
    assert_close(module.step_size(), torch.full((4,), 0.2), 1e-6)
    X, optimizer = mixture().cfloat(), torch.optim.SGD(module.parameters(), 5)
    assert_close(module(X), OGIVE(4, prior=priors.StudentT(3))(X), 1e-4)
    (module.step_size().sum() + module.prior.nu()).backward()
    optimizer.step()
    assert 0 < module.prior.nu() < 3
    assert (module.step_size() > 0).all()


def test_source_steering_follows_its_equations():
    X = mixture(1, 4, 3, 200)
    module = AuxIVA(1, update="iss", prior=priors.Laplace(1e-12), balance=1)
    fit = module.estimate(X, start=torch.ones(3), history=True)
    start = fit.history.demix[:, 0] @ X
    Y = start / start.abs().square().mean(3, keepdim=True).sqrt()
    weight = Y.abs().square().sum(1, keepdim=True).rsqrt()
    for k in range(3):
        y = Y[:, :, k, None]
        power = (weight * y.abs().square()).mean(3, keepdim=True)
        v = (weight * Y * y.conj()).mean(3, keepdim=True) / power
        v[:, :, k] = 1 - power[:, :, k].rsqrt()
        Y = Y - v * y
    scale = (X[:, :, :1] * Y.conj()).sum(3, keepdim=True) / Y.abs().square().sum(3, keepdim=True)
    assert_close(fit.output, scale * Y, 1e-3)
    with pytest.raises(ValueError, match='needs update="ip2"'):
        AuxIVA(n_src=2, update="iss")(X)


def test_source_steering_on_the_kernels():
    module, X = AuxIVA(3, update="iss"), mixture()
    for found, expected in zip(gradient(module, X.cfloat()), gradient(module, X), strict=True):
        assert_close(found, expected, 1e-2)


@pytest.mark.parametrize("taps", [1, 32])
def test_sdr_is_that_of_bss_eval(taps):
    references = talkers(1)[None, :, 0].double()
    outputs = references.flip(1) + 0.3 * references.roll(3, 2) + 0.01 * torch.randn(1, 2, 8000)
    expected = fast_bss_eval.sdr(references[0].numpy(), outputs[0].numpy(), filter_length=taps)
    assert_close(sdr(outputs, references, taps=taps)[0].flip(0).diagonal(), expected, 1e-3)
    padded = (torch.cat([z, torch.full((1, 2, 99), torch.nan)], 2) for z in (outputs, references))
    assert_close(best_sdr(*padded, [8000], taps)[0], expected.mean(), 1e-3)


@pytest.mark.parametrize("spacing", [2, 8])
def test_the_neural_priors_dilated_layers_have_the_usual_gradients(spacing):
    layer = neural.DilatedBlock(3, spacing).near.double()
    h, pattern = torch.randn(2, 2, 11, 5, 3, dtype=torch.double)
    leaves = h.requires_grad_(), *layer.parameters()
    usual = layer(h.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    found = (
        (y, *torch.autograd.grad(y, leaves, pattern)) for y in (neural._convolve(layer, h), usual)
    )
    for actual, expected in zip(*found, strict=True):
        assert_close(actual, expected, 1e-12)

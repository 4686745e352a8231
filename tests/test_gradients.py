import pytest
import torch
from common import SEPARATORS, STEPPING, Smoothed, assert_close, mixture
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.func import functional_call

from torchbss import NGIVA, OGIVE, FrontEnd, ops
from torchbss.cues import Direction
from torchbss.priors import StudentT

VARIANTS = [
    (OGIVE, {"preconditioner": preconditioner, "rule": rule})
    for preconditioner in ("none", "band", "oracle", "whiten", "natural")
    for rule in ("gradient", "adagrad")
] + [(NGIVA, {"rule": rule}) for rule in ("plain", "nonholonomic", "scaled")]


@pytest.mark.parametrize(("kind", "options"), VARIANTS, ids=str)
def test_input_start_step_size_and_prior(kind, options):
    X, start = mixture(2, 5, 3, 14), 1 + 0.1 * torch.randn(5, 3, dtype=torch.cdouble)
    steps, nu = torch.tensor([0.1, 0.05, 0.2]).double(), torch.tensor(4.0).double()
    module = kind(3, prior=StudentT(nn.Parameter(nu)), step_size=nn.Parameter(steps), **options)
    keywords = {"sir": torch.arange(5) * 3} if "oracle" in options.values() else {}

    def run(X, start, steps, nu):
        call = {"lengths": [14, 11], "start": start, "sample_rate": 16000, **keywords}
        return functional_call(module, {"step_size": steps, "prior.nu": nu}, X, call)

    inputs = [tensor.requires_grad_() for tensor in (X, start, steps, nu)]
    assert gradcheck(run, inputs, fast_mode=True)
    assert all(g.abs().sum() > 0 for g in torch.autograd.grad(run(*inputs).real.sum(), inputs))


@pytest.mark.parametrize("kind", SEPARATORS)
def test_a_users_prior(kind):
    module, X = kind(3, prior=Smoothed()), mixture(2, 4, 2, 12)

    def run(X, blend):
        return functional_call(module, {"prior.blend": blend}, (X, [12, 9]))

    blend = torch.tensor(0.6, dtype=torch.double)
    assert gradcheck(run, (X.requires_grad_(), blend.requires_grad_()), fast_mode=True)


@pytest.mark.parametrize("kind", SEPARATORS)
def test_front_end_and_direction(kind):
    front = FrontEnd(kind(2), n_fft=8)
    wave, towards = torch.randn(2, 2, 41).double(), torch.tensor([0.3, 1, 0]).double()

    def run(wave, towards):
        return front(wave, [41, 30], Direction([[0, 0, 0], [0.05, 0, 0]], towards))

    assert gradcheck(run, (wave.requires_grad_(), towards.requires_grad_()), fast_mode=True)


@pytest.mark.parametrize("learned", ["start", "step_size", "prior.nu"])
@pytest.mark.parametrize("kind", STEPPING)
def test_kernels_reach_each_parameter_on_its_own(kind, learned):
    X = mixture()

    def derivative(X):
        module = kind(5, prior=StudentT(torch.tensor(8.0)), step_size=torch.tensor(0.1))
        leaves = dict(module.named_buffers(), start=torch.ones(3))
        leaves[learned].requires_grad_()
        module(X, start=leaves["start"]).abs().square().sum().backward()
        return leaves[learned].grad

    assert_close(derivative(X.cfloat()), derivative(X), 1e-2)


def test_a_graph_can_be_walked_twice():
    X = mixture(dtype=torch.cfloat).requires_grad_()
    fit = OGIVE(4).estimate(X, history=True)
    early, final = fit.history.demix[:, 2].real.sum(), fit.output.real.sum()
    first, second, both = (
        torch.autograd.grad(loss, X, retain_graph=True)[0] for loss in (early, final, early + final)
    )
    assert_close(first + second, both, 1e-4)


def test_second_derivatives_need_the_torch_form():
    X = mixture(1, 3, 2, 10).requires_grad_()
    assert gradgradcheck(OGIVE(2), X, fast_mode=True)
    with pytest.raises(RuntimeError, match="backend"):
        torch.autograd.grad(OGIVE(2)(X.cfloat()).real.sum(), X, create_graph=True)
    with ops.backend("torch"):
        loss = OGIVE(2)(X.cfloat()).real.sum()
    assert torch.autograd.grad(loss, X, create_graph=True)[0].requires_grad

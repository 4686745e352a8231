"""Fused functions against their torch forms."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from common import BACKENDS, device_for

from benchmarks.gpu import checks
from benchmarks.gpu.inputs import Setup
from torchbss import ops
from torchbss._util.axes import positions, ranked, window
from torchbss.linalg import diagonal, identity_like, inverse_root, norm2, unit
from torchbss.ops import fused


@fused(C="freq mic mic", W="freq source mic", live="mic")
def matrices(C, W, live, power):
    rows = torch.cat([unit(W @ C.mH), identity_like(C) * inverse_root(norm2(C))], 2)
    weight = (diagonal(C).abs() + 1) ** power * live[:, None]
    return (rows * weight[:, :, None]).to(torch.cfloat), weight.mean(1), (C.tril(-1) + C.triu(1).mH)


@fused(x="mic frame", lengths="")
def levels(x, lengths, least):
    inside = ops.valid(lengths, x.shape[2])[:, None]
    level = torch.where(inside, 10 * (x.square() + 0.1).log10(), torch.nan)
    middle = ranked(level, 2, lengths[:, None, None] // 2)
    across = ranked(x, 1, x.shape[1] // 2)
    best = x.amax(2).argmax(1, keepdim=True)
    flags = (x > 1).any(2) * 4 | (lengths >= least)[:, None] * 2
    return middle, across, x.sum(2).gather(1, best), x.detach()[..., ::2].amin(2), flags, ~inside


@fused(Y="freq source frame", gain="freq source 1")
def spectra(Y, gain):
    power = (Y * Y.conj()).real
    near = sum(window(power, 1, k, power.shape[1]) for k in (-2, 0, 1))
    near = near + window(near, 3, -1, near.shape[3]) * (positions(near, 3) > 1)
    Z = Y * gain / (1 + near.sqrt())
    return Z, power.sum(3), power.mean(1), window(power, 3, 1, 2), Y[:, -1, 0].real.exp()


def arguments(function, batch, long, short):
    def noise(*shape, dtype=torch.cfloat):
        """In any order in memory."""
        order = torch.randperm(len(shape) + 1).tolist()
        return torch.empty_permuted((batch, *shape), order, dtype=dtype).normal_()

    if function is matrices:
        C = noise(long, short, short, dtype=torch.cdouble)
        return (
            C,
            noise(long, 2, short, dtype=torch.cdouble).conj(),
            torch.rand(1, short) > 0.3,
            0.7,
        )
    if function is levels:
        return noise(short, long, dtype=torch.float32), torch.randint(1, long + 1, [batch]), 5
    return noise(long, short, long + 3), noise(long, short, 1, dtype=torch.float32)


def results(function, given):
    """The outputs, and then the gradients of a sum of those that have them."""
    leaves = [x for x in given if torch.is_tensor(x) and (x.is_complex() or x.is_floating_point())]
    found = function(*(x.requires_grad_() if any(x is y for y in leaves) else x for x in given))
    ramps = (y * torch.arange(y.numel(), device=y.device).view(y.shape).cos() for y in found)
    loss = sum((y * (1 + 2j)).real.sum() for y in ramps if y.requires_grad)
    return *found, *torch.autograd.grad(loss, leaves)


def assert_as_torch(function, given, backend):
    with ops.backend("torch"):
        expected = results(function, given)
    moved = [x.detach().to(device_for(backend)) if torch.is_tensor(x) else x for x in given]
    with ops.backend(backend):
        found = results(function, moved)
    assert "Differentiable" in found[0].grad_fn.name()
    for a, b in zip(found, expected, strict=True):
        assert (a.shape, a.dtype, a.requires_grad) == (b.shape, b.dtype, b.requires_grad)
        torch.testing.assert_close(
            a.cpu(), b, rtol=1e-4, atol=1e-5 * float(b.detach().to(torch.cdouble).abs().max())
        )


@pytest.mark.parametrize("function", [matrices, levels, spectra])
@pytest.mark.parametrize("sizes", [(1, 2, 2), (2, 7, 3), (3, 16, 5), (1, 129, 9), (9, 41, 1)])
def test_one_kernel_serves_every_size(function, sizes):
    assert_as_torch(function, arguments(function, *sizes), "numba")


@pytest.mark.parametrize("function", [matrices, levels, spectra])
@pytest.mark.parametrize("backend", BACKENDS)
def test_stages_in_parts(function, backend, monkeypatch):
    machine = ops.library.kernels_of(backend, ops.fusion.__name__)
    monkeypatch.setattr(machine, "SHARED", 600)
    assert_as_torch(function, arguments(function, 2, 19, 3), backend)


@fused(x="frame")
def functions(x):
    return x.exp(), x.log(), x.sigmoid(), x.tanh(), x.amax(1)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_functions_over_all_numbers(backend):
    sizes = torch.cat([torch.logspace(-44, 38, 2000), torch.linspace(0, 120, 2000)])
    x = torch.cat([sizes, -sizes, torch.tensor([torch.inf, -torch.inf, torch.nan])])[None]
    with ops.backend(backend):
        found = functions(x.to(device_for(backend)))
    tolerances = 1e-44, 0, 1e-37, 3e-7, 0
    for y, expected, atol in zip(found, functions.function(x), tolerances, strict=True):
        rtol = 5e-7 if backend == "numba" else 2e-5
        torch.testing.assert_close(y.cpu(), expected, rtol=rtol, atol=atol, equal_nan=True)


def test_the_library_s_own():
    records = [*checks.fused_functions(Setup(torch.device("cpu"), "numba", 257, 6, 150))]
    assert len(records) > 40
    assert [record for record in records if record["status"] != "ok"] == []


STEPS = (
    lambda a, b, dim: a * b.conj(),
    lambda a, b, dim: a - b * 0.5,
    lambda a, b, dim: a / (norm2(b) + 1),
    lambda a, b, dim: a + b.mean(dim, keepdim=True),
    lambda a, b, dim: a * b.real.amax(dim, keepdim=True).tanh(),
    lambda a, b, dim: a + ranked(b.real, dim, b.shape[dim] // 2),
    lambda a, b, dim: torch.where(positions(a, dim) > 1, a, b),
    lambda a, b, dim: a + window(b, dim, -1, b.shape[dim]),
    lambda a, b, dim: window(torch.cat([a, b], dim), dim, 2, a.shape[dim]),
    lambda a, b, dim: a + (a @ b.mT).tril() / 4,
    lambda a, b, dim: b + diagonal(a).diag_embed(),
)


@pytest.mark.parametrize("seed", range(6))
def test_any_program(seed):
    @fused(a="freq mic mic", b="freq mic mic")
    def program(a, b):
        draw, values = random.Random(seed), [a, b]
        for step in draw.sample(STEPS, 7):
            values.append(step(values[-1], draw.choice(values), draw.randint(1, 3)))
        return values[-1] + a, values[4].sum(1)

    assert_as_torch(program, torch.randn(2, 2, 11, 3, 3, dtype=torch.cdouble).unbind(), "numba")


def test_second_derivatives_come_from_the_torch_form():
    C, W, live, power = arguments(matrices, 1, 2, 2)
    assert torch.autograd.gradgradcheck(
        lambda C: matrices(C, W + C, live, power)[1], C.requires_grad_()
    )


def test_what_no_kernel_fits_runs_as_torch():
    Y, gain = arguments(spectra, 2, 5, 2)
    assert spectra(Y[:0], gain[:0])[0].shape == (0, 5, 2, 8)
    assert functions(torch.ones(1, 3, dtype=torch.half))[0].dtype == torch.half
    for wrong in (gain[:, :4], gain.repeat(2, 1, 1, 1)):
        with pytest.raises(RuntimeError, match=r"must match|broadcast"):
            spectra(Y, wrong)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x if x.amax(1) > 0 else -x, "branch on data"),
        (lambda x: x if x.shape[1] > 2 else -x, "branch on a size"),
        (lambda x: x - x.sum(0, keepdim=True), "each item on its own"),
        (lambda x: x[:, 1:], "by `narrow`"),
        (lambda x: torch.sin(x), "call sin"),
    ],
)
def test_what_cannot_be_traced_says_why(function, cause):
    with pytest.raises(NotImplementedError, match=cause):
        fused(x="frame")(function)(torch.ones(2, 3))


def test_threads_have_scratch_space_of_their_own():
    given = [arguments(spectra, 1, 60 + k, 2) for k in range(4)] * 20
    with ThreadPoolExecutor(4) as pool:
        found = [*pool.map(lambda each: spectra(*each)[0], given)]
    assert all(torch.equal(Y, spectra(*each)[0]) for Y, each in zip(found, given, strict=True))


def test_gradients_in_batches():
    Y, gain = arguments(spectra, 1, 3, 1)
    each = (
        torch.autograd.functional.jacobian(lambda g: spectra(Y, g)[0].real, gain, vectorize=flag)
        for flag in (False, True)
    )
    torch.testing.assert_close(*each)


def test_a_kernel_on_disk_is_not_traced_again(monkeypatch):
    given = torch.tensor([3, 0]), torch.cfloat
    expected = ops.counted(*given)[1]
    monkeypatch.setattr("torchbss.ops.fusion.trace.standin", None)
    assert torch.equal(fused(lengths="")(ops.counted.function)(*given)[1], expected)

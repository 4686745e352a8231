"""The fused scans against the torch loop. Needs only torch, Triton, Numba and pytest.

Triton runs on the GPU if there is one, and otherwise in its interpreter, on fewer sizes.
"""

import ctypes
from functools import cache

import pytest
import torch
from common import BACKENDS, GPU, ONLINE, assert_close, device_for, mixture, needs_gpu, needs_triton

from torchbss import OnlineAuxIVA, StreamingFrontEnd, ops, rules
from torchbss.linalg import abs2
from torchbss.ops.cpu import machine
from torchbss.ops.naming import name_of
from torchbss.ops.scan import cpu, fused, scan
from torchbss.priors import PowerLaw, StudentT
from torchbss.separators import ngiva

# (batch, bins, mics, sources, frames)
FEW = [(2, 5, 2, 2, 3), (1, 9, 4, 3, 3)]
MANY = [
    (3, 33, 2, 1, 70),
    (1, 1, 3, 3, 17),
    (2, 257, 3, 2, 40),
    (1, 1025, 2, 2, 35),
    (2, 16, 5, 1, 20),
]
CASES = [("numba", *size) for size in FEW + MANY] + [
    pytest.param("triton", *size, marks=needs_triton) for size in FEW + MANY * GPU
]


@pytest.fixture(autouse=True)
def _poisoned_outputs(monkeypatch):
    """An entry that a kernel fails to write stays NaN."""
    new_empty = torch.Tensor.new_empty

    def poisoned(*arguments, **options):
        buffer = new_empty(*arguments, **options)
        return buffer.fill_(torch.nan) if buffer.is_floating_point() else buffer

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


@pytest.fixture
def runs(monkeypatch):
    """The plans that were run as kernels."""
    seen, run = [], fused.Runner.run
    monkeypatch.setattr(fused.Runner, "run", lambda *given: seen.append(given[1]) or run(*given))
    return seen


def compare(backend, function, inputs, tolerance):
    """Results and gradients in single precision on a backend, against torch in double."""

    def run(backend, convert):
        leaves = [convert(tensor).clone().requires_grad_() for tensor in inputs]
        with ops.backend(backend):
            results = function(*leaves)
            with torch.no_grad():
                for again, result in zip(function(*leaves), results, strict=True):
                    assert_close(again, result, 1e-6)
        generator = torch.Generator().manual_seed(1)
        noises = (torch.randn(r.shape, generator=generator, dtype=torch.cfloat) for r in results)
        loss = sum((r * n.to(r.device)).real.sum() for r, n in zip(results, noises, strict=True))
        return *results, *torch.autograd.grad(loss, leaves)

    actual = run(backend, lambda tensor: tensor.to(device_for(backend)))
    expected = run(
        "torch", lambda tensor: tensor.to(torch.promote_types(tensor.dtype, torch.double))
    )
    for got, wanted in zip(actual, expected, strict=True):
        assert_close(got, wanted, tolerance)


@pytest.mark.parametrize("kind", ONLINE)
@pytest.mark.parametrize(("backend", "batch", "bins", "mics", "sources", "frames"), CASES, ids=str)
def test_outputs_states_and_gradients(backend, batch, bins, mics, sources, frames, kind, runs):
    X = mixture(batch, bins, mics, frames, torch.cfloat)
    X += 0.3 * torch.randn_like(X)
    X[..., frames // 2] = 0
    cue = torch.randn(batch, bins, mics, dtype=torch.cfloat)
    cued = (torch.arange(batch) % 2 == 0)[:, None, None]

    def function(X, cue, nu):
        module = kind(sources, prior=StudentT())
        module.prior.nu = nu
        first, state = module(X[..., :1], None, cue * cued.to(X.device))
        rest, state = module(X[..., 1:], state)
        return first, rest, state.memory.moments, state.memory.level

    compare(backend, function, (X, cue, torch.tensor(3.0)), 5e-3)
    assert any(getattr(plan, "program", plan).backwards for plan in runs)


def swapping(state, x, gain):
    """Every operation, two rounds of sums, and slots that trade places or are only negated."""
    a, b, total = state
    power = abs2(x).sum(2, keepdim=True)
    share = power / power.mean(1, keepdim=True)
    y = torch.where(share > 1, a, 0.5) * x * (1 + share.sum(1, keepdim=True) * gain) ** -0.3
    return (b, -a, total + (share * share).sum(1, keepdim=True).rsqrt()), y.conj() * total


@pytest.mark.parametrize("backend", BACKENDS)
def test_any_step(backend):
    def function(X, a, b, total, gain):
        state, Y = scan(swapping, (a, b, total), X, (gain,))
        return *state, Y

    bins, frames = (7, 18) if backend == "triton" and not GPU else (70, 50)
    X, (a, b) = torch.randn(2, bins, 2, frames, dtype=torch.cfloat), torch.randn(2, 2, bins, 1, 1)
    compare(backend, function, (X, a, b, torch.rand(2, 1, 1, 1), torch.rand(1, 1, 1, 1)), 1e-4)


@needs_triton
@pytest.mark.parametrize("held", [1, 7])
def test_values_that_leave_the_registers_come_back(held, monkeypatch, runs):
    from torchbss.ops.scan import gpu, ptx

    monkeypatch.setattr(ptx, "HELD", held)
    monkeypatch.setattr(gpu, "_kernel", cache(gpu._kernel.__wrapped__))
    test_any_step("triton")
    test_outputs_states_and_gradients("triton", 2, 5, 2, 2, 3, OnlineAuxIVA, runs)


class Cubic(PowerLaw):
    def coefficients(self, bins):
        return 0.1, 1 / bins, 0.75


class Opaque(Cubic):
    def forward(self, power):
        return super().forward(power)


@pytest.mark.parametrize("kind", ONLINE)
def test_a_power_law_is_fused_and_any_other_prior_gives_the_same(kind, runs):
    X = mixture(2, 9, 2, 30, torch.cfloat)
    looped = kind(prior=Opaque())(X)[0]
    assert not runs
    assert_close(kind(prior=Cubic())(X)[0], looped, 1e-3)
    assert runs


@needs_triton
def test_a_step_too_large_for_a_gpu_takes_the_loop(monkeypatch, runs):
    X = mixture(1, 3, 4, 10, torch.cfloat)
    expected = OnlineAuxIVA()(X)[0]
    monkeypatch.setattr("torchbss.ops.scan.gpu.LARGEST", runs.pop().program.size - 1)
    with ops.backend("triton"):
        assert_close(OnlineAuxIVA()(X.to(device_for("triton")))[0], expected, 1e-3)
    assert not runs


@pytest.fixture
def from_tables(monkeypatch, tmp_path):
    """However small a program is, it is not unrolled. Gives the programs that were tabled."""
    made, tabled = [], cpu.tabled
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cpu, "UNROLLED", 0)
    monkeypatch.setattr(cpu, "tabled", lambda program: made.append(program) or tabled(program))
    monkeypatch.setattr(cpu, "_kernel", cache(cpu._kernel.__wrapped__))
    return made


@pytest.mark.parametrize("kind", ONLINE)
def test_a_tabled_stream(kind, from_tables):
    test_outputs_states_and_gradients("numba", 2, 37, 3, 2, 40, kind, from_tables)


@pytest.mark.parametrize("tables", [False, True])
def test_threads_share_a_stream_without_changing_a_bit(tables, request, monkeypatch):
    if tables:
        request.getfixturevalue("from_tables")
    kernel, before, found = cpu._kernel, torch.get_num_threads(), []
    monkeypatch.setattr(cpu, "_kernel", lambda plan: kernel(plan)._replace(parts=3))
    request.addfinalizer(lambda: torch.set_num_threads(before))
    X = mixture(2, 49, 2, 20, torch.cfloat).requires_grad_()
    for threads in (1, 4, 7):
        torch.set_num_threads(threads)
        Y, state = OnlineAuxIVA()(X)
        found.append([Y, *state.memory, *torch.autograd.grad(Y.abs().sum(), X)])
    assert all(all(map(torch.equal, found[0], other)) for other in found[1:])


def test_a_tabled_step_with_every_operation(from_tables):
    test_any_step("numba")
    assert len(from_tables) == 3


def test_a_cached_kernel_is_not_traced_again(from_tables, monkeypatch):
    X = mixture(1, 3, 3, 10, torch.cfloat)
    expected = OnlineAuxIVA()(X)[0]
    fused.prepare.cache_clear()
    monkeypatch.setattr(fused, "Graph", None)
    assert torch.equal(OnlineAuxIVA()(X)[0], expected)


def test_only_our_own_code_is_cached_by_name():
    names = {name_of((ngiva.NGIVA.iteration, rules.NaturalGradient(m))) for m in (0.5, 0.9)}
    assert len(names - {None}) == 2
    assert name_of((swapping, 1)) is None
    assert name_of(type("Mine", (rules.Gradient,), {})()) is None


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_backward_keeps_checkpoints(backend):
    frames, saved = 96, {}
    X = mixture(1, 32, 4, frames, torch.cfloat).requires_grad_()

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with (
        ops.backend(backend),
        torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor),
    ):
        _, state = OnlineAuxIVA()(X)
    one_state = state.memory.moments.nbytes + state.memory.filters.nbytes
    assert X.nbytes < sum(saved.values()) < X.nbytes + frames / 8 * one_state


def test_a_damaged_cache_entry_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    for _ in range(3):
        code = machine.cached(
            "x", lambda: machine.compiled("define i32 @answer() {\nret i32 42\n}")
        )
        assert ctypes.CFUNCTYPE(ctypes.c_int)(machine.loaded(code, "answer"))() == 42
        (entry,) = tmp_path.glob("torchbss/*")
        entry.write_bytes(entry.read_bytes()[:-100])


@needs_gpu
@pytest.mark.parametrize("kind", ONLINE)
def test_more_streams_than_the_card_holds_at_once(kind):
    X = mixture(3, 1025, 2, 50, torch.cfloat).cuda()
    many = kind()(X.repeat(400, 1, 1, 1))[0]
    assert torch.equal(many, kind()(X)[0].repeat(400, 1, 1, 1))


@needs_gpu
@pytest.mark.parametrize("kind", ONLINE)
def test_a_stream_moves_between_devices(kind):
    wave = torch.randn(2, 2, 2) @ (
        torch.randn(2, 2, 40000) * torch.rand(2, 2, 40).repeat_interleave(1000, 2)
    )
    stream, state, outputs = StreamingFrontEnd(kind(), 8000), None, []
    for chunk, device in zip(wave.split(7001, 2), ["cuda", "cpu"] * 3, strict=True):
        with torch.autocast("cuda", torch.bfloat16):
            y, state = stream(chunk.to(device), state and state.to(device))
        outputs.append(y.cpu())
    assert_close(torch.cat(outputs, 2), stream(wave)[0], 1e-2)
    with pytest.raises(ValueError, match=r"state.to\('cuda:0'\)"):
        stream(wave.cuda(), state)
    whole, state, outputs = stream(wave.cuda())[0], None, []
    for chunk in wave.cuda().split(700, 2):
        y, state = stream(chunk, state)
        outputs.append(y)
    assert_close(torch.cat(outputs, 2), whole, 1e-4)

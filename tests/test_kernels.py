"""The Numba and Triton kernels against the torch form. Needs only torch, Triton, Numba and pytest.

Triton runs on the GPU if there is one, and otherwise in its interpreter, on fewer sizes.
"""

import os
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from common import (
    BACKENDS,
    GPU,
    Pooled,
    Smoothed,
    assert_close,
    device_for,
    gradient,
    mixture,
    needs_gpu,
    needs_triton,
)
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.gpu.checks import PASSES
from torchbss import FIVE, NGIVA, OGIVE, AuxIVA, FrontEnd, Status, ops, priors
from torchbss.functional.solves import least_eigenvector, mixing_matrix
from torchbss.functional.updates import white_ip, white_iss
from torchbss.linalg import pack_hermitian, solve_positive, unit
from torchbss.ops.matrices import cholesky
from torchbss.priors import Laplace, StudentT

# (bins, mics, sources, lengths)
FEW = [(1, 2, 1, [1]), (35, 2, 2, [18, 0, 3]), (5, 7, 7, [2]), (3, 16, 1, [1]), (100, 2, 1, [3])]
MANY = [(17, mics, mics, [37, 5]) for mics in (*range(2, 17), 32)] + [
    (257 if GPU else 33, 6, 1, [1000, 333, 1]),
    (257, 6, 6, [131, 130]),
    (513, 8, 2, [67]),
    (2049, 5, 1, [19]),
    (16, 4, 3, [9000, 8191]),
]
CASES = [("numba", *size) for size in FEW + MANY] + [
    pytest.param("triton", *size, marks=needs_triton) for size in FEW + MANY * GPU
]


@pytest.fixture(autouse=True)
def _poisoned_buffers(monkeypatch):
    """An entry that a kernel fails to write stays NaN."""
    empty = torch.empty

    def poisoned(*shape, **options):
        buffer = empty(*shape, **options)
        if buffer.is_floating_point() or buffer.is_complex():
            buffer.detach().fill_(torch.nan)
        return buffer

    monkeypatch.setattr(torch, "empty", poisoned)


@pytest.mark.parametrize("name", PASSES)
@pytest.mark.parametrize(("backend", "bins", "mics", "sources", "lengths"), CASES, ids=str)
def test_pass_and_its_gradients(backend, bins, mics, sources, lengths, name):
    interpreted = backend == "triton" and not GPU
    if interpreted and name in ("regression", "past projection"):
        # The interpreter takes a step for each weight, and solves one bin at a time.
        bins, mics = 33 if (name, bins) == ("past projection", 100) else 2, min(mics, 5)
        lengths = [min(length, 10) for length in lengths[:2]]
    lengths = torch.tensor(lengths)
    batch, frames = len(lengths), int(lengths.max()) + 1
    X = torch.randn(batch, bins, mics, frames, dtype=torch.cfloat)
    X = X.masked_fill(~ops.valid(lengths, frames)[:, None, None], torch.nan)
    W = torch.randn(batch, bins, sources, mics, dtype=torch.cfloat)
    inputs = X, W, torch.rand(batch, bins, sources, frames), torch.tensor([0.5, 0.8, 0.7])

    def run(backend, convert):
        X, *rest = leaves = [convert(tensor).clone().requires_grad_() for tensor in inputs]
        with ops.backend(backend):
            laid_out = ops.lay_out(X, lengths.to(X.device))
        assert laid_out.on_kernels == (backend != "torch")
        result = PASSES[name](laid_out, *rest)
        with torch.no_grad():  # The interpreter is spared a second launch of the same kernels.
            untracked = result if interpreted else PASSES[name](laid_out, *rest)
        noise = torch.randn(
            result.shape, generator=torch.Generator().manual_seed(1), dtype=torch.cfloat
        )
        loss = (result * noise.to(X.device)).real.sum()
        return untracked, result, *torch.autograd.grad(loss, leaves, materialize_grads=True)

    actual = run(backend, lambda tensor: tensor.to(device_for(backend)))
    expected = run(
        "torch", lambda tensor: tensor.to(torch.promote_types(tensor.dtype, torch.double))
    )
    for got, wanted in zip(actual, expected, strict=True):
        assert_close(got, wanted, 1e-4)


@needs_triton
@pytest.mark.parametrize("name", ["covariances", "pooled covariances"])
def test_covariances_too_large_for_a_thread(name):
    """A program's rows then belong to two matrices."""
    test_pass_and_its_gradients("triton", 3, 13, 2, [2], name)


@pytest.mark.parametrize("size", [1, 3, 9])
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_factors_and_their_gradient(backend, size):
    """With a repeated channel and one that is left out."""
    x = torch.randn(3, size, 20, dtype=torch.cdouble, device=device_for(backend))
    x[0, size // 2] = x[0, 0]
    floor = torch.full((3, size), 1e-9, dtype=torch.double, device=x.device)
    floor[1, 0] = torch.inf
    results = []
    for name in (backend, "torch"):
        with ops.backend(name):
            results.append(gradient(lambda x: torch.stack(cholesky(x @ x.mH, floor)), x))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, 1e-10)


def sizes(quick, large):
    """Triton's interpreter is too slow for the large ones."""
    on_gpu = (pytest.param("triton", *case, marks=needs_triton) for case in quick + large * GPU)
    return [*(("numba", *case) for case in quick + large), *on_gpu]


@pytest.mark.parametrize(
    ("backend", "size", "matrices"), sizes([(2, 1), (3, 2), (9, 2)], [(33, 1), (64, 2)])
)
def test_the_eigenvector_and_its_gradients(backend, size, matrices):
    """One bin lacks a channel."""
    x = torch.randn(1, 3, matrices, size, 4 * size, dtype=torch.cdouble)
    x[:, 1, :, -1] = 0
    inputs = unit(x[:, :, :1, :, 0]), pack_hermitian(x @ x.mH) / size
    assert_kernels_agree(backend, least_eigenvector, inputs)


@pytest.mark.parametrize(
    ("backend", "mics", "sources", "pairs", "inverted"),
    sizes(
        [(3, 3, True, False), (3, 2, False, True)],
        [(2, 2, True, False), (9, 9, True, True), (32, 5, True, False), (40, 40, True, False)],
    ),
)
def test_the_projections_and_their_gradients(backend, mics, sources, pairs, inverted):
    """One bin lacks a channel, and so a source."""
    x = torch.randn(1, 3, sources, mics, 4 * mics, dtype=torch.cdouble)
    W = torch.eye(sources, mics) + x[..., 0] / (2 * mics)
    x[:, 1, :, -1] = W[:, 1, :, -1] = W[:, 1, -1] = 0
    inputs = W, pack_hermitian(x @ x.mH) / mics, *[mixing_matrix(W, W)] * inverted
    assert_kernels_agree(backend, partial(white_ip, pairs=pairs), inputs)


@pytest.mark.parametrize(("backend", "mics"), sizes([(3,)], [(2,), (9,), (33,)]))
def test_source_steering_and_its_gradients(backend, mics):
    """One bin lacks a channel, and so a source."""
    x = torch.randn(1, 3, mics, mics, 4 * mics, dtype=torch.cdouble)
    W = torch.eye(mics) + x[..., 0] / (2 * mics)
    x[:, 1, :, -1] = W[:, 1, :, -1] = W[:, 1, -1] = 0
    assert_kernels_agree(backend, white_iss, (W, pack_hermitian(x @ x.mH) / mics))


@pytest.mark.parametrize("mics", [*range(1, 9), 64])
def test_the_solves_have_room_and_do_not_depend_on_threads(mics, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    bins = 3 if mics > 8 else 37
    x = torch.randn(1, bins, mics, mics, 2 * mics, dtype=torch.cfloat)
    W, V = torch.eye(mics) + x[..., 0] / (2 * mics), pack_hermitian(x @ x.mH)
    cases = [(white_iss, mics, mics), (least_eigenvector, 1, 1), (least_eigenvector, 1, 2)]
    cases += [(partial(white_ip, pairs=True), n, n) for n in {1, min(2, mics), mics}]
    for update, rows, matrices in cases:
        found = []
        for threads in (1, 3):
            torch.set_num_threads(threads)
            found.append(gradient(partial(update, W[:, :, :rows]), V[:, :, :matrices]))
        assert all(map(torch.equal, *found))


def test_a_solve_of_many_rows():
    x = torch.randn(2, 20, 40, dtype=torch.cdouble)
    assert_close(x @ x.mH @ solve_positive(x @ x.mH, x), x, 1e-10)


def assert_kernels_agree(backend, function, inputs):
    """With the torch form, which double precision takes."""
    pattern, results = torch.randn_like(inputs[0]), []
    narrow = [t.to(device_for(backend), torch.cfloat if t.is_complex() else None) for t in inputs]
    for given in (narrow, inputs):
        leaves = [t.clone().requires_grad_() for t in given]
        with ops.backend(backend):
            y = function(*leaves)
        loss = (y.cpu() * pattern).real.sum()
        results.append((y, *torch.autograd.grad(loss, leaves[-2:])))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, 1e-3)


MODULES = {
    "default": lambda: OGIVE(2),
    "gradient": lambda: OGIVE(2, rule="gradient", prior=Laplace()),
    "band": lambda: OGIVE(2, preconditioner="band", prior=StudentT()),
    "natural": lambda: OGIVE(2, preconditioner="natural", rule="gradient", step_size=0.5),
    "per bin": lambda: OGIVE(2, prior=Smoothed()),
    "pooled": lambda: NGIVA(1, rule="scaled", prior=Pooled()),
    "ngiva": lambda: NGIVA(1),
    "five": lambda: FIVE(2),
    "auxiva": lambda: AuxIVA(1, n_src=2),
}


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("backend", BACKENDS)
def test_modules_with_and_without_gradients(backend, name):
    tiny = backend == "triton" and not GPU
    X = mixture(1, 5, 3, 9) if tiny else mixture(3, 257, 6, 150)
    X += 0.1 * torch.randn_like(X)  # or the worst-conditioned bin is all that a gradient shows
    X[:, 1] = 0
    lengths, module = [8] if tiny else [150, 101, 77], MODULES[name]()

    def run(X):
        return module.to(X.device)(X, lengths, sample_rate=16000)

    expected = gradient(run, X)
    X = X.cfloat().to(device_for(backend))
    with ops.backend(backend):
        actual = gradient(run, X)
        with torch.no_grad():
            assert_close(run(X), expected[0], 1e-3)
    assert_close(actual[0], expected[0], 1e-3)
    assert_close(actual[1], expected[1], 1e-2)


@pytest.mark.parametrize("layout", ["bins innermost", "strided", "conjugated", "expanded"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_any_memory_layout(backend, layout):
    X = torch.randn(2, 36, 2, 10, dtype=torch.cfloat, device=device_for(backend))
    X = {
        "bins innermost": X.transpose(1, 3).contiguous().transpose(1, 3),
        "strided": X[:, 1::2, :, 1::2],
        "conjugated": X.conj(),
        "expanded": X[:1].expand_as(X),
    }[layout]
    with ops.backend(backend):
        frames = ops.lay_out(X, torch.full((2,), X.shape[3], device=X.device))
    assert torch.equal(frames.spectra(), X)


@pytest.mark.parametrize(
    ("device", "dtype", "mics", "expected"),
    [
        ("cpu", torch.complex64, 2, "numba"),
        ("cpu", torch.complex64, 32, "numba"),
        ("cpu", torch.complex64, 33, "torch"),
        ("cpu", torch.complex128, 6, "torch"),
        ("mps", torch.complex64, 6, "torch"),
        pytest.param("cuda", torch.complex64, 6, "triton", marks=needs_gpu),
    ],
)
def test_default_backend(device, dtype, mics, expected):
    assert ops.backend_for(torch.device(device), dtype, mics) == expected


def test_a_gpu_without_a_working_triton_gets_the_torch_form(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.warns(UserWarning, match="Triton cannot start"):
        assert ops.backend_for(torch.device("cuda:99"), torch.complex64, 6) == "torch"


@pytest.mark.parametrize("mics", [ops.backends.TRACED_MICS + 4, ops.backends.KERNEL_MICS[-1] + 1])
def test_more_microphones_than_the_kernels_take(mics):
    X = mixture(1, 3, mics, 10 * mics)
    assert_close(OGIVE(3)(X.cfloat()), OGIVE(3)(X), 1e-2)


def compiled(*options):
    """Each kernel's name, what it is for, and the bytes that it spills."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "benchmarks.registers", "--mics", "2", *options]
    report = subprocess.check_output(
        command, cwd=Path(__file__).parents[1], env=environment, text=True
    )
    return [(row[2], row[7], int(row[4])) for row in map(str.split, report.splitlines()[1:])]


@needs_triton
def test_triton_kernels_compile_without_spills():
    kernels = "correlate", "project", "power", "moment", "spread", "power_law_moment", "finish"
    kernels += "correlate_past", "project_past", "solve", "covariances", "energy", "cholesky"
    kernels += "eigenvector", "projections", "projections_back", "steering", "steering_back"
    found = compiled("--arch", "90")
    assert {name for name, *_ in found} == {*kernels}
    assert {name for name, _, spilled in found if spilled} <= {"projections_back"}  # within limits


@needs_triton
def test_traced_kernels_compile():
    found = Counter((name, user) for name, user, _ in compiled("--arch", "80", "--traced"))
    users = [("fused", user) for user in ("SpeechExtractor", "OGIVE", "AuxIVA", "NGIVA")]
    users += [("fused", "FrontEnd")]
    assert all(found[user] >= 2 for user in (*users, ("scan", "OnlineAuxIVA")))  # both directions


@needs_triton
def test_a_gradient_is_spread_over_many_channels():
    X, W = torch.randn(1, 2, 17, 2, dtype=torch.cdouble), torch.randn(1, 2, 1, 17) + 0j

    def power(X):
        return ops.lay_out(X, torch.tensor([2], device=X.device)).power(W.to(X), pooled=True)

    expected = gradient(power, X)[1]
    with ops.backend("triton"):
        assert_close(gradient(power, X.to(device_for("triton"), torch.cfloat))[1], expected, 1e-4)


@needs_gpu
def test_offsets_beyond_32_bits():
    if torch.cuda.mem_get_info()[0] < 60 << 30:
        pytest.skip("needs 60 GB of GPU memory")
    item = torch.randn(1, 257, 6, 1000, dtype=torch.cfloat, device="cuda")
    X = item.expand(2**31 // item.numel() + 2, -1, -1, -1)
    assert_close(OGIVE(2)(X)[-1:], OGIVE(2)(item), 1e-3)


@needs_gpu
@pytest.mark.parametrize("separator", [OGIVE, NGIVA, FIVE, AuxIVA])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_front_end_on_the_gpu(separator, dtype):
    wave = torch.randn(3, 4, 4) @ (
        torch.randn(3, 4, 16000) * torch.rand(3, 4, 16).repeat_interleave(1000, 2)
    )
    wave += 0.3 * torch.randn_like(wave)
    wave[1, 2], wave[2, 0, 5] = 0, torch.nan
    front, lengths = FrontEnd(separator(10)), torch.tensor([16000, 9000, 500])
    with torch.autocast("cuda", dtype):
        fit = front.estimate(wave.cuda(), lengths)
    assert fit.status.tolist() == [Status.OK, Status.DEAD_CHANNEL, Status.NONFINITE]
    assert_close(fit.output[:2], front(wave, lengths)[:2], 1e-2)


class HostWaits(TorchDispatchMode):
    """Counts what on a GPU would read a tensor back, or copy numbers from the host."""

    READS = "_local_scalar_dense", "nonzero", "is_nonzero", "equal", "lift_fresh", "masked_select"

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self.count += operator.overloadpacket.__name__ in self.READS
        return operator(*arguments, **keywords or {})


WAITLESS = {
    "five": FIVE,
    "ogive": OGIVE,
    "natural": partial(OGIVE, preconditioner="natural"),
    "learned steps": partial(OGIVE, learn_steps=True),
    "ngiva": NGIVA,
    "auxiva": AuxIVA,
    "smoothed": partial(FIVE, prior=priors.Smoothed(3)),
    "low rank": partial(AuxIVA, prior=priors.LowRank()),
    "neural": lambda n_iter: FIVE(n_iter, prior=priors.Neural(2, 1)),
}


@needs_triton
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", WAITLESS)
def test_an_iteration_never_waits_for_the_device(name, training, monkeypatch):
    """More iterations add launches, and nothing that the host must wait for."""
    from torchbss.ops import fusion, gpu
    from torchbss.ops.fusion import gpu as fused

    launches, X = [], mixture(2, 5, 3, 9, torch.cfloat).to(device_for("triton"))
    for module, starter in ((gpu, "launch"), (fused, "start")):
        monkeypatch.setattr(module, starter, lambda *a, **k: launches.append(a[0]))
    monkeypatch.setattr(fusion, "is_observed", lambda: False)  # `HostWaits` would undo the fusion.
    monkeypatch.setattr(torch, "empty", torch.ones)  # in the place of what the kernels would give

    def counts(n_iter):
        module, waits = WAITLESS[name](n_iter).to(X.device), HostWaits()
        launches.clear()
        with ExitStack() as stack, ops.backend("triton"), torch.set_grad_enabled(training), waits:
            copies = [
                stack.enter_context(mock.patch.object(Tensor, n, counted(n)))
                for n in ("tolist", "numpy", "cpu")
            ]
            y = module(X.clone().requires_grad_(training), [9, 7])
            if training:
                y.abs().sum().backward()
        return waits.count + sum(copy.count for copy in copies), len(launches)

    counts(3), counts(23)  # Kernels are traced once, and step sizes uploaded once.
    (few, launched), (many, more) = counts(3), counts(23)
    assert 0 < few == many
    assert more >= launched + 40


def counted(name):
    def method(*arguments, **keywords):
        method.count += 1
        return original(*arguments, **keywords)

    method.count, original = 0, getattr(Tensor, name)
    return method

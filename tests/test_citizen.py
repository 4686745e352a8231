"""The modules among torch's own tools."""

import copy
import io
import pickle
from functools import cache

import pytest
import torch
from common import BACKENDS, GPU, assert_close, device_for, mixture, talkers, trained_prior
from torch import nn
from torch.autograd import forward_ad
from torch.export import Dim, export
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader

from torchbss import (
    FIVE,
    NGIVA,
    OGIVE,
    WPE,
    AuxIVA,
    FrontEnd,
    OnlineAuxIVA,
    OnlineNGIVA,
    SpeechExtractor,
    StreamingFrontEnd,
    ops,
    priors,
)
from torchbss.asr import LogMel
from torchbss.data.scenes import demo_scene
from torchbss.ops.library import PASSES

MODULES = {
    "ogive": lambda: OGIVE(3, learn_steps=True, prior=priors.StudentT(learn=True)),
    "ngiva": lambda: NGIVA(3, step_size=torch.full((3,), 0.1)),
    "five": lambda: FIVE(2, prior=trained_prior()),
    "auxiva": lambda: AuxIVA(2),
    "wpe": lambda: WPE(2, 1, 1),
    "online_auxiva": OnlineAuxIVA,
    "online_ngiva": lambda: OnlineNGIVA(step_size=nn.Parameter(torch.tensor(1.0))),
    "front_end": lambda: FrontEnd(FIVE(2, prior=trained_prior()), n_fft=64),
    "default": FrontEnd,
    "stream": lambda: StreamingFrontEnd(n_fft=16),
    "log_mel": lambda: LogMel(8000, 8),
}
WAVES = "front_end", "default", "stream", "log_mel"


@cache
def speech():
    return sum(demo_scene()[:2])[None, :2, :12000]


def first(result):
    return result[0] if isinstance(result, tuple) else result


@pytest.fixture(params=MODULES)
def case(request):
    """How to make a module, one such, its input and its output."""
    make, is_wave = MODULES[request.param], request.param in WAVES
    module, x = make(), talkers(1).sum(0)[None, :, :2000] if is_wave else mixture(2, 9, 2).cfloat()
    if request.param == "default":
        x = speech().clone()
    return make, module, x, first(module(x)).detach()


def test_copies_give_the_same(case):
    make, module, x, y = case
    stored, fresh = io.BytesIO(), make()
    torch.save(module.state_dict(), stored)
    fresh.load_state_dict(torch.load(io.BytesIO(stored.getvalue()), weights_only=True))
    moved = copy.deepcopy(module).to("cpu", torch.double).float()
    for twin in (fresh, moved, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert torch.equal(first(twin(x)), y)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.double, 1e-3), (torch.bfloat16, 0.1)])
def test_weights_in_another_precision(case, dtype, tolerance):
    _, module, x, y = case
    assert_close(first(module.to(dtype)(x)), y, tolerance)


def test_inference_mode_and_autocast_leave_training_possible(case):
    _, module, x, y = case
    with torch.inference_mode():
        assert_close(first(module(x)), y, 1e-3)
    with torch.autocast("cpu"):
        found = first(module(x.requires_grad_()))
    assert_close(found, y, 1e-3)
    found.abs().square().sum().backward()
    for leaf in (x, *module.parameters()):
        assert leaf.grad.isfinite().all()


def test_compiled(case):
    _, module, x, y = case
    found = first(torch.compile(module, backend="aot_eager")(x.requires_grad_()))
    assert_close(found, y, 1e-3)
    assert torch.autograd.grad(found.abs().sum(), x)[0].isfinite().all()


def test_in_a_data_loader_worker(case):
    _, module, x, y = case
    workers = {"num_workers": 1, "multiprocessing_context": "fork"}  # Threads are a danger there.
    loader = DataLoader([x], None, collate_fn=lambda x: first(module(x)).detach(), **workers)
    assert_close(next(iter(loader)), y, 1e-3)


def test_in_a_sequence():
    wave, X = talkers(1).sum(0)[None], mixture()
    front, mel, wpe, five = FrontEnd(sample_rate=8000), LogMel(8000, 20), WPE(2), FIVE()
    assert torch.equal(nn.Sequential(front, mel)(wave)[0], mel(front(wave))[0])
    assert torch.equal(nn.Sequential(wpe, five)(X), five(wpe(X)))


class Calls(TorchDispatchMode):
    """The first arguments that each of our operators gets."""

    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "torchbss" and operator not in self.seen:
            copies = tree_map_only(torch.Tensor, lambda t: t.detach().clone(), arguments)
            self.seen[operator] = copies
        return operator(*arguments, **keywords or {})


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_operator_passes_opcheck(backend):
    X = mixture(2, 3, 2, 6).to(device_for(backend), torch.cfloat)
    others = None, priors.Smoothed(1), priors.StudentT(learn=True).to(X.device)
    with ops.backend(backend), Calls() as calls:
        for module in (FIVE(2), *(OGIVE(1, prior=prior) for prior in others)):
            module(X, [6, 5])
            module(X.clone().requires_grad_(), [6, 5], postfilter=True).abs().sum().backward()
        if backend == "numba":
            WPE(1, 1, 1)(X.clone().requires_grad_()).abs().sum().backward()
            OnlineNGIVA()(X)
    names = {operator.name().removeprefix("torchbss::") for operator in calls.seen}
    unused = {"power_law_adjoint", "project_", "regress", "project_past", "correlate_past"}
    unused |= {"covariances_adjoint"}
    unused = unused if backend == "triton" else set()
    assert names >= {*PASSES, "cholesky", "new_rows"} - unused
    assert ("scan" in names) == (backend == "numba")
    for operator, arguments in calls.seen.items():
        if operator.name().removeprefix("torchbss::") in DIFFERENTIABLE:
            arguments = tree_map_only(torch.Tensor, tracked, arguments)
        slow = backend == "triton" and not GPU  # It would trace the same, in the interpreter.
        checks = ("test_schema", "test_autograd_registration", "test_faketensor")
        torch.library.opcheck(operator, arguments, **({"test_utils": checks} if slow else {}))


DIFFERENTIABLE = {"pack", "unpack", "covariance", "covariances", "energy", "project", "power"}
DIFFERENTIABLE |= {"forms", "moment", "power_law_moment", "new_rows", "regress", "project_past"}


def tracked(tensor):
    return tensor.requires_grad_(tensor.is_floating_point() or tensor.is_complex())


class Padded(nn.Module):
    def __init__(self, front):
        super().__init__()
        self.front = front

    def forward(self, wave, lengths):
        return self.front(wave, lengths)


def awkward_batch(samples=20000):
    """Healthy; with a dead first microphone and an offset; crackling; NaN; silent; and clean."""
    target, noise = (image[:4, :samples] for image in demo_scene()[:2])
    wave = (target + noise).repeat(6, 1, 1)
    wave[1, 0], wave[1, 1:] = 0, wave[1, 1:] + 0.5
    wave[2, 1] += torch.randn(samples) * (torch.rand(samples // 100) < 0.03).repeat_interleave(100)
    wave[3, 2, 7], wave[4], wave[5] = torch.nan, 0, target
    return wave


def test_the_default_front_end_exports_for_any_batch_and_length():
    front, free = FrontEnd(SpeechExtractor(1)), {0: Dim.DYNAMIC, 2: Dim.DYNAMIC}
    program = export(front, (torch.randn(2, 4, 9000),), dynamic_shapes=(free,))
    assert "torchbss.covariances" in str(program.graph)
    wave, exported = awkward_batch(), program.module()
    assert len(set(front.estimate(wave).status.tolist())) == 5
    for part in (wave, wave[:1, :, :4097], wave[1:3, :, :15000]):
        torch.testing.assert_close(exported(part), front(part), equal_nan=True, atol=1e-4, rtol=0)

    x = wave[:1].clone().requires_grad_()
    assert_close(*(torch.autograd.grad(f(x).square().sum(), x)[0] for f in (exported, front)), 1e-2)


def test_a_learned_front_end_exports_with_lengths_and_without_our_operators():
    model = Padded(FrontEnd(FIVE(1, prior=trained_prior(), screen=False), n_fft=32))
    wave, lengths = awkward_batch(1000)[:2], torch.tensor([1000, 600])
    with ops.backend("torch"):
        program = export(model, (wave, torch.tensor([900, 1000])))
    assert "torchbss" not in {getattr(n.target, "namespace", None) for n in program.graph.nodes}
    assert_close(program.module()(wave, lengths), model(wave, lengths), 1e-3)
    with pytest.raises(RuntimeError, match="lengths must lie"):
        program.module()(wave, lengths + 1)


def test_an_export_says_what_it_cannot_do():
    X, lengths = mixture(2, 3, 2, 20).cfloat(), torch.tensor([20, 20])
    smoothed = export(Padded(OGIVE(1, prior=priors.Smoothed(1))), (X, lengths)).module()
    with pytest.raises(RuntimeError, match="one length"):
        smoothed(X, torch.tensor([20, 15]))
    fused = export(OGIVE(5), (X,)).module()
    assert_close(fused(X), OGIVE(5)(X), 1e-4)
    with pytest.raises(RuntimeError, match="exported without gradients"):
        fused(X.requires_grad_()).abs().sum().backward()


@pytest.mark.parametrize(
    "module", [FIVE(2), OGIVE(2), WPE(2, 1, 1)], ids=lambda m: type(m).__name__
)
def test_forward_mode_gives_the_derivative(module):
    X = mixture(1, 5, 3, 60)
    X, tangent = X + 0.1 * torch.randn_like(X), torch.randn_like(X)
    expected = (module(X + 1e-6 * tangent) - module(X - 1e-6 * tangent)) / 2e-6
    with forward_ad.dual_level():
        found = forward_ad.unpack_dual(module(forward_ad.make_dual(X.cfloat(), tangent.cfloat())))
    assert_close(found.tangent, expected, 1e-2)

"""The online separators on spectra."""

import copy
import pickle

import online_transcription as plain
import pytest
import torch
from common import ONLINE, Pooled, Smoothed, assert_close, gradient, mixture

from torchbss import OnlineAuxIVA, OnlineNGIVA, Status
from torchbss.cues import Direction
from torchbss.priors import Gauss, Laplace, StudentT

BINS = 6
PRIORS = {
    "laplace": (Laplace(), lambda r: (r + 1e-6) ** -0.5),
    "student": (StudentT(4.0), lambda r: 1 / (1 + BINS * r / 2)),  # equation 13, with ν / 2
    "gauss": (Gauss(0.1), lambda r: 1 / (r + 0.1)),
}
pytestmark = pytest.mark.parametrize("kind", ONLINE)


@pytest.mark.parametrize(
    ("prior", "mics", "sources", "cued"),
    [(prior, *size) for prior in PRIORS for size in [(3, 3, True), (4, 2, False)]]
    + [("laplace", *size) for size in [(2, 2, False), (3, 3, False), (3, 1, False), (3, 1, True)]],
)
def test_against_the_transcription(kind, prior, mics, sources, cued):
    X, (module, g) = mixture(1, BINS, mics, 60), PRIORS[prior]
    X[..., 40:45] *= 100
    X += 0.3 * torch.randn_like(X)
    cue = torch.randn(BINS, mics, dtype=X.dtype) if cued else None
    shared = {"sources": sources, "cue": cue.numpy() if cued else None, "reference": 1}
    if kind is OnlineNGIVA:
        separator = kind(sources, prior=module, step_size=0.2, smoothing=0.6, reference=1)
        expected = plain.online_ngiva(X[0].numpy(), g, 0.2, 0.6, **shared)
    else:
        separator = kind(sources, prior=module, forgetting=0.95, reference=1)
        expected = plain.online_auxiva(X[0].numpy(), g, 0.95, 0.3, **shared)
    assert_close(separator(X, None, cue)[0][0], expected, 1e-4)
    assert_close(separator(X.cfloat(), None, cue)[0][0], expected, 1e-2)


@pytest.mark.parametrize("dtype", [torch.cfloat, torch.cdouble])
def test_cuts_and_neighbours_change_nothing(kind, dtype):
    X, module = mixture(3, 9, 3, 30, dtype), kind()
    X[1, 2, 0, 7] = torch.nan
    whole, state, pieces = module(X)[0], None, []
    for piece in X[2:].split([0, 1, 12, 0, 17], 3):
        Y, state = module(piece, state)
        pieces.append(Y)
    assert_close(torch.cat(pieces, 3), whole[2:], 1e-12)
    assert_close(whole[2].sum(1), X[2, :, 0], 1e-2)


def test_a_call_leaves_the_old_state_alone(kind):
    X, module = mixture(2, 9, 2, 20, torch.cfloat), kind()
    state = module(X)[1]
    assert torch.equal(module(X, state)[0], module(X, state)[0])


def test_gradients_are_exact(kind):
    X = mixture(1, 2, 2, 4).requires_grad_()
    cue, nu = torch.randn(2, 2, dtype=X.dtype, requires_grad=True), torch.tensor(3.0).double()

    def function(X, cue, nu):
        module = kind(prior=StudentT())
        module.prior.nu = nu
        return module(X, None, cue)[0]

    assert torch.autograd.gradcheck(function, (X, cue, nu.requires_grad_()), fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.cfloat, torch.cdouble])
def test_finite_outputs_and_gradients(kind, dtype):
    X = mixture(7, 9, 3, 30, dtype)
    pauses, silent, broken, dead, copied, narrow, faint = X
    pauses[..., :3] = pauses[..., 10:20] = 0
    silent[:] = 0
    broken[3, 1, 0], broken[1, 1, 20] = torch.nan, torch.inf
    dead[:, 0] = 0
    copied[:, 1] = copied[:, 0]
    narrow[5:] = 0
    faint *= 1e-9
    for result in gradient(lambda X: kind()(X)[0], X):
        assert result.isfinite().flatten(1).all(1).tolist() == [True] * 7


@pytest.mark.parametrize(
    "prior", [Smoothed, Pooled, lambda: StudentT(torch.nn.Parameter(torch.tensor(5.0)))]
)
def test_parameters_get_gradients(kind, prior):
    step = {"step_size": torch.nn.Parameter(torch.tensor(1.0))} if kind is OnlineNGIVA else {}
    module, X = kind(prior=prior(), **step), mixture(2, 9, 2, 20, torch.cfloat)
    module(X.requires_grad_())[0][:, :, 0].abs().sum().backward()
    for tensor in (X, *module.parameters()):
        assert tensor.grad.isfinite().all()
        assert tensor.grad.abs().sum() > 0


def test_status_per_stream(kind):
    X, module = mixture(5, 9, 3, 30, torch.cfloat), kind()
    X[1, 0, 0, 4], X[2], X[3, :, 2], X[4, :, 0] = torch.nan, 0, 0, 0
    Y, state = module(X)
    flags = [Status.OK, Status.NONFINITE, Status.SILENT, Status.DEAD_CHANNEL]
    assert state.status.tolist() == [*flags, Status.DEAD_CHANNEL | Status.DEAD_REFERENCE]
    assert not Y[1, ..., 4].any()
    assert not Y[3:, :, 2].any()
    assert_close(Y[4].sum(1), X[4, :, 1], 1e-2)
    assert not module(mixture(5, 9, 3, 3, torch.cfloat), state)[1].status.any()


def test_copies_and_modes(kind):
    X, module = mixture(2, 9, 2, 10, torch.cfloat), kind()
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        expected, state = module(X)
    for other in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert torch.equal(other(X)[0], expected)
    assert torch.equal(torch.compile(module, backend="eager")(X)[0], expected)
    assert gradient(lambda X: module(X, state)[0], X)[1].any()


def test_mistakes(kind):
    X = mixture(2, 9, 3, 5, torch.cfloat)
    state, other = kind()(X)[1], OnlineAuxIVA if kind is OnlineNGIVA else OnlineNGIVA
    for error, message, call in [
        (TypeError, "complex", lambda: kind()(X.real)),
        (ValueError, "at most 3 sources", lambda: kind(4)(X)),
        (ValueError, "n_src", lambda: kind(0)),
        (ValueError, "reference is 3", lambda: kind(reference=3)(X)),
        (TypeError, "OnlineState", lambda: kind()(X, [5, 5])),
        (ValueError, r"\(2, 9, 3\), but the input has \(1, 9, 3\)", lambda: kind()(X[:1], state)),
        (ValueError, "not that of", lambda: other()(X, state)),
        (ValueError, "began as torch.complex64", lambda: kind()(X.cdouble(), state)),
        (ValueError, "format 2", lambda: kind()(X, state._replace(format=2))),
        (ValueError, "NaN", lambda: kind()(X, None, X[..., 0] * torch.nan)),
        (ValueError, "must broadcast", lambda: kind()(X, None, X[:, :4, :, 0])),
        (ValueError, "sample_rate", lambda: kind()(X, None, Direction(torch.eye(3), [0, 1, 0]))),
    ]:
        with pytest.raises(error, match=message):
            call()

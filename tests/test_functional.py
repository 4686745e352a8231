"""The operations on plain tensors, against their equations and against torchaudio."""

import pytest
import scipy.linalg
import torch
from common import assert_close, gradient, mixture
from torch.autograd import gradcheck
from torch.linalg import inv, solve
from torch.nn.functional import pad
from torchaudio.functional import mvdr_weights_souden, psd

from torchbss import functional as F
from torchbss import ops
from torchbss.functional import dereverberation

PRECISIONS = pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.cdouble, 1e-4), (torch.cfloat, 2e-3)]
)


def noisy(*sizes, **options):
    X = mixture(*sizes, **options)
    return X + 0.3 * torch.randn_like(X)


def mask_for(X, *sources):
    return torch.rand(*X.shape[:2], *sources, X.shape[3], dtype=X.dtype.to_real())


def covariances(X):
    """The target's, which is nearly of rank one, and the noise's."""
    a = torch.randn_like(X[..., :1])
    return a @ a.mH + 0.01 * F.covariance(X, mask_for(X)), F.covariance(X)


def quadratic(w, C):
    return (w @ C @ w.mH).real


@PRECISIONS
def test_covariance(dtype, tolerance):
    X = noisy(dtype=dtype)
    masks = mask_for(X, 2)
    expected = [psd(X.transpose(1, 2), mask) for mask in masks.unbind(2)]
    assert_close(F.covariance(X, masks[:, :, 0]), expected[0], tolerance)
    assert_close(F.covariance(X, masks), torch.stack(expected, 2), tolerance)
    assert_close(F.covariance(X), X @ X.mH / 60, tolerance)
    weight = masks[:, :1, :1]
    assert_close(
        F.covariance(X, weight[:, 0], normalize=False), (weight * X) @ X.mH / 60, tolerance
    )
    blocks = [F.covariance(x, m) for x, m in zip(X.split(25, 3), masks.split(25, 3), strict=True)]
    assert_close(F.covariance(X, masks, block=25), torch.stack(blocks, 1), tolerance)


@PRECISIONS
def test_mvdr_is_torchaudios_and_is_distortionless(dtype, tolerance):
    X = noisy(dtype=dtype)
    (S, N), a = covariances(X), X[..., :1]
    assert_close(F.mvdr(S, N, 1), mvdr_weights_souden(S, N, 1).conj()[:, :, None], tolerance)
    assert_close(F.mvdr(a[..., 0], N, 2) @ a, a[:, :, 2:], tolerance)
    each = F.mvdr(S, N, torch.tensor([2, 0]))
    assert_close(each, torch.stack([F.mvdr(S, N, 2)[0], F.mvdr(S, N)[1]]), tolerance)


@PRECISIONS
def test_gev_has_the_greatest_ratio(dtype, tolerance):
    S, N = covariances(noisy(dtype=dtype))
    pairs = zip(S.flatten(0, 1).numpy(), N.flatten(0, 1).numpy(), strict=True)
    best = torch.stack([torch.from_numpy(scipy.linalg.eigh(*p)[1][:, -1:].copy()) for p in pairs])
    v = best.unflatten(0, S.shape[:2]).mH
    a = N @ v.mH
    assert_close(F.gev(S, N, 1), v * a[:, :, 1:2] / (v @ a), tolerance)
    ban = v * a[:, :, 1:2].sgn() * (a.mH @ a / 3).real.sqrt() / quadratic(v, N)
    assert_close(F.gev(S, N, 1, scale="ban"), ban, tolerance)


@PRECISIONS
def test_wpd_is_one_solve_over_the_stacked_frames(dtype, tolerance):
    X = noisy(2, 5, 3, 200, dtype=dtype)
    X = X + 0.5 * X.roll(3, 3).flip(2)
    a, power = torch.randn_like(X[..., 0]), 0.1 + mask_for(X)
    filters = F.wpd(X, a, power, reference=1, taps=2, delay=2)
    assert filters.lags == (0, 2, 3)
    stacked = torch.cat([pad(X, (lag, -lag)) for lag in filters.lags], 2).cdouble()
    padded = pad(a, (0, 6))[..., None].cdouble()
    w = solve((stacked / power[:, :, None]) @ stacked.mH, padded)
    w = w * padded[:, :, 1:2].conj() / (padded.mH @ w)
    assert_close(filters.weights, w.mH, tolerance)
    assert_close(F.apply_filters(filters, X), w.mH @ stacked, tolerance)


def test_wpe_with_a_given_power_is_one_weighted_least_squares():
    X = noisy(2, 5, 2, 100)
    power, past = 0.1 + mask_for(X), F.stack_frames(X, [1, 2])
    weighted = past / power[:, :, None]
    expected = X - solve(weighted @ past.mH, weighted @ X.mH).mH @ past
    assert_close(F.wpe(X, power=1e-9 * power, taps=2, delay=1), expected, 1e-7)


def textbook_ip(W, V, C=None):
    """With C, rows for a background that does not correlate with the sources make W square."""
    sources = W.shape[2]
    W = W.clone() if C is None else torch.cat([W, torch.linalg.svd(W @ C)[2][:, :, sources:]], 2)
    for k in range(sources):
        w = solve(V[:, :, k], inv(W)[..., k, None]).mH
        W[:, :, k, None] = w / quadratic(w, V[:, :, k]).sqrt()
    return W[:, :, :sources]


def textbook_iss(W, V):
    for k in range(W.shape[2]):
        w = W[:, :, k, None]
        power = quadratic(w[:, :, None], V)[..., 0]
        steer = (W[:, :, :, None] @ V @ w.mH[:, :, None])[..., 0] / power
        steer[:, :, k] = 1 - power[:, :, k].rsqrt()
        W = W - steer * w
    return W


@PRECISIONS
@pytest.mark.parametrize("gain", [1, 1e-6])
def test_the_updates_of_iva(dtype, tolerance, gain):
    X = gain * noisy(2, 5, 3, 200)
    V, C = F.covariance(X, mask_for(X, 3) ** 4, normalize=False), F.covariance(X)
    W = torch.eye(3) + 0.2 * torch.randn_like(C)

    def ours(update, *tensors):
        return update(*(tensor.to(dtype) for tensor in tensors))

    assert_close(ours(F.ip_update, W, V), textbook_ip(W, V), tolerance)
    assert_close(ours(F.iss_update, W, V), textbook_iss(W, V), tolerance)
    fewer = W[:, :, :2], V[:, :, :2], C
    assert_close(ours(F.ip_update, *fewer), textbook_ip(*fewer), tolerance)


def test_ip_from_the_identity_where_the_microphones_are_alike():
    X = noisy(1, 5, 3, 200)
    X = X[:, :, :1] + 1e-3 * X
    V, W = F.covariance(X, mask_for(X, 3) ** 4), torch.eye(3).expand(1, 5, 3, 3).cdouble()
    assert_close(F.ip_update(W, V) @ X, textbook_ip(W, V) @ X, 1e-3)


@PRECISIONS
def test_ip2_solves_two_sources_in_one_step(dtype, tolerance):
    A, eye = torch.randn(1, 5, 1, 2, 2, dtype=dtype) + 2 * torch.eye(2), torch.eye(2, dtype=dtype)
    V = A @ (1 + 3 * eye.flip(0)).diag_embed() @ A.mH
    W = F.ip2_update(eye, V)
    assert_close(
        torch.cat([W @ V[:, :, k] @ W[:, :, k, None].mH for k in (0, 1)], 3),
        eye.expand_as(W),
        tolerance,
    )
    assert_close((W @ A[:, :, 0]).abs(), eye.real.expand_as(W), tolerance)


@PRECISIONS
@pytest.mark.parametrize(
    ("lags", "block"), [((0,), None), ((0, 2, 5), None), ((0, 1), 25), ((0,), 99)]
)
def test_filters_with_taps_and_blocks_and_their_projection_back(lags, block, dtype, tolerance):
    X, blocks = noisy(dtype=dtype), [] if block is None else [-(-60 // block)]
    weights = torch.randn(2, *blocks, 9, 2, 3 * len(lags), dtype=dtype)
    stacked, filters = (
        torch.cat([pad(X, (lag, -lag)) for lag in lags], 2),
        F.Filters(weights, lags, block),
    )
    each = zip(
        weights.unbind(1) if block else [weights], stacked.split(block or 60, 3), strict=True
    )
    pieces = [(W @ x, x[:, :, 1:2]) for W, x in each]
    assert_close(F.apply_filters(filters, X), torch.cat([y for y, _ in pieces], 3), tolerance)
    fitted = [y * (y.conj() * x).sum(3, True) / y.abs().square().sum(3, True) for y, x in pieces]
    scaled = F.projection_back(filters, X, reference=1)
    assert_close(F.apply_filters(scaled, X), torch.cat(fitted, 3), tolerance)


def by_mask(beamformer):
    def run(X, mask, lengths):
        W = beamformer(F.covariance(X, mask, lengths), F.covariance(X, 1 - mask, lengths))
        return F.apply_filters(W, X, lengths)

    return run


def by_update(update):
    def run(X, mask, lengths):
        V = F.covariance(X, torch.stack([mask, 1 - mask], 2), lengths, normalize=False)
        W = F.projection_back(update(torch.eye(2, dtype=X.dtype), V), X, lengths)
        return F.apply_filters(W, X, lengths)

    return run


def by_wpd(X, mask, lengths):
    filters = F.wpd(X, F.covariance(X, mask, lengths), mask, lengths, taps=1, delay=1)
    return F.apply_filters(filters, X, lengths)


def by_block(X, mask, lengths):
    S, N = (F.covariance(X, m, lengths, block=16) for m in (mask, 1 - mask))
    return F.apply_filters(F.Filters(F.mvdr(S, N), block=16), X, lengths)


CHAINS = pytest.mark.parametrize(
    "chain",
    [
        *map(by_mask, (F.mvdr, F.gev)),
        *map(by_update, (F.ip_update, F.ip2_update, F.iss_update)),
        by_wpd,
        by_block,
        lambda X, mask, lengths: F.wpe(X, lengths, mask, taps=1),
    ],
    ids=["mvdr", "gev", "ip", "ip2", "iss", "wpd", "blocks", "wpe"],
)


@CHAINS
def test_gradients_are_exact(chain):
    X = noisy(2, 2, 2, 24)
    inputs = X.requires_grad_(), (0.1 + 0.8 * mask_for(X)).requires_grad_()
    assert gradcheck(lambda *given: chain(*given, [24, 13]), inputs, fast_mode=True, atol=1e-4)


@CHAINS
def test_the_kernels_give_the_same_and_padding_changes_nothing(chain):
    X = noisy(2, 9, 2, 48, dtype=torch.cfloat)
    mask = mask_for(X)
    X[1, ..., 32:], mask[1, :, 32:] = torch.nan, torch.nan
    Y, grad = gradient(lambda X: chain(X, mask, [48, 32]), X)
    assert not Y[1, ..., 32:].any()
    with ops.backend("torch"):
        alone = gradient(
            lambda X: chain(X, mask[1:, :, :32].double(), None), X[1:, ..., :32].cdouble()
        )
    assert_close(Y[1:, ..., :32], alone[0], 1e-3)
    assert_close(grad[1:, ..., :32], alone[1], 1e-2)


@CHAINS
@pytest.mark.parametrize("gain", [1e-8, 1e8])
def test_a_gain_only_scales_the_output(chain, gain):
    X = noisy(2, 9, 2, 48, dtype=torch.cfloat)
    mask = mask_for(X)
    assert_close(chain(gain * X, mask, None) / gain, chain(X, mask, None), 1e-3)


@CHAINS
@pytest.mark.parametrize("fault", ["silence", "dead", "copy", "no mask", "full mask"])
def test_awkward_input_stays_finite(chain, fault):
    X = noisy(1, 9, 2, 48, dtype=torch.cfloat) * (fault != "silence")
    X[:, :, 1] = {"dead": 0, "copy": X[:, :, 0]}.get(fault, X[:, :, 1])
    mask = mask_for(X)
    mask[:] = {"no mask": 0, "full mask": 1}.get(fault, mask)
    Y, grad = gradient(lambda X: chain(X, mask, None), X)
    assert Y.norm() <= 3 * X.norm()
    assert grad.isfinite().all()


X, C = torch.ones(2, 5, 3, 20, dtype=torch.cfloat), torch.ones(2, 5, 3, 3, dtype=torch.cfloat)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.covariance(X, torch.ones(2, 20, 5)), r"mask must broadcast.*\(2, 5, 20\)"),
        (lambda: F.covariance(X, X[:, :, 0]), "mask must be a real"),
        (lambda: F.covariance(X, block=0), "block"),
        (lambda: F.mvdr(C, C[..., :2]), r"noise must be.*mic, mic\)"),
        (lambda: F.mvdr(C[:, :4], C), "shape of noise"),
        (lambda: F.mvdr(C.real, C), "target must be a complex"),
        (lambda: F.mvdr(C, C, 3), "reference is 3"),
        (lambda: F.mvdr(C, C, torch.ones(3)), "reference must be"),
        (lambda: F.gev(C, C, scale="unit"), "reference, ban"),
        (lambda: F.wpe(X, taps=0), "taps"),
        (lambda: F.wpd(X, C, torch.ones(2, 5, 19)), "power must broadcast"),
        (lambda: F.ip_update(C[:, :, :1], C[:, :, None]), "with C"),
        (lambda: F.iss_update(C, C), r"V must be.*source, mic, mic"),
        (
            lambda: F.apply_filters(C[:, :, 0], X),
            r"\(batch, freq, source, mic\) = \(2, 5, any, 3\)",
        ),
        (lambda: F.apply_filters(F.Filters(C, block=8), X), r"block, freq.*\(2, 3, 5, any, 3\)"),
        (lambda: F.Filters(C, lags=(1, 2)), "start with 0"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_block_longer_than_the_recording_takes_no_more_memory():
    X, W, block = noisy(1, 3, 2, 20), torch.randn(1, 3, 1, 4, dtype=torch.cdouble), 10**12
    assert_close(F.covariance(X, block=block)[:, 0], F.covariance(X), 1e-6)
    whole = F.apply_filters(F.Filters(W, (0, 1)), X)
    assert_close(F.apply_filters(F.Filters(W[:, None], (0, 1), block), X), whole, 1e-6)


def test_wpe_solves_again_only_the_bins_that_hum(monkeypatch):
    X, solve, shapes = torch.randn(3, 8, 2, 100, dtype=torch.cfloat), dereverberation._solve, []
    for item, bin in ((0, 2), (2, 5)):
        X[item, bin] += 1e3 * torch.randn(2, 1) * torch.exp(0.3j * torch.arange(100))
    expected = F.wpe(X.cdouble(), [100, 90, 80])
    monkeypatch.setattr(
        dereverberation, "_solve", lambda *a: shapes.append(a[5].shape) or solve(*a)
    )
    assert_close(F.wpe(X, [100, 90, 80]), expected, 1e-3)
    assert shapes == [(3, 8, 2, 100), (2, 1, 2, 100)]

import pytest
import torch
from common import SEPARATORS, assert_close, mixture, without_recomputing
from hypothesis import example, given, settings
from hypothesis import strategies as st

from torchbss import NGIVA, STFT, Status, ops
from torchbss.linalg import cholesky

quick = settings(derandomize=True, deadline=None, max_examples=40, database=None)
seeds = st.integers(0, 2**31)


@pytest.fixture(autouse=True)
def _without_recomputing():
    with without_recomputing:
        yield


@quick
@given(
    seeds,
    st.integers(1, 40),
    st.floats(0, 1),
    st.lists(st.integers(0, 300), min_size=1, max_size=3),
)
def test_the_inverse_stft_restores_every_item(seed, half, overlap, lengths):
    torch.manual_seed(seed)
    stft, lengths = STFT(2 * half, max(int(half * overlap), 1)), torch.tensor(lengths)
    wave = torch.randn(len(lengths), 2, 300).double() * ops.valid(lengths, 300)[:, None]
    X = stft(wave)
    X = X * ops.valid(stft.frames(lengths), X.shape[-1])[:, None, None]
    assert_close(stft.inverse(X, 300, lengths), wave, 1e-12)


@quick
@given(seeds, st.integers(1, 8), st.integers(1, 10))
def test_whitening_keeps_exactly_the_rank(seed, mics, frames):
    torch.manual_seed(seed)
    x = torch.randn(mics, frames, dtype=torch.cdouble)
    C = x @ x.mH
    L, D = cholesky(C, 1e-9 * C.diagonal().real)
    assert_close(D @ C @ D.mH, (torch.arange(mics) < frames).diag().double(), 1e-8)
    assert_close(L @ D @ x, x, 1e-8)


@pytest.mark.parametrize("kind", SEPARATORS)
@quick
@given(seeds, st.integers(1, 40), st.integers(1, 8), st.integers(1, 80), st.integers(-15, 15))
@example(552, 1, 4, 62, 0)  # NGIVA's third output gets a louder reference of its own.
def test_any_recording_gives_a_finite_output_no_louder_than_the_reference(
    kind, seed, bins, mics, frames, exponent
):
    torch.manual_seed(seed)
    X = mixture(2, bins, mics, frames, torch.cfloat) * 10.0**exponent
    for axis in (1, 2, 3):  # Empty some bins, channels and frames.
        X = (X.movedim(axis, -1) * (torch.rand(X.shape[axis]) > 0.2)).movedim(-1, axis)
    fit = kind().estimate(X.requires_grad_())
    assert not (fit.status & (Status.DIVERGED | Status.NONFINITE)).any()
    reference = X.cdouble().norm(dim=-1).take_along_dim(fit.references[:, None], 2)
    assert (fit.output.cdouble().norm(dim=-1) <= 1.01 * reference).all()
    fit.output.real.sum().backward()
    assert X.grad.isfinite().all()


@pytest.mark.xfail(raises=AssertionError, strict=True, reason="it overflows single precision")
def test_ngiva_has_a_finite_gradient_on_a_loud_recording_of_one_bin_and_few_frames():
    """It does not converge there, so its exact gradient grows with every iteration, past 1e20."""
    X = (1e15 * mixture(4, 1, 5, 10, torch.cfloat)).requires_grad_()
    NGIVA()(X).real.sum().backward()
    assert X.grad.isfinite().all()

"""Small solves that many algorithms share. They take tensors or the stand-ins of `ops.scan`."""

from torch import Tensor

from ..linalg import (
    LOADING,
    SQUARINGS,
    STEPS,
    TINY,
    diagonal,
    dot,
    identity_like,
    inverse,
    norm2,
    solve_positive,
    unfold,
)
from ..ops import matrices


def mean_diagonal(A: Tensor) -> Tensor:
    return diagonal(A).mean(-1, keepdim=True)[..., None]


def definite(packed: Tensor) -> Tensor:
    """A weighted covariance of white data, with what the data lacks made the most expensive."""
    eye, missing = identity_like(packed), ~(diagonal(packed) > 0)
    usual = mean_diagonal(packed)
    load = LOADING * usual + missing[..., None] * (packed.shape[-1] * usual) + TINY
    return unfold(packed + load * eye)


def _solve_rows(G: Tensor, B: Tensor, loading: float = LOADING) -> Tensor:
    """G⁻¹ B, where G holds the products of filter rows. A zero row gets zeros."""
    return solve_positive(G + (loading * diagonal(G) + TINY).diag_embed(), B)


def mixing_matrix(W: Tensor, WC: Tensor, loading: float = LOADING) -> Tensor:
    """A = C Wᴴ (W C Wᴴ)⁻¹, (..., mic, source), which is W⁻¹ if W is square."""
    return _solve_rows(WC @ W.mH, WC, loading).mH


def reference_gains(W: Tensor, WC: Tensor, reference: Tensor, jointly: bool = False) -> Tensor:
    """The least-squares fit of the outputs W x to the signal `reference` x, (..., source, 1).

    Each output is fitted alone, or `jointly` with the others, which gives `reference` A.
    """
    cross = dot(reference, WC)
    if jointly:
        return _solve_rows(WC @ W.mH, cross.conj()).conj()
    return cross * inverse(dot(WC, W).real)


def least_eigenvector(v: Tensor, V: Tensor) -> Tensor:
    """The generalised eigenvector with the least v V vᴴ / v C vᴴ, as a unit row, from a start v.

    v is (batch, freq, 1, mic). V is packed, (batch, freq, 2, mic, mic), and holds V and then C,
    which is left out if it is the identity.
    """
    if matrices.has_kernels(v):
        return matrices.eigenvector(v, V)
    C = unfold(V[:, :, 1]) if V.shape[2] > 1 else identity_like(v) + 0 * v  # one for each bin
    return inverse_iteration(v, V[:, :, 0], C)


def inverse_iteration(v: Tensor, packed: Tensor, C: Tensor) -> Tensor:
    """Where two eigenvalues tie, v keeps its mix of their vectors, so its gradient is bounded."""
    power = solve_positive(definite(packed), C)
    for _ in range(SQUARINGS):
        power = power * (norm2(power).sum(2, keepdim=True) + TINY**2).rsqrt()
        power = power @ power
    for _ in range(STEPS):
        v = v @ power.mH
        v = v * (norm2(v) + TINY**2).rsqrt()
    return v

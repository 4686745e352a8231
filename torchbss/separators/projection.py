"""Updates of filters from weighted covariances, on tensors or on the stand-ins of `ops.scan`."""

import torch
from torch import Tensor

from ..linalg import TINY, abs2, diagonal, dot, fold, identity_like, norm2, solve_positive, unfold
from ..ops.scan import each_bin

LOADING = 1e-6  # of a weighted covariance of white data, against rounding
SQUARINGS, STEPS = 3, 8  # of inverse iteration, which make 64 plain steps


def mean_diagonal(matrices: Tensor) -> Tensor:
    return diagonal(matrices).mean(-1, keepdim=True)[..., None]


def solve_rows(G: Tensor, B: Tensor) -> Tensor:
    """G⁻¹ B, where G holds the products of filter rows. A zero row gets zeros."""
    return solve_positive(G + (1e-6 * diagonal(G) + TINY).diag_embed(), B)


def mixing(W: Tensor, WC: Tensor) -> Tensor:
    """C Wᴴ (W C Wᴴ)⁻¹, which is W⁻¹ if W is square."""
    return solve_rows(WC @ W.mH, WC).mH


def project(V: Tensor, A: Tensor, k: int, a: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """One iterative projection: the new row k, V⁻¹a / √(aᴴV⁻¹a), and the new mixing matrix A.

    a is column k of A unless it is given.
    """
    column = A[..., k, None]
    a = column if a is None else a
    w = solve_positive(V, a).mH
    w = w * ((w @ a).real + TINY**2).rsqrt()
    response = w @ column
    column = column * response.conj() / (abs2(response) + TINY**2)
    A = A - column @ (w @ A)  # Sherman and Morrison
    return w, torch.cat([A[..., :k], column, A[..., k + 1 :]], -1)


def _definite(folded: Tensor) -> Tensor:
    """A weighted covariance of white data, with what the data lacks made the most expensive."""
    eye, missing = identity_like(folded), ~(diagonal(folded) > 0)
    usual = mean_diagonal(folded)
    load = LOADING * usual + missing[..., None] * (folded.shape[-1] * usual) + TINY
    return unfold(folded + load * eye)


def _project_rows(W: Tensor, V: Tensor, pairs: bool) -> Tensor:
    A, rows = mixing(W, W), []
    for k in range(W.shape[2]):
        leads = pairs and k % 2 == 0 and k + 1 < W.shape[2]
        w, A = project(_definite(V[:, :, k]), A, k, _best_of_pair(A, V, k) if leads else None)
        rows.append(w)
    return torch.cat(rows, 2)


def _best_of_pair(A: Tensor, V: Tensor, k: int) -> Tensor:
    """The mix of columns k and k + 1 of A that makes the next two projections jointly optimal."""
    pair = A[..., k : k + 2]
    own, other = (pair.mH @ solve_positive(_definite(V[:, :, n]), pair) for n in (k, k + 1))
    return pair @ _least_ratio(identity_like(own)[:1], fold(other), own).mH


@each_bin
def project_each(W: Tensor, V: Tensor) -> Tensor:
    """A projection for each row of W in turn, on white data. V holds their covariances, folded."""
    return _project_rows(W, V, pairs=False)


@each_bin
def project_pairs(W: Tensor, V: Tensor) -> Tensor:
    """The same, but each two rows move together, and may trade places (IP2)."""
    return _project_rows(W, V, pairs=True)


@each_bin
def steer_each(W: Tensor, V: Tensor) -> Tensor:
    """Iterative source steering: each row of a square W in turn is taken out of all the others."""
    covariances, eye = [_definite(V[:, :, n]) for n in range(W.shape[2])], identity_like(W)
    for k in range(W.shape[2]):
        w, own = W[:, :, k, None], eye[:, k, None]
        weighted = torch.cat([w @ covariance for covariance in covariances], 2)
        scale = (dot(weighted, w).real + TINY**2).rsqrt()
        W = (1 - own) * (W - dot(W, weighted) * scale * scale * w) + own * scale * w
    return W


@each_bin
def quietest(v: Tensor, V: Tensor) -> Tensor:
    """The unit row with the least v V vᴴ / v C vᴴ. V holds both, folded, unless C is I."""
    C = unfold(V[:, :, 1]) if V.shape[2] > 1 else identity_like(v) + 0 * v  # one for each bin
    return _least_ratio(v, V[:, :, 0], C)


def _least_ratio(v: Tensor, folded: Tensor, C: Tensor) -> Tensor:
    """By inverse iteration from v, in which squaring makes many steps of few.

    Where two eigenvalues tie, v keeps its mix of them, so its gradient stays bounded.
    """
    power = solve_positive(_definite(folded), C)
    for _ in range(SQUARINGS):
        power = power * (norm2(power).sum(2, keepdim=True) + TINY**2).rsqrt()
        power = power @ power
    for _ in range(STEPS):
        v = v @ power.mH
        v = v * (norm2(v) + TINY**2).rsqrt()
    return v

"""The updates of auxiliary-function IVA, from each source's weighted covariance to new filters.

All three lower Σₖ wₖᴴVₖwₖ − 2 log|det W|, where Vₖ = mean(gₖ x xᴴ) and gₖ is the prior's weight.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .._util.checks import check_filters, check_matrices
from ..linalg import (
    TINY,
    abs2,
    dot,
    identity_like,
    inverse,
    inverse_root,
    pack_hermitian,
    precise,
    solve_positive,
    unit,
    whitening,
)
from ..ops import matrices
from .solves import definite, inverse_iteration, mean_diagonal, mixing_matrix


def ip_update(W: Tensor, V: Tensor, C: Tensor | None = None) -> Tensor:
    """Iterative projection (Ono, 2011). For each source k in turn, with a its column of W⁻¹:

        wₖ ← Vₖ⁻¹a / √(aᴴVₖ⁻¹a)

    Args:
        W: Filters, (batch, freq, source, mic).
        V: Weighted covariances, (batch, freq, source, mic, mic).
        C: The plain covariance, (batch, freq, mic, mic), if there are fewer sources than mics.
            Rows for a background that does not correlate with the sources then make W square, as
            in OverIVA (Scheibler and Ono, 2019). They are set once, before the first source.
    """
    return _whitened(white_ip, W, V, C)


def ip2_update(W: Tensor, V: Tensor, C: Tensor | None = None) -> Tensor:
    """Iterative projection of sources 0 and 1 together, then 2 and 3, and so on (Ono, 2012).

    With P the pair's columns of W⁻¹ and Uₖ = PᴴVₖ⁻¹P, the first is projected with a = P h, for the
    h with the greatest hᴴU₀h / hᴴU₁h. The two may trade places. The arguments are `ip_update`'s.
    """
    return _whitened(white_ip2, W, V, C)


def iss_update(W: Tensor, V: Tensor) -> Tensor:
    """Iterative source steering (Scheibler and Ono, 2020). For each source k in turn:

        wₙ ← wₙ − wₖ (wₖᴴVₙwₙ) / (wₖᴴVₙwₖ)  for n ≠ k,        wₖ ← wₖ / √(wₖᴴVₖwₖ)

    W is square, (batch, freq, mic, mic), and V is (batch, freq, mic, mic, mic).
    """
    return _whitened(white_iss, W, V, None)


def _whitened(update: Callable, W: Tensor, V: Tensor, C: Tensor | None) -> Tensor:
    """An update is the same in any coordinates. In white ones, single precision is enough."""
    V = check_matrices(V, "V", "batch", "freq", "source")
    batch, bins, sources, mics, _ = V.shape
    W, dtype, V = check_filters(W, batch, bins, mics), V.dtype, precise(V)
    if W.shape[2] != sources or sources > mics:
        raise ValueError(f"W has {W.shape[2]} sources of {mics} mics, and V has {sources}")
    if C is None and sources < mics:
        raise ValueError("fewer sources than mics need ip_update or ip2_update, with C")
    gains = inverse_root(mean_diagonal(V.detach()))  # They only scale each source's new filter.
    V = V * gains**2
    if C is not None and check_matrices(C, "C", "batch", "freq").shape != V[:, :, 0].shape:
        raise ValueError(f"C has shape {tuple(C.shape)}, but V has {tuple(V.shape)}")
    C = V.detach().mean(2) if C is None else precise(C)
    L, D = whitening(C * inverse(mean_diagonal(C)), dtype)
    white = pack_hermitian(D[:, :, None] @ V @ D.mH[:, :, None]).to(dtype.to_real())
    rows = unit(W.to(L.dtype) @ L)
    # Any W may be ill-conditioned here, so its inverse is taken before the precision drops.
    A = () if update is white_iss else (mixing_matrix(rows, rows, loading=0).to(dtype),)
    new = update(rows.to(dtype), white, *A)
    return (gains[..., 0] * new.to(D.dtype) @ D).to(dtype)


# The same on white data with packed covariances, as `Mixture` gives them.


def white_ip(W: Tensor, V: Tensor, A: Tensor | None = None, *, pairs: bool = False) -> Tensor:
    if matrices.has_kernels(W):
        return matrices.projected(W, V, A, pairs)
    A, rows = mixing_matrix(W, W) if A is None else A, []
    for k in range(W.shape[2]):
        leads = pairs and k % 2 == 0 and k + 1 < W.shape[2]
        w, A = project(definite(V[:, :, k]), A, k, _best_of_pair(A, V, k) if leads else None)
        rows.append(w)
    return torch.cat(rows, 2)


white_ip2 = partial(white_ip, pairs=True)


def white_iss(W: Tensor, V: Tensor) -> Tensor:
    if matrices.has_kernels(W):
        return matrices.steered(W, V)
    covariances, eye = definite(V), identity_like(W)
    for k in range(W.shape[2]):
        w, own = W[:, :, k, None], eye[:, k, None]
        weighted = (w[:, :, None] @ covariances)[:, :, :, 0]
        scale = (dot(weighted, w).real + TINY**2).rsqrt()
        W = (1 - own) * (W - dot(W, weighted) * scale * scale * w) + own * scale * w
    return W


def project(V: Tensor, A: Tensor, k: int, a: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """One iterative projection: the new row k, and the new mixing matrix A.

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


def _best_of_pair(A: Tensor, V: Tensor, k: int) -> Tensor:
    """The mix of columns k and k + 1 of A that makes the next two projections jointly optimal."""
    pair = A[..., k : k + 2]
    own, other = (pair.mH @ solve_positive(definite(V[:, :, n]), pair) for n in (k, k + 1))
    return pair @ inverse_iteration(identity_like(own)[:1], pack_hermitian(other), own).mH

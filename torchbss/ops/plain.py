"""The passes over the data in plain torch. This is the definition that the kernels must match.

x is (batch, freq, mic, frame), with zeros for padding. `Passes` says what each one computes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._util.axes import window
from .._util.branches import decline_graph
from .._util.eager import tracked
from ..linalg import abs2, diagonal, pack_hermitian, precise

ROUNDING = {4: 1e-6, 8: 1e-10}  # the loading of `regress`, by the bytes of a real number


def power_law(power: Tensor, coefficients: Tensor) -> Tensor:
    """The weight (α + β power)^-γ, for the coefficients (α, β, γ)."""
    offset, slope, exponent = (coefficients[..., k] for k in range(3))
    return torch.addcmul(offset, slope, power) ** -exponent


def _recomputed(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Keep none of a function's data-sized intermediates for the backward pass."""

    def call(*inputs: Any) -> Tensor:
        if tracked(*inputs):
            return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)
        return function(*inputs)

    return call


@_recomputed
def covariance(x: Tensor) -> Tensor:
    x = precise(x)
    return x @ x.mH


def covariances(weight: Tensor, x: Tensor) -> Tensor:
    gram = _recomputed(lambda g, x: pack_hermitian((g * x) @ x.mH))
    return torch.stack([gram(g, x) for g in weight.split(1, 2)], 2)


@_recomputed
def energy(x: Tensor) -> Tensor:
    return abs2(x).sum(2, keepdim=True)


project = torch.matmul


@_recomputed
def power(W: Tensor, pooled: bool, x: Tensor) -> Tensor:
    return abs2(W @ x).sum(1, keepdim=True) if pooled else abs2(W @ x)


def forms(H: Tensor, pooled: bool, x: Tensor) -> Tensor:
    form = _recomputed(lambda h, x: ((h @ x) * x.conj()).real.sum(2))
    found = torch.stack([form(h, x) for h in H.unbind(2)], 2)
    return found.sum(1, keepdim=True) if pooled else found


@_recomputed
def moment(W: Tensor, weight: Tensor, x: Tensor) -> Tensor:
    return (weight * (W @ x)) @ x.mH


@_recomputed
def power_law_moment(W: Tensor, coefficients: Tensor, x: Tensor) -> Tensor:
    y = W @ x
    return (power_law(abs2(y).sum(1, keepdim=True), coefficients) * y) @ x.mH


def stack(x: Tensor, lags: Sequence[int]) -> Tensor:
    """x(t − lag) for each lag, one under the other, with zeros before the first frame."""
    by_bin = _delayed(x.permute(0, 2, 3, 1), 2, lags)  # The kernels read bins innermost.
    return torch.cat(by_bin, 1).permute(0, 3, 1, 2)


def _delayed(x: Tensor, dim: int, lags: Sequence[int]) -> list[Tensor]:
    longest, frames = max(lags), x.shape[dim]
    padded = window(x, dim, -longest, frames + longest).contiguous()
    return [padded.narrow(dim, longest - lag, frames) for lag in lags]


@_recomputed
def project_past(W: Tensor, lags: Sequence[int], x: Tensor) -> Tensor:
    """It leaves echoes in the padding."""
    pairs = zip(W.split(x.shape[2], 3), _delayed(x, 3, lags), strict=True)
    return sum(w @ earlier for w, earlier in pairs)  # type: ignore[return-value]


@_recomputed
def regress(weight: Tensor, ridge: Tensor, lags: Sequence[int], _: None, x: Tensor) -> Tensor:
    """The weight must be zero in the padding."""
    past = torch.cat(_delayed(x, 3, lags), 2)
    weighted = (weight * past).mH
    return ridge_solve(past @ weighted, x @ weighted, ridge)


def ridge_solve(R: Tensor, B: Tensor, ridge: Tensor) -> Tensor:
    """The solve of `regress`. Only R's lower triangle is read."""
    decline_graph()  # Some of the libraries behind these solves wait for the device.
    rounding = ROUNDING[ridge.itemsize] * diagonal(R).detach()
    raised = precise(R) + (rounding + ridge + (rounding + ridge == 0)).diag_embed()
    L = torch.linalg.cholesky_ex(raised)[0]
    half = torch.linalg.solve_triangular(L.mH, B.to(L.dtype), upper=True, left=False)
    W = torch.linalg.solve_triangular(L, half, upper=False, left=False)
    pull = rounding[..., None, :] * W.sum(-2, keepdim=True)
    moved = torch.linalg.solve_triangular(L.mH, pull, upper=True, left=False).detach()
    return torch.cat([W, moved], -2).to(R.dtype)

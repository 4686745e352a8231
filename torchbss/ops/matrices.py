"""Small matrices of any size in one kernel, which loops, with derivatives in closed form."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .. import linalg
from .._util.checks import MAX_MICS, check_choice
from .._util.eager import tracing, tracked, watched
from .backends import for_loops
from .fusion import fused
from .library import LIBRARY, define, first_order_only, kernels_of

UPDATES = "eigenvector", "projected", "steered"


def cholesky(C: Tensor, floor: Tensor) -> tuple[Tensor, Tensor]:
    """L and D for Hermitian C, as `linalg.cholesky` defines them. `floor` has no gradient."""
    backend = _backend(C)
    if backend == "torch" or C.dtype != torch.complex128 or tracing():
        return linalg.cholesky(C, floor)
    return (_cholesky if tracked(C) or watched() else _factor)(C, floor.detach(), backend)


def has_kernels(W: Tensor) -> bool:
    """Whether the next three take such rows."""
    return W.dtype == torch.complex64 and _backend(W) != "torch"


def eigenvector(v: Tensor, V: Tensor) -> Tensor:
    """As `functional.solves.least_eigenvector`."""
    return _updated("eigenvector", v, V)


def projected(W: Tensor, V: Tensor, A: Tensor | None, pairs: bool) -> Tensor:
    """As `functional.updates.white_ip`."""
    return _updated("projected", W if A is None else A.mH, V, pairs, A is not None)


def steered(W: Tensor, V: Tensor) -> Tensor:
    """As `functional.updates.white_iss`."""
    return _updated("steered", W, V)


def _updated(kernel: str, W: Tensor, V: Tensor, *flags: bool) -> Tensor:
    if V.shape[:2] != W.shape[:2] or V.dtype != torch.float32:
        V = V.expand(*W.shape[:2], -1, -1, -1).float()
    # On short inputs an operator costs more than its kernel, so use it only if need be.
    run: Callable = _rows if watched() else _Updated.apply if tracked(W, V) else _update
    return run(kernel, _backend(W), W, V, None, [*flags])[0]


def _backend(like: Tensor) -> str:
    fits = 0 < like.shape[-1] <= MAX_MICS and like.numel() > 0
    return for_loops(like) if fits else "torch"


def _factors(C: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return C.new_empty(C.shape), C.new_empty(C.shape)


def _factor(C: Tensor, floor: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    (L, D), size = _factors(C), C.shape[-1]
    floor = floor.expand(C.shape[:-1]).double().contiguous().view(-1, size)
    matrices = (M.view(-1, size, size) for M in (C.resolve_conj().contiguous(), L, D))
    kernels_of(backend, __package__).cholesky(floor, *matrices)
    return L, D


def _factor_back(ctx: Any, dL: Tensor, dD: Tensor) -> tuple[Tensor | None, ...]:
    given = (M.reshape(len(M), -1, *M.shape[-2:]) for M in (*ctx.saved_tensors, dL, dD))
    return _factor_gradient(*given).view(dL.shape), None, None


@fused(C="freq mic mic", D="freq mic mic", dL="freq mic mic", dD="freq mic mic")
def _factor_gradient(C: Tensor, D: Tensor, dL: Tensor, dD: Tensor) -> Tensor:
    """L = tril(C Dᴴ), and D changes by −Φ(D δC Dᴴ) D, where Φ is tril with half the diagonal."""
    P = (dD + dL.tril().mH @ C) @ D.mH
    dC = (dL.tril() - D.mH @ ((P.tril() + P.tril(-1)) / 2)) @ D
    return (dC + dC.mH) / 2


def _keep_factors(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.save_for_backward(inputs[0], output[1])


def _new_rows(_: str, __: str, W: Tensor, V: Tensor, grad: Tensor | None, ___: list) -> tuple:
    """The result; or given its gradient, those of W and V."""
    return W.new_empty(W.shape), V.new_empty(0 if grad is None else V.shape)


def _update(
    name: str, backend: str, W: Tensor, V: Tensor, grad: Tensor | None, flags: list[bool]
) -> tuple:
    out, dV = _new_rows(name, backend, W, V, grad, flags)
    given = (t if t is None else t.resolve_conj().contiguous() for t in (W, V, grad))
    kernel = getattr(kernels_of(backend, __package__), check_choice(name, "kernel", UPDATES))
    kernel(*given, out, None if grad is None else dV, *flags)
    return out, dV


def _keep_inputs(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.save_for_backward(*inputs[2:4])
    ctx.names, ctx.flags = inputs[:2], inputs[5]


def _update_back(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    first_order_only()
    run: Callable = _rows if watched() else _update
    return None, None, *run(*ctx.names, *ctx.saved_tensors, grad, ctx.flags), None, None


class _Updated(Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple:
        _keep_inputs(ctx, inputs, ())
        return _update(*inputs)

    backward = staticmethod(_update_back)


_cholesky = define(
    "cholesky(Tensor C, Tensor floor, str backend) -> (Tensor, Tensor)", _factor, _factors
)
_rows = define(
    "new_rows(str kernel, str backend, Tensor W, Tensor V, Tensor? grad, bool[] flags)"
    " -> (Tensor, Tensor)",
    _update,
    _new_rows,
)
torch.library.register_autograd(_cholesky, _factor_back, setup_context=_keep_factors, lib=LIBRARY)
torch.library.register_autograd(_rows, _update_back, setup_context=_keep_inputs, lib=LIBRARY)


@fused(rows="freq source mic", M="freq mic mic")
def product(rows: Tensor, M: Tensor) -> Tensor:
    """In the precision of M."""
    return rows.to(M.dtype) @ M

"""The derivative of each pass, which is other passes, for any device."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from ..linalg import diagonal, unfold
from .fusion import fused
from .library import FIELDS, LIBRARY, OPERATORS, Launcher, first_order_only
from .plain import power_law

Gradients = Sequence[Tensor | None]
Wants = Sequence[bool]


def _pack(launcher: Launcher, wants: Wants, dZ: Tensor) -> Gradients:
    return (launcher.unpack(dZ),)


def _unpack(launcher: Launcher, wants: Wants, dX: Tensor) -> Gradients:
    return (launcher.pack(dX),)


# The passes below add the gradient of Z to `dZ`, if it is wanted, and return the others.


def _covariance(launcher: Launcher, wants: Wants, dZ: Tensor, Q: Tensor, Z: Tensor) -> Gradients:
    launcher.project_add((Q + Q.mH).to(torch.complex64), Z, dZ)
    return ()


def _project(
    launcher: Launcher, wants: Wants, dZ: Tensor | None, dY: Tensor, W: Tensor, Z: Tensor
) -> Gradients:
    dW = launcher.correlate(dY, Z).to(torch.complex64) if wants[0] else None
    if dZ is dY:  # see `Chained.backward`
        launcher.project_(W.mH, dY)
    elif dZ is not None:
        launcher.project_add(W.mH, dY, dZ)
    return (dW,)


@fused(packed="freq source mic mic")
def _unfolded(packed: Tensor) -> Tensor:
    """Twice the gradient of Hermitian matrices, from that of their packed form."""
    return unfold(packed + diagonal(packed).diag_embed())


def _covariances(
    launcher: Launcher, wants: Wants, dZ: Tensor | None, packed: Tensor, g: Tensor, Z: Tensor
) -> Gradients:
    H = _unfolded(packed)
    if launcher.backend == "numba" and dZ is not None and wants[0] and g.shape[2] <= 2:
        return (launcher.covariances_adjoint(H, g, Z, dZ) / 2,)  # It is slower for more rows.
    if dZ is not None:
        launcher.spread_forms(H, g, Z, dZ)
    return (launcher.forms(H / 2, g.shape[1] == 1, Z) if wants[0] else None,)


def _forms(
    launcher: Launcher, wants: Wants, dZ: Tensor | None, dr: Tensor, H: Tensor, _: bool, Z: Tensor
) -> Gradients:
    if dZ is not None:
        launcher.spread_forms(2 * H, dr, Z, dZ)
    return unfold(launcher.covariances(dr, Z)) if wants[0] else None, None


def _energy(launcher: Launcher, wants: Wants, dZ: Tensor, dr: Tensor, Z: Tensor) -> Gradients:
    launcher.spread_forms(2 * launcher.identity(Z)[:, :, None], dr, Z, dZ)
    return ()


def _project_past(
    launcher: Launcher,
    wants: Wants,
    dZ: Tensor | None,
    dY: Tensor,
    W: Tensor,
    lags: list,
    Z: Tensor,
) -> Gradients:
    if dZ is not None:
        dZ += _project_ahead(launcher, W, lags, dY)
    return launcher.correlate_past(dY, lags, Z) if wants[0] else None, None


def _project_ahead(launcher: Launcher, W: Tensor, lags: list[int], Y: Tensor) -> Tensor:
    """The adjoint of `project_past`: Σ Wₗᴴ y(t + lag)."""
    rows = W.unflatten(3, (len(lags), -1)).permute(0, 1, 4, 3, 2).flatten(3).conj_physical()
    return launcher.project_past(rows, [-lag for lag in lags], Y)


def _regress(
    launcher: Launcher, wants: Wants, dZ: Tensor | None, dW: Tensor, *kept: Any
) -> Gradients:
    """With e = x − W x̄ and Q = dW R⁻¹, the loss changes as Re Σ g e ⊙ conj(Q x̄) does."""
    g, ridge, lags, _, Z, W = kept
    W, Q = W[:, :, :-1], launcher.regress(g, ridge, lags, dW[:, :, :-1], Z)[:, :, :-1]
    eye = launcher.identity(Z)
    rows = torch.cat([torch.cat([eye, -W], 3), torch.cat([0 * eye, Q], 3)], 2)
    both = launcher.project_past(rows, [0, *lags], Z)  # e above Q x̄
    swap = launcher.identity(both)[:1, :1].roll(eye.shape[2], 2).expand(*eye.shape[:2], -1, -1)
    if dZ is not None:
        weighted = launcher.zeros_like(both)
        launcher.spread_forms(swap[:, :, None], g, both, weighted)
        dZ += _project_ahead(launcher, rows, [0, *lags], weighted)
    dg = launcher.forms(swap[:, :, None] / 2, g.shape[1] == 1, both) if wants[0] else None
    return dg, -(W * Q.conj()).real.sum(2), None, None


class Term(NamedTuple):
    """Says that the loss changes as Re Σ weight ⊙ W x ⊙ conj(other x) does."""

    weight: Tensor
    other: Tensor | None  # None: W itself


def _power(
    launcher: Launcher, wants: Wants, dZ: Tensor | None, dr: Tensor, W: Tensor, _: bool, Z: Tensor
) -> Gradients:
    return _through(launcher, wants, dZ, [Term(dr, None)], W, Z), None


def _moment(
    launcher: Launcher, wants: Wants, dZ: Tensor | None, Q: Tensor, W: Tensor, g: Tensor, Z: Tensor
) -> Gradients:
    dg = launcher.cross_power(W, Q, g.shape[1] == 1, Z) if wants[1] else None
    return _through(launcher, wants, dZ, [Term(g, Q)], W, Z), dg


def _power_law_moment(
    launcher: Launcher,
    wants: Wants,
    dZ: Tensor | None,
    Q: Tensor,
    W: Tensor,
    coeffs: Tensor,
    Z: Tensor,
) -> Gradients:
    if launcher.backend == "numba" and not wants[1]:  # All that follows, in half the time.
        return launcher.power_law_adjoint(Q, W, coeffs, Z, dZ), None
    r, dg = launcher.power(W, True, Z), launcher.cross_power(W, Q, True, Z)
    with torch.enable_grad():
        inputs = r.requires_grad_(), coeffs.detach().requires_grad_(wants[1])
        g = power_law(*inputs)
    dr, *d_coeffs = torch.autograd.grad(g, inputs[: 1 + wants[1]], dg)
    dW = _through(launcher, wants, dZ, [Term(g.detach(), Q), Term(dr, None)], W, Z)
    return dW, d_coeffs[0] if d_coeffs else None


def _through(
    launcher: Launcher, wants: Wants, dZ: Tensor | None, terms: list[Term], W: Tensor, Z: Tensor
) -> Tensor | None:
    """The gradient of W.

    The term Σ g ⊙ W x ⊙ conj(Q x) adds Σ (g ⊙ Q x) xᴴ to it, and Wᴴ (g ⊙ Q x) + Qᴴ (g ⊙ W x) to dx.
    """
    through_W = [(W, 2 * g, W) if Q is None else (W, g, Q) for g, Q in terms]
    through_Q = [(Q, g, W) for g, Q in terms if Q is not None]
    if dZ is not None:
        A, weight, right = _stacked(through_W + through_Q)
        launcher.spread(A, weight, right, Z, dZ)
    if not wants[0]:
        return None
    _, weight, right = _stacked(through_W)
    return launcher.moment(right, weight, Z).unflatten(2, (len(terms), -1)).sum(2)


def _stacked(triples: list[tuple[Tensor, Tensor, Tensor]]) -> list[Tensor]:
    """Join them by rows, so that one pass over the data serves all."""
    return [torch.cat(column, dim=2) for column in zip(*triples, strict=True)]


LINEAR: dict[str, Callable] = {"pack": _pack, "unpack": _unpack}  # These need no inputs kept.
ADDING: dict[str, Callable] = {
    "covariance": _covariance,
    "project": _project,
    "covariances": _covariances,
    "forms": _forms,
    "energy": _energy,
    "project_past": _project_past,
    "regress": _regress,
    "power": _power,
    "moment": _moment,
    "power_law_moment": _power_law_moment,
}


def _keep(name: str, ctx: Any, inputs: Sequence[Any], output: Any = None) -> None:
    kept = inputs[:FIELDS] if name in LINEAR else inputs
    kept = [*kept, output] if name == "regress" else kept
    ctx.plain = [None if isinstance(value, Tensor) else value for value in kept]
    ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in kept))


def _backward(name: str, ctx: Any, grad: Tensor, dZ: Tensor | None = None) -> Gradients:
    first_order_only()
    kept = [p if t is None else t for p, t in zip(ctx.plain, ctx.saved_tensors, strict=True)]
    launcher, inputs = Launcher(*kept[:FIELDS]), kept[FIELDS:]
    wants = ctx.needs_input_grad[FIELDS:]
    if name in LINEAR:
        return *[None] * FIELDS, *LINEAR[name](launcher, wants, grad, *inputs)
    data = len(inputs) - 1 - (name == "regress")
    if wants[data] and dZ is None:
        dZ = launcher.zeros_like(inputs[data])
    return *[None] * FIELDS, *ADDING[name](launcher, wants, dZ, grad, *inputs), dZ


for _name in LINEAR | ADDING:
    torch.library.register_autograd(
        OPERATORS[_name],
        partial(_backward, _name),
        setup_context=partial(_keep, _name),
        lib=LIBRARY,
    )


def _refuse(*_: Any) -> None:
    raise RuntimeError("OGIVE was exported without gradients: give the example input requires_grad")


torch.library.register_autograd(OPERATORS["ogive_steps"], _refuse, lib=LIBRARY)


class Chained(Function):
    """An operator, named by the last argument, that hands Z on for the next one to use.

    The gradient of Z then travels back along that chain as one buffer that each pass adds to,
    where autograd would allocate and sum one per iteration.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        *inputs, ctx.name_of_pass = arguments
        result = getattr(Launcher(*inputs[:FIELDS]), ctx.name_of_pass)(*inputs[FIELDS:])
        _keep(ctx.name_of_pass, ctx, inputs, result)
        ctx.set_materialize_grads(False)
        ctx.data_shape = inputs[-1].shape
        return result, inputs[-1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, dZ: Tensor | None) -> Gradients:
        if grad is None:
            return *[None] * (len(ctx.needs_input_grad) - 2), dZ, None
        dZ = None if dZ is None else dZ.contiguous()
        if dZ is None and ctx.name_of_pass == "project" and grad.shape == ctx.data_shape:
            # Only passes read a projection, so its gradient is a buffer that they made.
            dZ = grad = grad.contiguous()
        return *_backward(ctx.name_of_pass, ctx, grad, dZ), None

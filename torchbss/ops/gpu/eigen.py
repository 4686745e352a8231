"""`functional.solves.least_eigenvector` on tiles, and its derivative.

P = A⁻¹C is squared a few times and then applied to v a few times. The result is normalised, so the
scales on the way have no gradient.
"""

import triton
import triton.language as tl

from ... import linalg
from .kernels import Tensor
from .registers import inner, load, scale, store
from .tiles import (
    TINY,
    Tile,
    adjoint,
    conj,
    folded,
    minus,
    places,
    plus,
    product,
    solved_definite,
    solved_definite_back,
    summed,
    times,
    total,
    unfolded,
)

SQUARINGS, STEPS = tl.constexpr(linalg.SQUARINGS), tl.constexpr(linalg.STEPS)


@triton.jit(do_not_specialize=["count", "size", "matrices"])
def eigenvector(
    start: Tensor, V: Tensor, grad: Tensor, out: Tensor, dV: Tensor,
    count: Tensor, size: Tensor, matrices: Tensor, GROUP: tl.constexpr, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Writes v to `out`. Given v's `grad`, it writes the start's there, and V's to dV."""
    g, i, j = places(GROUP, SIZE)
    own, along = tl.minimum(g, count - 1), (g < count) & (j < size)
    first = own * matrices * size * size
    C = unfolded(V + first + size * size, i, j, size, matrices > 1)
    C = tl.where((matrices == 1) & (i == j) & (i < size), 1, C[0]), C[1]
    P = solved_definite(unfolded(V + first, i, j, size, size > 0), C, i, j, size)
    v = load(start + own * size + j, j < size)
    if grad is None:
        store(out + g * size + j, iterated(v, P, i, j, size), along)
    else:
        dv, dP = iterated_back(v, P, load(grad + own * size + j, j < size), i, j, size)
        store(out + g * size + j, dv, along)
        A = unfolded(V + first, i, j, size, size > 0)  # again, to spare registers
        dA, dC = solved_definite_back(A, P, dP, i, j, size)
        target, inside = dV + first + i * size + j, along & (i < size)
        tl.store(target, folded(dA, i, j), inside)
        tl.store(target + size * size, folded(dC, i, j), inside & (matrices > 1))


@triton.jit
def iterated(v: Tile, P: Tile, i: Tensor, j: Tensor, size: Tensor) -> Tile:
    """The eigenvector as a unit row, from the row v."""
    return _stepped(v, _squared(P, SQUARINGS, i, j, size), STEPS)[1]


@triton.jit
def iterated_back(v: Tile, P: Tile, dv: Tile, i: Tensor, j: Tensor, size: Tensor) -> tl.tuple:
    """The gradients of v and P. Each step starts afresh, which keeps the code short to compile."""
    power = _squared(P, SQUARINGS, i, j, size)
    dP = tl.zeros_like(P[0]), tl.zeros_like(P[0])
    for undone in range(STEPS):
        before, after, factor = _stepped(v, power, STEPS - undone)
        along = tl.where(undone == 0, total(inner(dv, after)), 0)
        column = adjoint(scale(factor, minus(dv, scale(along, after))))
        dP, dv = plus(dP, times(column, before)), summed(times(conj(column), power), 1)
    for undone in range(SQUARINGS):
        Q = _squared(P, SQUARINGS - 1 - undone, i, j, size)
        gain = _inverse_norm(Q)
        Q, dP = adjoint(scale(gain, Q)), scale(gain, dP)
        dP = plus(product(dP, Q, i, j, size), product(Q, dP, i, j, size))
    return dv, dP


@triton.jit
def _stepped(v: Tile, power: Tile, count: Tensor) -> tl.tuple:
    """The row before and after the last of so many steps, and the gain that normalised it."""
    before, gain = v, total(v[0])
    for _ in range(count):
        before, v = v, adjoint(summed(times(power, conj(v)), 2))
        gain = _inverse_norm(v)
        v = scale(gain, v)
    return before, v, gain


@triton.jit
def _inverse_norm(A: Tile) -> Tensor:
    return tl.rsqrt(total(inner(A, A)) + TINY * TINY)


@triton.jit
def _squared(P: Tile, count: Tensor, i: Tensor, j: Tensor, size: Tensor) -> Tile:
    for _ in range(count):
        P = scale(_inverse_norm(P), P)
        P = product(P, P, i, j, size)
    return P

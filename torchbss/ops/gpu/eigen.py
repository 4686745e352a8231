"""`functional.solves.least_eigenvector` on tiles, and its derivative.

With A and C the unfolded matrices, P = A⁻¹C is squared a few times and then applied to v a few
times. The result is normalised, so the scales on the way have no gradient.
"""

import triton
import triton.language as tl

from .kernels import Tensor
from .registers import load, scale, store
from .tiles import Tile, adjoint, conj, minus, places, plus, product, solved, summed, times, total


@triton.jit(do_not_specialize=["count", "size", "matrices"])
def eigenvector(
    start: Tensor, V: Tensor, grad: Tensor, out: Tensor, dV: Tensor,
    count: Tensor, size: Tensor, matrices: Tensor,
    LOADING: tl.constexpr, TINY: tl.constexpr, SQUARINGS: tl.constexpr, STEPS: tl.constexpr,
    GROUP: tl.constexpr, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Writes v to `out`. Given v's `grad`, it writes the start's there, and V's to dV."""
    g, i, j = places(GROUP, SIZE)
    own, along = tl.minimum(g, count - 1), (g < count) & (j < size)
    first = own * matrices * size * size
    C = _unfolded(V + first + size * size, i, j, size, matrices > 1)
    C = tl.where((matrices == 1) & (i == j) & (i < size), 1, C[0]), C[1]
    P = solved(_definite(V + first, i, j, size, LOADING, TINY)[0], C, i, j, size)
    power = _squared(P, SQUARINGS, i, j, size, TINY)
    rows, gains = (load(start + own * size + j, j < size),), ()
    for step in tl.static_range(STEPS):
        v = adjoint(summed(times(power, conj(rows[step])), 2))
        gains += (_inverse_norm(v, TINY),)
        rows += (scale(gains[step], v),)
    v = rows[STEPS]
    if grad is None:
        store(out + g * size + j, v, along)
    else:
        dv = load(grad + own * size + j, j < size)
        dv = minus(dv, scale(total(dv[0] * v[0] + dv[1] * v[1]), v))
        dP = tl.zeros_like(P[0]), tl.zeros_like(P[0])
        for step in tl.static_range(STEPS - 1, -1, -1):
            column = adjoint(scale(gains[step], dv))
            dP, dv = plus(dP, times(column, rows[step])), summed(times(conj(column), power), 1)
        store(out + g * size + j, dv, along)
        for undone in range(SQUARINGS):
            Q = _squared(P, SQUARINGS - 1 - undone, i, j, size, TINY)
            gain = _inverse_norm(Q, TINY)
            Q, dP = adjoint(scale(gain, Q)), scale(gain, dP)
            dP = plus(product(dP, Q, i, j, size), product(Q, dP, i, j, size))
        A, slope = _definite(V + first, i, j, size, LOADING, TINY)
        dC = solved(A, dP, i, j, size)
        dA = -_folded(product(dC, adjoint(P), i, j, size), i, j)
        dA += tl.where(i == j, total(slope * dA), 0)
        target, inside = dV + first + i * size + j, along & (i < size)
        tl.store(target, dA, inside)
        tl.store(target + size * size, _folded(dC, i, j), inside & (matrices > 1))


@triton.jit
def _unfolded(packed: Tensor, i: Tensor, j: Tensor, size: Tensor, there: Tensor) -> Tile:
    inside, low, high = (i < size) & (j < size) & there, tl.minimum(i, j), tl.maximum(i, j)
    im = tl.load(packed + low * size + high, inside & (i != j), other=0)
    return tl.load(packed + high * size + low, inside, other=0), tl.where(i < j, im, -im)


@triton.jit
def _folded(dH: Tile, i: Tensor, j: Tensor) -> Tensor:
    """The adjoint of `_unfolded`."""
    both = plus(dH, adjoint(dH))
    return tl.where(i == j, dH[0], tl.where(i > j, both[0], both[1]))


@triton.jit
def _definite(
    packed: Tensor, i: Tensor, j: Tensor, size: Tensor, LOADING: tl.constexpr, TINY: tl.constexpr
) -> tl.tuple:
    """As `functional.solves.definite`, and how its diagonal rises with the trace."""
    A, diagonal = _unfolded(packed, i, j, size, size > 0), (i == j) & (i < size)
    slope = tl.where(diagonal, LOADING / size + tl.where(A[0] > 0, 0.0, 1.0), 0)
    trace = total(tl.where(diagonal, A[0], 0))
    return (A[0] + tl.where(diagonal, slope * trace + TINY, 0), A[1]), slope


@triton.jit
def _inverse_norm(A: Tile, TINY: tl.constexpr) -> Tensor:
    return tl.rsqrt(total(A[0] * A[0] + A[1] * A[1]) + TINY * TINY)


@triton.jit
def _squared(
    P: Tile, count: Tensor, i: Tensor, j: Tensor, size: Tensor, TINY: tl.constexpr
) -> Tile:
    for _ in range(count):
        P = scale(_inverse_norm(P, TINY), P)
        P = product(P, P, i, j, size)
    return P

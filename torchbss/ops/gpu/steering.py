"""`functional.updates.white_iss` on tiles, and its derivative.

Source k steers with its filter w. Row n of U is w Vₙ, and the columns s and c have the entries
sₙ = (uₙ wᴴ)^-½ and cₙ = sₙ² wₙ uₙᴴ. Then wₙ becomes wₙ − cₙ w, but w itself becomes sₖ w.
"""

import triton
import triton.language as tl

from .kernels import Tensor
from .registers import inner, load, scale, store
from .tiles import (
    TINY,
    Tile,
    adjoint,
    conj,
    definite,
    definite_back,
    either,
    folded,
    line,
    minus,
    places,
    plus,
    summed,
    times,
    unfolded,
)

kernel = triton.jit(do_not_specialize=["count", "size"])


@kernel
def steering(
    start: Tensor, V: Tensor, out: Tensor, path: Tensor,
    count: Tensor, size: Tensor, GROUP: tl.constexpr, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """From the filters at `start` to new ones. `path` gets them as they are before each source."""
    g, i, j = places(GROUP, SIZE)
    first, inside = tl.minimum(g, count - 1) * size, (i < size) & (j < size)
    W = load(start + (first + i) * size + j, inside)
    for k in range(size):
        if path is not None:
            store(path + ((first + k) * size + i) * size + j, W, inside & (g < count))
        w, _, s, c = _terms(W, V + first * size * size, k, i, j, size)
        W = either(i == k, scale(s, W), minus(W, times(c, w)))
    store(out + (first + i) * size + j, W, inside & (g < count))


@kernel
def steering_back(
    V: Tensor, path: Tensor, grad: Tensor, out: Tensor, dV: Tensor,
    count: Tensor, size: Tensor, GROUP: tl.constexpr, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """From the new filters' `grad` to the start's, in `out`, and to V's."""
    g, i, j = places(GROUP, SIZE)
    first, inside = tl.minimum(g, count - 1) * size, (i < size) & (j < size)
    dW = load(grad + (first + i) * size + j, inside)
    for done in range(size):
        k = size - 1 - done
        W = load(path + ((first + k) * size + i) * size + j, inside)
        w, U, s, c = _terms(W, V + first * size * size, k, i, j, size)
        along = scale(s, scale(s, summed(times(dW, conj(w)), 2)))
        d_cost = tl.where(i == k, -0.5 * s * along[0], inner(along, c))
        along = tl.where(i == k, 0, along[0]), tl.where(i == k, 0, along[1])
        dU = minus(scale(d_cost, w), times(conj(along), W))
        factor = tl.where(i == k, s, -c[0]), tl.where(i == k, 0, c[1])
        dw = summed(plus(times(factor, dW), scale(d_cost, U)), 1)
        dW = minus(dW, times(along, U))
        for n in range(size):
            H = unfolded(V + (first + n) * size * size, i, j, size, size > 0)
            du = line(dU, i == n, 1)
            dw = plus(dw, _times(du, definite(H, i, j, size)))
            dH = folded(definite_back(H, times(adjoint(w), du), i, j, size), i, j)
            target, written = dV + ((first + n) * size + i) * size + j, inside & (g < count)
            dH += tl.load(target, written & (done > 0), other=0)
            tl.debug_barrier()  # Threads that hold the same entry must all have read it.
            tl.store(target, dH, written)
        tl.debug_barrier()
        dW = either(i == k, dw, dW)
    store(out + (first + i) * size + j, dW, inside & (g < count))


@triton.jit
def _times(row: Tile, A: Tile) -> Tile:
    return summed(times(adjoint(conj(row)), A), 1)


@triton.jit
def _terms(W: Tile, V: Tensor, k: Tensor, i: Tensor, j: Tensor, size: Tensor) -> tl.tuple:
    """w, U, s and c."""
    w, U = line(W, i == k, 1), (tl.zeros_like(W[0]), tl.zeros_like(W[0]))
    for n in range(size):
        H = definite(unfolded(V + n * size * size, i, j, size, size > 0), i, j, size)
        U = either(i == n, _times(w, H), U)
    s = tl.rsqrt(tl.sum(inner(U, w), 2, keep_dims=True) + TINY * TINY)
    return w, U, s, scale(s, scale(s, summed(times(W, conj(U)), 2)))

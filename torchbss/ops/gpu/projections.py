"""The IP and IP2 updates of `functional.updates` on tiles, and their derivative.

A is the mixing matrix. For source k, `pair` holds its columns k and k + 1, and X = Vₖ⁻¹ pair. The
row h mixes those two, and takes the first alone unless k leads a pair. The new filter is uᴴ, where
u is X hᴴ at unit cost.
"""

import triton
import triton.language as tl

from .eigen import iterated, iterated_back
from .kernels import Tensor
from .registers import inner, load, scale, store
from .tiles import (
    LOADING,
    TINY,
    Tile,
    adjoint,
    conj,
    either,
    folded,
    line,
    minus,
    places,
    plus,
    product,
    solved,
    solved_definite,
    solved_definite_back,
    summed,
    times,
    total,
    unfolded,
)

kernel = triton.jit(do_not_specialize=["count", "size", "sources", "pairs", "inverted"])


@kernel
def projections(
    start: Tensor, V: Tensor, out: Tensor, path: Tensor,
    count: Tensor, size: Tensor, sources: Tensor, pairs: Tensor, inverted: Tensor,
    GROUP: tl.constexpr, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """From the filters at `start`, or Aᴴ if `inverted`, to new ones. `path` gets Aᴴ before each."""
    g, i, j = places(GROUP, SIZE)
    first, inside = tl.minimum(g, count - 1) * sources, (i < sources) & (j < size)
    rows = load(start + (first + i) * size + j, inside)
    if inverted == 0:
        rows = solved(_gram(rows, i, j, size, sources), rows, i, j, sources)
    A = adjoint(rows)
    for k in range(sources):
        if path is not None:
            place = ((first + k) * sources + i) * size + j
            store(path + place, adjoint(A), inside & (g < count))
        packed, pair = V + (first + k) * size * size, _pair(A, k, j)
        X = solved_definite(unfolded(packed, i, j, size, size > 0), pair, i, j, size)
        h = _first_alone(g, j)
        if (pairs != 0) & (k % 2 == 0) & (k + 1 < sources):
            h = iterated(h, _pencil(packed, pair, X, i, j, size)[0], i, j, 2)
        u = _filter(pair, X, h)[0]
        store(out + (first + k) * size + j, adjoint(u), (g < count) & (j < size))
        response, reciprocal = _response(A, u, k, j)
        column = times(line(A, j == k, 2), reciprocal)
        A = either(j == k, column, minus(A, times(column, response)))


@kernel
def projections_back(
    start: Tensor, V: Tensor, path: Tensor, grad: Tensor, out: Tensor, dV: Tensor,
    count: Tensor, size: Tensor, sources: Tensor, pairs: Tensor, inverted: Tensor,
    GROUP: tl.constexpr, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """From the new filters' `grad` to the start's, in `out`, and to V's."""
    g, i, j = places(GROUP, SIZE)
    first, inside = tl.minimum(g, count - 1) * sources, (i < sources) & (j < size)
    dV += first * size * size + i * size + j
    square = (g < count) & (i < size) & (j < size)
    later = tl.zeros((GROUP, SIZE, SIZE), tl.float32)  # of Vₖ₊₁, which source k may add to
    dA = later, later
    for done in range(sources):
        k = sources - 1 - done
        leads = (pairs != 0) & (k % 2 == 0) & (k + 1 < sources)
        A = adjoint(load(path + ((first + k) * sources + i) * size + j, inside))
        packed, pair = V + (first + k) * size * size, _pair(A, k, j)
        X = solved_definite(unfolded(packed, i, j, size, size > 0), pair, i, j, size)
        h, P, other, Y = _first_alone(g, j), X, X, X
        if leads:
            P, other, Y = _pencil(packed, pair, X, i, j, size)
            h = iterated(h, P, i, j, 2)
        u, a, gain = _filter(pair, X, h)

        dA, du = _step_back(A, u, dA, k, j)
        du = plus(du, adjoint(load(grad + (first + k) * size + j, j < size)))
        along = -0.5 * total(inner(du, u)) * gain
        dx, da = scale(gain, plus(du, scale(along, a))), scale(along, u)
        dX, d_pair = times(dx, h), times(da, h)
        if leads:
            dh = summed(plus(times(conj(dx), X), times(conj(da), pair)), 1)
            dP = iterated_back(_first_alone(g, j), P, dh, i, j, 2)[1]
            d_other, d_own = solved_definite_back(other, P, dP, i, j, 2)
            dX = plus(dX, product(pair, d_own, i, j, 2))
            d_pair = plus(d_pair, product(X, adjoint(d_own), i, j, 2))
            d_pair = plus(d_pair, product(Y, adjoint(d_other), i, j, 2))
            H = unfolded(packed + size * size, i, j, size, size > 0)
            dH, dB = solved_definite_back(H, Y, product(pair, d_other, i, j, 2), i, j, size)
            d_pair, later = plus(d_pair, dB), later + folded(dH, i, j)
        tl.store(dV + (k + 1) * size * size, later, square & (done > 0))
        dH, dB = solved_definite_back(unfolded(packed, i, j, size, size > 0), X, dX, i, j, size)
        d_pair, later = plus(d_pair, dB), folded(dH, i, j)
        dA = either(j == k, plus(dA, line(d_pair, j == 0, 2)), dA)
        dA = either(j == k + 1, plus(dA, line(d_pair, j == 1, 2)), dA)
    tl.store(dV, later, square)

    found = adjoint(dA)
    if inverted == 0:
        W = load(start + (first + i) * size + j, inside)
        found = solved(_gram(W, i, j, size, sources), found, i, j, sources)
        A = adjoint(load(path + (first * sources + i) * size + j, inside))
        dG = product(found, A, i, j, size)
        dG = scale(tl.where(i == j, 1 + LOADING, 1.0), plus(dG, adjoint(dG)))
        found = minus(found, product(dG, W, i, j, sources))
    store(out + (first + i) * size + j, found, inside & (g < count))


@triton.jit
def _gram(W: Tile, i: Tensor, j: Tensor, size: Tensor, sources: Tensor) -> Tile:
    """W Wᴴ, loaded as by `functional.solves.mixing_matrix`."""
    re, im = product(W, adjoint(W), i, j, size)
    return tl.where((i == j) & (i < sources), re + LOADING * re + TINY, re), im


@triton.jit
def _pair(A: Tile, k: Tensor, j: Tensor) -> Tile:
    re, im = either(j == 0, line(A, j == k, 2), line(A, j == k + 1, 2))
    return tl.where(j < 2, re, 0), tl.where(j < 2, im, 0)


@triton.jit
def _first_alone(g: Tensor, j: Tensor) -> Tile:
    ones = tl.where((j == 0) & (g >= 0), 1.0, 0.0)
    return ones, tl.zeros_like(ones)


@triton.jit
def _pencil(packed: Tensor, pair: Tile, X: Tile, i: Tensor, j: Tensor, size: Tensor) -> tl.tuple:
    """U₁⁻¹U₀, whose first eigenvector is h; U₁; and Y = Vₖ₊₁⁻¹ pair."""
    Y = solved_definite(unfolded(packed + size * size, i, j, size, size > 0), pair, i, j, size)
    own, other = product(adjoint(pair), X, i, j, size), product(adjoint(pair), Y, i, j, size)
    return solved_definite(other, own, i, j, 2), other, Y


@triton.jit
def _filter(pair: Tile, X: Tile, h: Tile) -> tl.tuple:
    """The column u, the mixing vector a that it is for, and the gain that gave it unit cost."""
    a, x = summed(times(pair, conj(h)), 2), summed(times(X, conj(h)), 2)
    gain = tl.rsqrt(total(inner(x, a)) + TINY * TINY)
    return scale(gain, x), a, gain


@triton.jit
def _response(A: Tile, u: Tile, k: Tensor, j: Tensor) -> tl.tuple:
    """The row uᴴA, and the reciprocal of its entry k."""
    row = summed(times(conj(u), A), 1)
    re, im = line(row, j == k, 2)
    return row, scale(1 / (re * re + im * im + TINY * TINY), (re, -im))


@triton.jit
def _step_back(A: Tile, u: Tile, dA: Tile, k: Tensor, j: Tensor) -> tl.tuple:
    """The gradients of A and u, from that of the next A."""
    response, reciprocal = _response(A, u, k, j)
    column = times(line(A, j == k, 2), reciprocal)
    others = tl.where(j == k, 0, dA[0]), tl.where(j == k, 0, dA[1])
    d_column = minus(line(dA, j == k, 2), summed(times(others, conj(response)), 2))
    dA = either(j == k, times(d_column, conj(reciprocal)), dA)
    re, im = summed(times(conj(column), dA), 1)
    d_response = -re, -im
    return plus(dA, times(u, d_response)), summed(times(A, conj(d_response)), 2)

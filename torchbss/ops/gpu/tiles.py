"""Small complex matrices, spread over a program's threads so that loops can serve any size.

A *tile* is a pair (re, im) of blocks (GROUP, SIZE, SIZE): so many matrices, padded with zeros. A
row is (GROUP, 1, SIZE), a column (GROUP, SIZE, 1), and products of those broadcast.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from ... import linalg

Tile: TypeAlias = tl.tuple

LOADING, TINY = tl.constexpr(linalg.LOADING), tl.constexpr(linalg.TINY)


@triton.jit
def places(GROUP: tl.constexpr, SIZE: tl.constexpr) -> tl.tuple:
    """The matrix, row and column of each entry of this program's tiles."""
    g, n = tl.program_id(0).to(tl.int64) * GROUP + tl.arange(0, GROUP), tl.arange(0, SIZE)
    return g[:, None, None], n[None, :, None], n[None, None, :]


@triton.jit
def times(a: Tile, b: Tile) -> Tile:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


@triton.jit
def plus(a: Tile, b: Tile) -> Tile:
    return a[0] + b[0], a[1] + b[1]


@triton.jit
def minus(a: Tile, b: Tile) -> Tile:
    return a[0] - b[0], a[1] - b[1]


@triton.jit
def conj(a: Tile) -> Tile:
    return a[0], -a[1]


@triton.jit
def adjoint(A: Tile) -> Tile:
    return tl.permute(A[0], 0, 2, 1), -tl.permute(A[1], 0, 2, 1)


@triton.jit
def either(condition: tl.tensor, a: Tile, b: Tile) -> Tile:
    return tl.where(condition, a[0], b[0]), tl.where(condition, a[1], b[1])


@triton.jit
def summed(A: Tile, AXIS: tl.constexpr) -> Tile:
    return tl.sum(A[0], AXIS, keep_dims=True), tl.sum(A[1], AXIS, keep_dims=True)


@triton.jit
def total(values: tl.tensor) -> tl.tensor:
    """Of each real matrix."""
    return tl.sum(tl.sum(values, 2, keep_dims=True), 1, keep_dims=True)


@triton.jit
def line(A: Tile, chosen: tl.tensor, AXIS: tl.constexpr) -> Tile:
    """The `chosen` row, for AXIS 1, or column, for 2."""
    return summed((tl.where(chosen, A[0], 0), tl.where(chosen, A[1], 0)), AXIS)


@triton.jit
def product(A: Tile, B: Tile, i: tl.tensor, j: tl.tensor, size: tl.tensor) -> Tile:
    """A B."""
    found = tl.zeros_like(A[0]), tl.zeros_like(A[0])
    for k in range(size):
        found = plus(found, times(line(A, j == k, 2), line(B, i == k, 1)))
    return found


@triton.jit
def solved(A: Tile, B: Tile, i: tl.tensor, j: tl.tensor, size: tl.tensor) -> Tile:
    """A⁻¹ B for positive definite A, by Gauss-Jordan elimination."""
    for k in range(size):
        column, a, b = line(A, j == k, 2), line(A, i == k, 1), line(B, i == k, 1)
        pivot = 1 / tl.sum(tl.where(j == k, a[0], 0), 2, keep_dims=True)
        a, b = (a[0] * pivot, a[1] * pivot), (b[0] * pivot, b[1] * pivot)
        A, B = minus(A, times(column, a)), either(i == k, b, minus(B, times(column, b)))
        A = either(i == k, a, A)
    return B


@triton.jit
def unfolded(
    packed: tl.tensor, i: tl.tensor, j: tl.tensor, size: tl.tensor, there: tl.tensor
) -> Tile:
    """`linalg.unfold` of the matrices at `packed`, or zeros unless they are `there`."""
    inside, low, high = (i < size) & (j < size) & there, tl.minimum(i, j), tl.maximum(i, j)
    im = tl.load(packed + low * size + high, inside & (i != j), other=0)
    return tl.load(packed + high * size + low, inside, other=0), tl.where(i < j, im, -im)


@triton.jit
def folded(dH: Tile, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    """The adjoint of `unfolded`."""
    both = plus(dH, adjoint(dH))
    return tl.where(i == j, dH[0], tl.where(i > j, both[0], both[1]))


@triton.jit
def _slope(A: Tile, i: tl.tensor, j: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.where((i == j) & (i < size), LOADING / size + tl.where(A[0] > 0, 0.0, 1.0), 0)


@triton.jit
def definite(A: Tile, i: tl.tensor, j: tl.tensor, size: tl.tensor) -> Tile:
    """A, loaded as by `functional.solves.definite`."""
    load = _slope(A, i, j, size) * total(tl.where(i == j, A[0], 0)) + TINY
    return A[0] + tl.where((i == j) & (i < size), load, 0), A[1]


@triton.jit
def definite_back(A: Tile, dA: Tile, i: tl.tensor, j: tl.tensor, size: tl.tensor) -> Tile:
    """The gradient of A, from that of definite(A)."""
    trace = total(_slope(A, i, j, size) * dA[0])
    return dA[0] + tl.where((i == j) & (i < size), trace, 0), dA[1]


@triton.jit
def solved_definite(A: Tile, B: Tile, i: tl.tensor, j: tl.tensor, size: tl.tensor) -> Tile:
    return solved(definite(A, i, j, size), B, i, j, size)


@triton.jit
def solved_definite_back(
    A: Tile, X: Tile, dX: Tile, i: tl.tensor, j: tl.tensor, size: tl.tensor
) -> tl.tuple:
    """The gradients of A and B, from X = A⁻¹ B and its own."""
    dB = solved_definite(A, dX, i, j, size)
    re, im = product(dB, adjoint(X), i, j, size)
    return definite_back(A, (-re, -im), i, j, size), dB

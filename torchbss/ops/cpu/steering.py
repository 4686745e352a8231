"""`functional.updates.white_iss` on matrices, and its derivative.

Source k steers with its filter w. For each source n, u = w Vₙ, s = (u wᴴ)^-½ and c = s² wₙ uᴴ.
Then wₙ becomes wₙ − c w, but w itself becomes s w.
"""

from ...linalg import TINY
from .jit import kernel, routine, task
from .layout import Array
from .matrix import (
    Matrix,
    Number,
    Room,
    add,
    add_folded,
    add_times,
    adjoint,
    assign,
    definite,
    definite_back,
    dot,
    entry,
    for_each_block,
    inner,
    keep_up_to,
    matrix,
    read,
    rows_of,
    scaled,
    times,
    unfolded,
    write,
)
from .numbers import number, reciprocal, root
from .simd import conj, real
from .threads import parallel_for


@task
def _part(stack: Matrix, n: int) -> Matrix:
    """One of the square matrices that lie one under the other."""
    return rows_of(stack, n * stack.columns, stack.columns)


@routine
def _terms(w: Matrix, row: Matrix, H: Matrix) -> tuple[Matrix, Number, Number]:
    """u, s and c."""
    u = times(w, H)
    s = reciprocal(root(inner(u, w) + number(TINY**2)))
    return u, s, s * (s * dot(row, u))


@task
def _sweep(W: Matrix, V: Array, path: Matrix) -> Matrix:
    """Update W in place, and return the covariances. A `path` with rows gets each earlier W."""
    size = W.rows
    H = matrix(W.room, size * size, size)
    for n in range(size):
        add(number(1), definite(unfolded(W.room, V, n)), _part(H, n))
        keep_up_to(H)
    for k in range(size):
        if path.rows:
            add(number(1), W, _part(path, k))
        w = scaled(number(1), rows_of(W, k, 1))
        for n in range(size):
            _, s, c = _terms(w, rows_of(W, n, 1), _part(H, n))
            for j in range(size):
                z = entry(w, 0, j)
                assign(W, n, j, s * z if n == k else entry(W, n, j) + -c * z)
        keep_up_to(H)
    return H


@for_each_block
def _forward(room: Room, start: Array, V: Array, out: Array) -> None:
    W = read(room, start)
    _sweep(W, V, matrix(room, 0, 0))
    write(W, out)


@for_each_block
def _backward(room: Room, start: Array, V: Array, grad: Array, out: Array, dV: Array) -> None:
    dW, size = read(room, grad), V.shape[1]
    path = matrix(room, size * size, size)
    H = _sweep(read(room, start), V, path)
    dH = matrix(room, size * size, size)
    for k in range(size - 1, -1, -1):
        w, dw = rows_of(_part(path, k), k, 1), matrix(room, 1, size)
        for n in range(size):
            row, d_row = rows_of(_part(path, k), n, 1), rows_of(dW, n, 1)
            u, s, c = _terms(w, row, _part(H, n))
            along = s * (s * dot(d_row, w))
            d_cost = number(-0.5) * s * real(along) if n == k else real(along * conj(c))
            du = scaled(d_cost, w)
            if n == k:
                add(s, d_row, dw)
            else:
                add(-conj(c), d_row, dw)
                add(-conj(along), row, du)
                add(-along, u, d_row)
            add_times(du, _part(H, n), add(d_cost, u, dw))
            add_times(adjoint(w), du, _part(dH, n))
        for j in range(size):
            assign(dW, k, j, entry(dw, 0, j))
        keep_up_to(dH)
    for n in range(size):
        add_folded(definite_back(unfolded(room, V, n), _part(dH, n)), dV, n)
        keep_up_to(dH)
    write(dW, out)


@kernel
def forward(threads: int, start: Array, V: Array, out: Array) -> None:
    entries = (V.shape[1] + 4) * V.shape[1] ** 2
    parallel_for(threads, threads, _forward, (threads, len(V), entries, (start, V, out)))


@kernel
def backward(threads: int, start: Array, V: Array, grad: Array, out: Array, dV: Array) -> None:
    """From the new filters' `grad` to the start's, in `out`, and to V's, which is added to dV."""
    entries, tensors = (3 * V.shape[1] + 6) * V.shape[1] ** 2, (start, V, grad, out, dV)
    parallel_for(threads, threads, _backward, (threads, len(V), entries, tensors))

"""Small complex matrices of any size, for LANES bins at once.

Their entries are `numbers`. They are cut from a `Room`, since making and passing arrays would cost
more than the arithmetic does. Tensors come with all their bins along one axis.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...linalg import LOADING, TINY
from .jit import routine, task
from .layout import Array, aligned
from .numbers import if_positive, load_number, number, pointer, reciprocal, root, store_number
from .simd import LANES, add_product, conj, real

ENTRY = 2 * LANES  # floats, the real parts first
FULL = np.zeros(2, np.int64)

Number = Any


class Room(NamedTuple):
    """Memory for the matrices of the bins from `first` on."""

    values: Any  # a pointer
    counts: Any  # likewise: to the floats in use, and then to all
    first: int


class Matrix(NamedTuple):
    room: Room
    start: int
    rows: int
    columns: int


def for_each_block(work: Callable) -> Any:
    """A task for each thread, which calls work(room, *arguments) on its share of the bins."""
    compiled = task(work)

    @task
    def share(k: int, threads: int, bins: int, entries: int, arguments: tuple) -> None:
        blocks = range(k * -(-bins // LANES) // threads, (k + 1) * -(-bins // LANES) // threads)
        values = aligned((min(len(blocks), 1) * entries * ENTRY,), np.float32)
        counts = aligned((2,), np.int64)
        for block in blocks:
            counts[0], counts[1] = 0, len(values)
            compiled(Room(pointer(values), pointer(counts), block * LANES), *arguments)

    return share


@task
def matrix(room: Room, rows: int, columns: int) -> Matrix:
    """Of zeros."""
    start = room.counts[0]
    end = start + rows * columns * ENTRY
    if end > room.counts[1]:
        raise MemoryError
    room.counts[0] = end
    for at in range(start, end, LANES):
        store_number(room.values, at, number(0))
    return Matrix(room, start, rows, columns)


@task
def as_matrix(array: Array) -> Matrix:
    """A view of (row, column, 2, LANES), which the caller must keep. No others fit in its room."""
    return Matrix(Room(pointer(array), pointer(FULL), 0), 0, len(array), array.shape[1])


@task
def keep_up_to(A: Matrix) -> None:
    """Give up the matrices that were made after A."""
    A.room.counts[0] = place(A, A.rows, 0)


@task
def place(A: Matrix, i: int, j: int) -> int:
    return A.start + (i * A.columns + j) * ENTRY


@task
def rows_of(A: Matrix, first: int, count: int) -> Matrix:
    """A view."""
    return Matrix(A.room, place(A, first, 0), count, A.columns)


@task
def entry(A: Matrix, i: int, j: int) -> Number:
    return load_number(A.room.values, place(A, i, j))


@task
def assign(A: Matrix, i: int, j: int, z: Number) -> None:
    """A real z leaves the imaginary part as it is."""
    store_number(A.room.values, place(A, i, j), z)


@task
def add_row(out: Matrix, i: int, gain: Number, A: Matrix, k: int, first: int, end: int) -> None:
    """Add a multiple of some columns of A's row k to row i."""
    for j in range(first, end):
        assign(out, i, j, add_product(entry(out, i, j), gain, entry(A, k, j)))


@routine
def add(gain: Number, A: Matrix, out: Matrix) -> Matrix:
    """Add a multiple of A to `out`, and return that."""
    add_row(out, 0, gain, A, 0, 0, A.rows * A.columns)
    return out


@routine
def scaled(gain: Number, A: Matrix) -> Matrix:
    return add(gain, A, matrix(A.room, A.rows, A.columns))


@task
def _add_times(A: Matrix, B: Matrix, out: Matrix) -> Matrix:
    for i in range(A.rows):
        for k in range(B.rows):
            add_row(out, i, entry(A, i, k), B, k, 0, B.columns)
    return out


@routine
def add_times(A: Matrix, B: Matrix, out: Matrix) -> Matrix:
    """Add A B to `out`, and return that."""
    return _add_times(A, B, out)


@routine
def times(A: Matrix, B: Matrix) -> Matrix:
    return _add_times(A, B, matrix(A.room, A.rows, B.columns))


@routine
def adjoint(A: Matrix) -> Matrix:
    out = matrix(A.room, A.columns, A.rows)
    for i in range(A.rows):
        for j in range(A.columns):
            assign(out, j, i, conj(entry(A, i, j)))
    return out


@routine
def identity(room: Room, rows: int, columns: int) -> Matrix:
    out = matrix(room, rows, columns)
    for i in range(rows):
        assign(out, i, i, number(1))
    return out


@task
def dot(A: Matrix, B: Matrix) -> Number:
    """Σ a b*."""
    total = entry(A, 0, 0) * conj(entry(B, 0, 0))
    for n in range(1, A.rows * A.columns):
        total += entry(A, 0, n) * conj(entry(B, 0, n))
    return total


@routine
def inner(A: Matrix, B: Matrix) -> Number:
    return real(dot(A, B))


@routine
def normalise(A: Matrix, B: Matrix) -> Number:
    """Multiply A, in place, by the gain `inner(A, B)`^-½, and return that."""
    gain = reciprocal(root(real(dot(A, B)) + number(TINY**2)))
    for n in range(A.rows * A.columns):
        assign(A, 0, n, gain * entry(A, 0, n))
    return gain


@routine
def factor(H: Matrix, least: float) -> None:
    """H = L D Lᴴ in place, from its lower triangle: L below the diagonal, D⁻¹ on it, D Lᴴ above.

    A pivot that is not over `least` gets a reciprocal of zero.
    """
    for k in range(H.rows):
        pivot = real(entry(H, k, k))
        inverse = if_positive(pivot + number(-least), reciprocal(pivot), number(0))
        assign(H, k, k, inverse)
        for i in range(k + 1, H.rows):
            assign(H, k, i, conj(entry(H, i, k)))
            assign(H, i, k, inverse * entry(H, i, k))
            add_row(H, i, -entry(H, i, k), H, k, k + 1, i + 1)


@routine
def substitute(X: Matrix, H: Matrix) -> None:
    """X becomes X (D Lᴴ)⁻¹, for H after `factor`."""
    for k in range(H.rows):
        for i in range(X.rows):
            assign(X, i, k, real(entry(H, k, k)) * entry(X, i, k))
            add_row(X, i, -entry(X, i, k), H, k, k + 1, H.rows)


@routine
def divide(X: Matrix, H: Matrix, least: float) -> None:
    """X becomes X H⁻¹, and positive definite H its `factor`."""
    factor(H, least)
    substitute(X, H)
    for k in range(H.rows - 1, 0, -1):
        for i in range(X.rows):
            add_row(X, i, -entry(X, i, k), H, k, 0, k)


@routine
def divided(B: Matrix, H: Matrix) -> Matrix:
    """B H⁻¹. It overwrites H."""
    X = scaled(number(1), B)
    divide(X, H, -np.inf)
    return X


@task
def _slope(H: Matrix, i: int) -> Number:
    """The share of H's trace that `functional.solves.definite` adds to a diagonal entry."""
    return number(LOADING / H.rows) + if_positive(real(entry(H, i, i)), number(0), number(1))


@routine
def definite(H: Matrix) -> Matrix:
    out, trace = scaled(number(1), H), number(0)
    for i in range(H.rows):
        trace += real(entry(H, i, i))
    for i in range(H.rows):
        assign(out, i, i, real(entry(H, i, i)) + (_slope(H, i) * trace + number(TINY)))
    return out


@routine
def definite_back(H: Matrix, dH: Matrix) -> Matrix:
    """Turn the gradient of definite(H) into that of H, in place."""
    d_trace = number(0)
    for i in range(H.rows):
        d_trace += _slope(H, i) * real(entry(dH, i, i))
    for i in range(H.rows):
        assign(dH, i, i, real(entry(dH, i, i)) + d_trace)
    return dH


@routine
def divided_back(H: Matrix, X: Matrix, dX: Matrix) -> tuple[Matrix, Matrix]:
    """The gradients of B and H, from X = divided(B, definite(H)) and its own."""
    dB = divided(dX, definite(H))
    return dB, definite_back(H, times(adjoint(scaled(number(-1), X)), dB))


# Between tensors and matrices. Lanes past the last bin repeat it.


@routine
def read(room: Room, W: Array) -> Matrix:
    """From complex (bin, row, column)."""
    out = matrix(room, W.shape[1], W.shape[2])
    for lane in range(LANES):
        f = min(room.first + lane, len(W) - 1)
        for i in range(out.rows):
            for j in range(out.columns):
                at = place(out, i, j) + lane
                room.values[at], room.values[at + LANES] = W[f, i, j].real, W[f, i, j].imag
    return out


@routine
def write(A: Matrix, W: Array) -> None:
    values, _, first = A.room
    for lane in range(min(LANES, len(W) - first)):
        for i in range(A.rows):
            for j in range(A.columns):
                at = place(A, i, j) + lane
                W[first + lane, i, j] = complex(values[at], values[at + LANES])


@routine
def unfolded(room: Room, V: Array, k: int) -> Matrix:
    """`linalg.unfold` of matrix k of packed (bin, matrix, row, column)."""
    H = matrix(room, V.shape[2], V.shape[2])
    for lane in range(LANES):
        f = min(room.first + lane, len(V) - 1)
        for i in range(H.rows):
            room.values[place(H, i, i) + lane] = V[f, k, i, i]
            for j in range(i):
                at = place(H, j, i) + lane
                room.values[at], room.values[at + LANES] = V[f, k, i, j], V[f, k, j, i]
    for i in range(H.rows):
        for j in range(i):
            assign(H, i, j, conj(entry(H, j, i)))
    return H


@routine
def add_folded(dH: Matrix, dV: Array, k: int) -> None:
    """The adjoint of `unfolded`."""
    (values, _, first), both = dH.room, add(number(1), dH, adjoint(dH))
    for lane in range(min(LANES, len(dV) - first)):
        for i in range(dH.rows):
            dV[first + lane, k, i, i] += values[place(dH, i, i) + lane]
            for j in range(i):
                dV[first + lane, k, i, j] += values[place(both, j, i) + lane]
                dV[first + lane, k, j, i] += values[place(both, j, i) + lane + LANES]

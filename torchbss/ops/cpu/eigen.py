"""`functional.solves.least_eigenvector` on matrices, and its derivative.

R = C A⁻¹ is squared a few times, and the row v is multiplied by it a few times. The result is
normalised, so the scales on the way have no gradient.
"""

from ...linalg import SQUARINGS, STEPS
from .jit import kernel, routine, task
from .layout import Array
from .matrix import (
    Matrix,
    Room,
    add,
    add_folded,
    add_times,
    adjoint,
    assign,
    definite,
    divided,
    divided_back,
    entry,
    for_each_block,
    identity,
    inner,
    matrix,
    normalise,
    read,
    rows_of,
    scaled,
    times,
    unfolded,
    write,
)
from .numbers import number
from .simd import real
from .threads import parallel_for


@routine
def iterated(v: Matrix, R: Matrix) -> Matrix:
    """The eigenvector as a unit row."""
    R = scaled(number(1), R)
    for _ in range(SQUARINGS):
        normalise(R, R)
        R = times(R, R)
    for _ in range(STEPS):
        v = times(v, R)
        normalise(v, v)
    return v


@routine
def iterated_back(v: Matrix, R: Matrix, dv: Matrix) -> tuple[Matrix, Matrix]:
    """The gradients of v and R."""
    room, size = R.room, R.rows
    powers, rows = matrix(room, SQUARINGS * size, size), matrix(room, STEPS, size)
    gains = matrix(room, 2, max(SQUARINGS, STEPS))
    for k in range(SQUARINGS):
        R = add(number(1), R, rows_of(powers, k * size, size))
        assign(gains, 0, k, normalise(R, R))
        R = times(R, R)
    for k in range(STEPS):
        v = times(add(number(1), v, rows_of(rows, k, 1)), R)
        assign(gains, 1, k, normalise(v, v))

    dv, dR, R = add(-inner(dv, v), v, scaled(number(1), dv)), matrix(room, size, size), adjoint(R)
    for k in range(STEPS - 1, -1, -1):
        dv = scaled(real(entry(gains, 1, k)), dv)
        dv, dR = times(dv, R), add_times(adjoint(rows_of(rows, k, 1)), dv, dR)
    for k in range(SQUARINGS - 1, -1, -1):
        R = adjoint(scaled(real(entry(gains, 0, k)), rows_of(powers, k * size, size)))
        dR = add_times(R, dR, times(dR, R))
    return dv, dR


@task
def _pencil(room: Room, V: Array) -> tuple[Matrix, Matrix]:
    """A and R. C is the identity if V lacks it."""
    A = unfolded(room, V, 0)
    C = unfolded(room, V, 1) if V.shape[1] > 1 else identity(room, A.rows, A.rows)
    return A, divided(C, definite(A))


@for_each_block
def _forward(room: Room, start: Array, V: Array, out: Array) -> None:
    write(iterated(read(room, start), _pencil(room, V)[1]), out)


@for_each_block
def _backward(room: Room, start: Array, V: Array, grad: Array, out: Array, dV: Array) -> None:
    A, R = _pencil(room, V)
    dv, dR = iterated_back(read(room, start), R, read(room, grad))
    dC, dA = divided_back(A, R, dR)
    write(dv, out)
    add_folded(dA, dV, 0)
    if V.shape[1] > 1:
        add_folded(dC, dV, 1)


@kernel
def forward(threads: int, start: Array, V: Array, out: Array) -> None:
    size = V.shape[2]
    entries = size * ((5 + SQUARINGS) * size + 1 + STEPS)
    parallel_for(threads, threads, _forward, (threads, len(V), entries, (start, V, out)))


@kernel
def backward(threads: int, start: Array, V: Array, grad: Array, out: Array, dV: Array) -> None:
    """From the result's `grad` to the start's, in `out`, and to V's, which is added to dV."""
    size = V.shape[2]
    entries = size * ((13 + 5 * SQUARINGS) * size + 3 + 7 * STEPS)
    parallel_for(threads, threads, _backward, (threads, len(V), entries, (start, V, grad, out, dV)))

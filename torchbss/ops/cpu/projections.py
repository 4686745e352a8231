"""The IP and IP2 updates of `functional.updates` on matrices, and their derivative.

The rows of B are the mixing vectors aᴴ. For source k, `pair` holds row k, and row k + 1 if k leads
a pair. X = pair Vₖ⁻¹, and the row h mixes the two. The new filter w is h X at unit cost.
"""

from ...linalg import LOADING, TINY
from .eigen import iterated, iterated_back
from .jit import kernel, routine, task
from .layout import Array
from .matrix import (
    Matrix,
    Number,
    Room,
    add,
    add_folded,
    add_row,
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
    keep_up_to,
    matrix,
    normalise,
    read,
    rows_of,
    scaled,
    times,
    unfolded,
    write,
)
from .numbers import number, reciprocal
from .simd import conj, real
from .threads import parallel_for


@routine
def _loaded(G: Matrix, least: Number) -> Matrix:
    """In place, as `functional.solves.mixing_matrix` loads the diagonal."""
    for i in range(G.rows):
        assign(G, i, i, number(1 + LOADING) * real(entry(G, i, i)) + least)
    return G


@routine
def _by_gram(W: Matrix, B: Matrix) -> Matrix:
    """(W Wᴴ)⁻¹ B."""
    return adjoint(divided(adjoint(B), _loaded(times(W, adjoint(W)), number(TINY))))


@task
def _pair(B: Matrix, k: int, pairs: bool) -> Matrix:
    return rows_of(B, k, 2 if pairs and k % 2 == 0 and k + 1 < B.rows else 1)


@routine
def _pencil(pair: Matrix, X: Matrix, following: Matrix) -> tuple[Matrix, Matrix, Matrix]:
    """U₀U₁⁻¹, whose first eigenvector is h; U₁; and Y = pair Vₖ₊₁⁻¹."""
    Y, columns = divided(pair, definite(following)), adjoint(pair)
    other = times(Y, columns)
    return divided(times(X, columns), definite(other)), other, Y


@routine
def _project(B: Matrix, V: Array, k: int, pairs: bool) -> Matrix:
    """The new filter of source k."""
    room, pair = B.room, _pair(B, k, pairs)
    X, h = divided(pair, definite(unfolded(room, V, k))), identity(room, 1, pair.rows)
    if pair.rows > 1:
        h = iterated(h, _pencil(pair, X, unfolded(room, V, k + 1))[0])
    w = times(h, X)
    normalise(w, times(h, pair))
    return w


@routine
def _project_back(
    B: Matrix, V: Array, k: int, pairs: bool, dw: Matrix, dB: Matrix, dV: Array
) -> None:
    """Add to the gradients of B and V, from that of the new filter."""
    room, pair, d_pair = B.room, _pair(B, k, pairs), _pair(dB, k, pairs)
    own, start = unfolded(room, V, k), identity(room, 1, pair.rows)
    X, h = divided(pair, definite(own)), start
    R = other = Y = following = X
    if pair.rows > 1:
        following = unfolded(room, V, k + 1)
        R, other, Y = _pencil(pair, X, following)
        h = iterated(start, R)
    w, a = times(h, X), times(h, pair)
    gain = normalise(w, a)

    along = number(-0.5) * gain * inner(dw, w)
    dx, da = add(gain * along, a, scaled(gain, dw)), scaled(along, w)
    dX = times(adjoint(h), dx)
    add_times(adjoint(h), da, d_pair)
    if pair.rows > 1:
        dh = add_times(da, adjoint(pair), times(dx, adjoint(X)))
        d_own, d_other = divided_back(other, R, iterated_back(start, R, dh)[1])
        through, dH = divided_back(following, Y, times(d_other, pair))
        add_folded(dH, dV, k + 1)
        add_times(d_own, pair, dX)
        add_times(adjoint(d_own), X, add_times(adjoint(d_other), Y, d_pair))
        add(number(1), through, d_pair)
    through, dH = divided_back(own, X, dX)
    add_folded(dH, dV, k)
    add(number(1), through, d_pair)


@routine
def _step(B: Matrix, w: Matrix, k: int) -> tuple[Matrix, Number]:
    """Update B in place, by Sherman and Morrison. Returns c = B wᴴ, and one over its entry k."""
    c = times(B, adjoint(w))
    own = entry(c, k, 0)
    inverse = reciprocal(real(own * conj(own)) + number(TINY**2)) * conj(own)
    for j in range(B.columns):
        assign(B, k, j, inverse * entry(B, k, j))
    for i in range(B.rows):
        add_row(B, i, -entry(c, i, 0), B, k, 0, B.columns * (i != k))
    return c, inverse


@routine
def _step_back(B: Matrix, w: Matrix, k: int, dB: Matrix) -> Matrix:
    """Turn the next B's gradient into this one's, in place, and return w's."""
    after = scaled(number(1), B)
    c, inverse = _step(after, w, k)
    for i in range(B.rows):
        add_row(dB, k, -conj(entry(c, i, 0)), dB, i, 0, B.columns * (i != k))
    for j in range(B.columns):
        assign(dB, k, j, conj(inverse) * entry(dB, k, j))
    dc = times(dB, adjoint(scaled(number(-1), rows_of(after, k, 1))))
    add_times(dc, w, dB)
    return times(adjoint(dc), B)


@task
def _sweep(W: Matrix, V: Array, flags: tuple, path: Matrix) -> Matrix:
    """The new filters. A `path` that has rows gets B as it is before each."""
    pairs, inverted = flags
    B = scaled(number(1), W) if inverted else _by_gram(W, W)
    new = matrix(W.room, W.rows, W.columns)
    for k in range(B.rows):
        if path.rows:
            add(number(1), B, rows_of(path, k * B.rows, B.rows))
        _step(B, add(number(1), _project(B, V, k, pairs), rows_of(new, k, 1)), k)
        keep_up_to(new)
    return new


@for_each_block
def _forward(room: Room, flags: tuple, start: Array, V: Array, out: Array) -> None:
    write(_sweep(read(room, start), V, flags, matrix(room, 0, 0)), out)


@for_each_block
def _backward(
    room: Room, flags: tuple, start: Array, V: Array, grad: Array, out: Array, dV: Array
) -> None:
    (pairs, inverted), W, dW = flags, read(room, start), read(room, grad)
    path = matrix(room, W.rows * W.rows, W.columns)
    new = _sweep(W, V, flags, path)
    dB = matrix(room, W.rows, W.columns)
    for k in range(W.rows - 1, -1, -1):
        B = rows_of(path, k * W.rows, W.rows)
        dw = add(number(1), _step_back(B, rows_of(new, k, 1), k, dB), rows_of(dW, k, 1))
        _project_back(B, V, k, pairs, dw, dB, dV)
        keep_up_to(dB)
    if not inverted:
        dB = _by_gram(W, dB)
        dG = _loaded(times(scaled(number(-1), dB), adjoint(rows_of(path, 0, W.rows))), number(0))
        add_times(add(number(1), adjoint(dG), dG), W, dB)
    write(dB, out)


@kernel
def forward(threads: int, flags: tuple, start: Array, V: Array, out: Array) -> None:
    """The flags say whether to take pairs, and whether `start` is B rather than the filters."""
    entries = 12 * (V.shape[2] + 2) ** 2
    parallel_for(threads, threads, _forward, (threads, len(V), entries, (flags, start, V, out)))


@kernel
def backward(
    threads: int, flags: tuple, start: Array, V: Array, grad: Array, out: Array, dV: Array
) -> None:
    """From the new filters' `grad` to the start's, in `out`, and to V's, which is added to dV."""
    entries = 24 * (V.shape[2] + 3) ** 2 + V.shape[1] ** 2 * V.shape[2]
    parallel_for(
        threads, threads, _backward, (threads, len(V), entries, (flags, start, V, grad, out, dV))
    )

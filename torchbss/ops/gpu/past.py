"""Passes over stacked frames, x̄(t) = [x(t − lag) for each lag], without ever stacking them.

Layouts are those of `kernels`. Sizes are run-time values and loops, so no array is too large.
"""

import triton
import triton.language as tl

from .kernels import Tensor
from .registers import Number, load, store

kernel = triton.jit(do_not_specialize=["frames", "bins", "mics", "rows", "size", "taps"])


@triton.jit
def _times(a: Number, b: Number) -> Number:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


@triton.jit
def _plus(a: Number, b: Number) -> Number:
    return a[0] + b[0], a[1] + b[1]


@kernel
def project_past(
    W: Tensor,
    Z: Tensor,
    Y: Tensor,
    lags: Tensor,
    lengths: Tensor,
    frames: Tensor,
    bins: Tensor,
    mics: Tensor,
    rows: Tensor,
    taps: Tensor,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program holds (ROWS, SPAN frames, BLOCK bins) of y = W x̄."""
    index = tl.program_id(0)
    groups, blocks, spans = tl.cdiv(rows, ROWS), tl.cdiv(bins, BLOCK), tl.cdiv(frames, SPAN)
    item = (index // groups // blocks // spans).to(tl.int64)
    s = index % groups * ROWS + tl.arange(0, ROWS)[:, None, None]
    t = index // groups // blocks % spans * SPAN + tl.arange(0, SPAN)[None, :, None]
    f = index // groups % blocks * BLOCK + tl.arange(0, BLOCK)[None, None, :]
    length, nothing = tl.load(lengths + item), tl.zeros((ROWS, SPAN, BLOCK), tl.float32)
    y = nothing, nothing
    for tap in range(taps):
        then = t - tl.load(lags + tap)
        there = (then >= 0) & (then < length) & (t < length) & (f < bins)
        for m in range(mics):
            column = ((item * rows + s) * taps + tap) * mics + m
            w = load(W + column * bins + f, (s < rows) & (f < bins))
            x = load(Z + ((item * frames + then) * mics + m) * bins + f, there)
            y = _plus(y, _times(w, x))
    inside = (s < rows) & (t < frames) & (f < bins)
    store(Y + ((item * frames + t) * rows + s) * bins + f, y, inside)


@kernel
def correlate_past(
    Y: Tensor,
    Z: Tensor,
    G: Tensor,
    out: Tensor,
    lags: Tensor,
    lengths: Tensor,
    frames: Tensor,
    bins: Tensor,
    mics: Tensor,
    rows: Tensor,
    size: Tensor,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program holds (TILE rows, TILE columns, BLOCK bins) of Σ y x̄ᴴ.

    With weights G, y is g x̄ and then g x, for which `lags` ends in a zero. Tiles above the
    diagonal are then left out.
    """
    index = tl.program_id(0)
    across, down, blocks = tl.cdiv(size, TILE), tl.cdiv(rows, TILE), tl.cdiv(bins, BLOCK)
    item = (index // across // down // blocks).to(tl.int64)
    i = index // across % down * TILE + tl.arange(0, TILE)[:, None, None]
    j = index % across * TILE + tl.arange(0, TILE)[None, :, None]
    f = index // across // down % blocks * BLOCK + tl.arange(0, BLOCK)[None, None, :]
    length, nothing = tl.load(lengths + item), tl.zeros((TILE, TILE, BLOCK), tl.float32)
    total, back = (nothing, nothing), tl.load(lags + j // mics, j < size, other=0)
    if G is not None:
        earlier = tl.load(lags + i // mics, i < rows, other=0)
        length = length * (index % across <= index // across % down)
    for t in range(length):
        now = item * frames + t
        x = load(Z + ((now - back) * mics + j % mics) * bins + f, (t >= back) & (f < bins))
        if G is None:
            y = load(Y + (now * rows + i) * bins + f, (i < rows) & (f < bins))
        else:
            g = tl.load(G + now * bins + f, f < bins, other=0)
            y = load(
                Z + ((now - earlier) * mics + i % mics) * bins + f, (t >= earlier) & (f < bins)
            )
            y = g * y[0], g * y[1]
        total = _plus(total, _times(y, (x[0], -x[1])))
    inside = (i < rows) & (j < size) & (f < bins)
    store(out + ((item * rows + i) * size + j) * bins + f, total, inside)


@triton.jit
def _column(A: Number, chosen: Tensor) -> Number:
    return tl.sum(tl.where(chosen, A[0], 0), 1), tl.sum(tl.where(chosen, A[1], 0), 1)


@triton.jit
def _less_outer(A: Number, column: Number, row: Number) -> Number:
    """A − column conj(row)ᵀ."""
    return _plus(A, _times((column[0][:, None], column[1][:, None]), (-row[0], row[1])))


@kernel
def solve(
    V: Tensor,
    ridge: Tensor,
    out: Tensor,
    bins: Tensor,
    mics: Tensor,
    size: Tensor,
    LOADING: tl.constexpr,
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """One bin of `Passes.regress`, by R = L D Lᴴ. V holds R's lower half, and then B."""
    index = tl.program_id(0).to(tl.int64)
    V += index // bins * (size + mics) * size * bins + index % bins
    n, m = tl.arange(0, SIZE), tl.arange(0, ROWS)[:, None]
    i, j = n[:, None], n[None, :]
    R = load(V + (i * size + j) * bins, (i < size) & (j <= i))
    B = load(V + ((size + m) * size + j) * bins, (m < mics) & (j < size))
    rounding = LOADING * tl.sum(tl.where(i == j, R[0], 0), 0)
    raised = rounding + tl.load(ridge + index * size + n, n < size, other=0)
    R = tl.where(i == j, R[0] + raised, R[0]), R[1]

    pivots = tl.zeros((SIZE,), tl.float32)  # 1 / D. The columns of R become those of L D.
    for k in range(size):
        column = _column(R, j == k)
        d = tl.sum(tl.where(n == k, column[0], 0))
        pivot = tl.where(d > 0, 1 / tl.maximum(d, 1e-37), 0)
        column = tl.where(n > k, column[0], 0), tl.where(n > k, column[1], 0)
        below = column[0] * pivot, column[1] * pivot
        R, B = _less_outer(R, column, below), _less_outer(B, _column(B, j == k), below)
        pivots = tl.where(n == k, pivot, pivots)
    L = tl.where(i > j, R[0] * pivots, 0), tl.where(i > j, R[1] * pivots, 0)
    W = B[0] * pivots, B[1] * pivots
    for step in range(size):
        k = size - 1 - step
        known = _times(W, _column(L, j == k))
        W = (
            tl.where(j == k, W[0] - tl.sum(known[0], 1)[:, None], W[0]),
            tl.where(j == k, W[1] - tl.sum(known[1], 1)[:, None], W[1]),
        )
    out += index * (mics + 1) * size
    store(out + m * size + j, W, (m < mics) & (j < size))

    pull = (rounding * tl.sum(W[0], 0))[None, :], (rounding * tl.sum(W[1], 0))[None, :]
    for k in range(size):
        pull = _less_outer(pull, _column(pull, j == k), _column(L, j == k))
    store(out + mics * size + j, (pull[0] * tl.sqrt(pivots), pull[1] * tl.sqrt(pivots)), j < size)

"""Passes over stacked frames, x̄(t) = [x(t − lag) for each lag], without ever stacking them.

Layouts are those of `kernels`. Sizes are run-time values and loops, so no array is too large.
"""

import triton
import triton.language as tl

from .kernels import Tensor
from .registers import Number, add_outer, load, scale, store, zeros
from .tiles import plus, times

kernel = triton.jit(
    do_not_specialize=["count", "frames", "span", "bins", "mics", "rows", "size", "taps"]
)


@kernel
def project_past(
    W: Tensor, Z: Tensor, Y: Tensor, lags: Tensor, lengths: Tensor,
    frames: Tensor, bins: Tensor, mics: Tensor, rows: Tensor, taps: Tensor,
    ROWS: tl.constexpr, SPAN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A thread holds ROWS rows and SPAN frames of y = W x̄ in one bin."""
    index = tl.program_id(0)
    groups, blocks, spans = tl.cdiv(rows, ROWS), tl.cdiv(bins, BLOCK), tl.cdiv(frames, SPAN)
    item = (index // groups // spans // blocks).to(tl.int64)
    s0, t0 = index % groups * ROWS, index // groups % spans * SPAN
    f = index // groups // spans % blocks * BLOCK + tl.arange(0, BLOCK)
    length, y = tl.load(lengths + item).to(tl.int32), zeros(ROWS, SPAN, BLOCK, tl.float32)
    for column in range(taps * mics * (t0 < length)):
        then, x, added = t0 - tl.load(lags + column // mics), (), ()
        first = Z + ((item * frames + then) * mics + column % mics) * bins + f
        for t in tl.static_range(SPAN):
            there = (then + t >= 0) & (then + t < length) & (t0 + t < length)
            z = load(first + t * mics * bins, there & (f < bins))
            x += ((z[0], -z[1]),)
        for s in tl.static_range(ROWS):
            entry = (item * rows + s0 + s) * taps * mics + column
            added += (add_outer(y[s], load(W + entry * bins + f, (s0 + s < rows) & (f < bins)), x),)
        y = added
    for t in tl.static_range(SPAN):
        for s in tl.static_range(ROWS):
            inside = (s0 + s < rows) & (t0 + t < frames) & (f < bins)
            store(Y + ((item * frames + t0 + t) * rows + s0 + s) * bins + f, y[s][t], inside)


@kernel
def correlate_past(
    Y: Tensor, Z: Tensor, G: Tensor, sums: Tensor, lags: Tensor, lengths: Tensor, tiles: Tensor,
    count: Tensor, frames: Tensor, span: Tensor, bins: Tensor, mics: Tensor, rows: Tensor,
    size: Tensor, TILE: tl.constexpr, WARP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A thread holds TILE rows and columns of Σ y x̄ᴴ in one bin, over one span of frames.

    `tiles` lists the first row and column of `count` of them. The warps of a program take
    different tiles of the same bins, and so share those in the cache. With weights G, y is g x̄ and
    then g x, for which `lags` ends in a zero.
    """
    programs, spans = tl.cdiv(tl.cdiv(bins, WARP) * WARP * count, BLOCK), tl.cdiv(frames, span)
    slot = (tl.program_id(0) // programs).to(tl.int64)
    item, first = slot // spans, (slot % spans * span).to(tl.int32)
    lane = tl.program_id(0) % programs * BLOCK + tl.arange(0, BLOCK)
    tile, f = lane // WARP % count, lane // WARP // count * WARP + lane % WARP
    i, j, own = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1), tl.minimum(f, bins - 1)
    columns = _places(lags, j, size, mics, bins, own, TILE)
    if G is not None:
        above = _places(lags, i, rows, mics, bins, own, TILE)
    total = zeros(TILE, TILE, BLOCK, tl.float32)
    for t in range(first, tl.minimum(first + span, tl.load(lengths + item).to(tl.int32))):
        now, x, added = item * frames + t, (), ()
        frame, earliest = Z + now * mics * bins, (item * frames - now) * mics * bins
        for k in tl.static_range(TILE):
            x += (load(frame + columns[k], columns[k] >= earliest),)
        if G is not None:
            g = tl.load(G + now * bins + own)
        for k in tl.static_range(TILE):
            if G is None:
                y = load(Y + (now * rows + i + k) * bins + own, i + k < rows)
            else:
                y = scale(g, load(frame + above[k], above[k] >= earliest))
            added += (add_outer(total[k], y, x),)
        total = added
    for k in tl.static_range(TILE):
        for n in tl.static_range(TILE):
            inside = (i + k < rows) & (j + n < size) & (f < bins)
            store(sums + ((slot * rows + i + k) * size + j + n) * bins + f, total[k][n], inside)


@triton.jit
def _places(
    lags: Tensor, first: Tensor, size: Tensor, mics: Tensor, bins: Tensor, f: Tensor,
    COUNT: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Where COUNT entries of x̄(t) lie, counted from the start of frame t."""
    places = ()
    for k in tl.static_range(COUNT):
        n = tl.minimum(first + k, size - 1)
        places += ((n % mics - tl.load(lags + n // mics).to(tl.int64) * mics) * bins + f,)
    return places


@triton.jit
def _column(A: Number, chosen: Tensor) -> Number:
    return tl.sum(tl.where(chosen, A[0], 0), 1), tl.sum(tl.where(chosen, A[1], 0), 1)


@triton.jit
def _less_outer(A: Number, column: Number, row: Number) -> Number:
    """A − column conj(row)ᵀ."""
    return plus(A, times((column[0][:, None], column[1][:, None]), (-row[0], row[1])))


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
        known = times(W, _column(L, j == k))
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

"""The passes over the data, in Triton. Bins are innermost everywhere:

    spectra   (batch, frame, mic, bin)
    matrices  (batch, row, mic, bin)
    weights   (batch, frame, row, bin or 1)
    sums      (batch, span, row, mic, bin), to be added over spans

A program streams one span of frames past the ROWS filter rows that it holds for BLOCK bins.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from .registers import (
    Matrix,
    add_outer,
    dot,
    inner,
    load,
    load_matrix,
    load_row,
    scale,
    store,
    store_row,
    widen,
    zeros,
)

Tensor: TypeAlias = tl.tensor

# Sizes are plain run-time values, so that a new length or batch never compiles again.
kernel = triton.jit(do_not_specialize=["frames", "span", "bins", "rows"])


@triton.jit
def _place(
    frames: Tensor,
    span: Tensor,
    bins: Tensor,
    rows: Tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """This program's item, slot among all spans, first frame, first row and bins.

    Programs that read the same data are neighbours and share it through the cache. The item and
    the slot are 64-bit, and so is every offset built on them.
    """
    index = tl.program_id(0)
    groups, blocks, spans = tl.cdiv(rows, ROWS), tl.cdiv(bins, BLOCK), tl.cdiv(frames, span)
    slot = index // groups // blocks
    f = index // groups % blocks * BLOCK + tl.arange(0, BLOCK)
    return (
        (slot // spans).to(tl.int64),
        slot.to(tl.int64),
        slot % spans * span,
        index % groups * ROWS,
        f,
    )


@triton.jit
def _weight(
    G: Tensor, row: Tensor, f: Tensor, bins: Tensor, there: Tensor, POOLED: tl.constexpr
) -> Tensor:
    if POOLED:
        return tl.load(G + row, there, other=0)
    else:
        return tl.load(G + row * bins + f, there & (f < bins), other=0)


@kernel
def correlate(
    Y: Tensor, Z: Tensor, sums: Tensor,
    lengths: Tensor, frames: Tensor, span: Tensor, bins: Tensor, rows: Tensor,
    ROWS: tl.constexpr, MICS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    b, slot, first, s0, f = _place(frames, span, bins, rows, ROWS, BLOCK)
    total = zeros(ROWS, MICS, BLOCK, tl.float64)
    for t in range(first, tl.minimum(first + span, tl.load(lengths + b).to(tl.int32))):
        at = b * frames + t
        x = ()
        for m in tl.static_range(MICS):
            x += (widen(load(Z + (at * MICS + m) * bins + f, f < bins)),)
        added = ()
        for s in tl.static_range(ROWS):
            y = load(Y + (at * rows + s0 + s) * bins + f, (f < bins) & (s0 + s < rows))
            added += (add_outer(total[s], widen(y), x),)
        total = added
    for s in tl.static_range(ROWS):
        for m in tl.static_range(MICS):
            for part in tl.static_range(2):
                target = sums + 2 * (((slot * rows + s0 + s) * MICS + m) * bins + f) + part
                tl.store(target, total[s][m][part], (f < bins) & (s0 + s < rows))


@kernel
def project(
    W: Tensor, Z: Tensor, Y: Tensor,
    lengths: Tensor, frames: Tensor, span: Tensor, bins: Tensor, rows: Tensor,
    ROWS: tl.constexpr, MICS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    b, _, first, s0, f = _place(frames, span, bins, rows, ROWS, BLOCK)
    w = load_matrix(W + (b * rows + s0) * MICS * bins + f, bins, f < bins, rows - s0, ROWS, MICS)
    for t in range(first, tl.minimum(first + span, frames)):
        at = b * frames + t
        x = load_row(Z + at * MICS * bins + f, bins, f < bins, MICS)
        for s in tl.static_range(ROWS):
            store(Y + (at * rows + s0 + s) * bins + f, dot(w[s], x), (f < bins) & (s0 + s < rows))


@kernel
def power(
    W: Tensor, Q: Tensor, Z: Tensor, R: Tensor,
    lengths: Tensor, frames: Tensor, span: Tensor, bins: Tensor, rows: Tensor,
    ROWS: tl.constexpr, MICS: tl.constexpr, BLOCK: tl.constexpr, POOLED: tl.constexpr,
) -> None:  # fmt: skip
    """Q is None for W itself. If POOLED, R has one entry per block of bins."""
    b, _, first, s0, f = _place(frames, span, bins, rows, ROWS, BLOCK)
    offsets = (b * rows + s0) * MICS * bins + f
    w = load_matrix(W + offsets, bins, f < bins, rows - s0, ROWS, MICS)
    q = w if Q is None else load_matrix(Q + offsets, bins, f < bins, rows - s0, ROWS, MICS)
    block = tl.min(f, 0) // BLOCK
    for t in range(first, tl.minimum(first + span, frames)):
        at = b * frames + t
        x = load_row(Z + at * MICS * bins + f, bins, f < bins, MICS)
        for s in tl.static_range(ROWS):
            r, row = inner(dot(w[s], x), dot(q[s], x)), at * rows + s0 + s
            if POOLED:
                tl.store(R + row * tl.cdiv(bins, BLOCK) + block, tl.sum(r, 0), s0 + s < rows)
            else:
                tl.store(R + row * bins + f, r, (f < bins) & (s0 + s < rows))


@kernel
def moment(
    W: Tensor, G: Tensor, Z: Tensor, sums: Tensor,
    lengths: Tensor, frames: Tensor, span: Tensor, bins: Tensor, rows: Tensor,
    ROWS: tl.constexpr, MICS: tl.constexpr, BLOCK: tl.constexpr, POOLED: tl.constexpr,
) -> None:  # fmt: skip
    b, slot, first, s0, f = _place(frames, span, bins, rows, ROWS, BLOCK)
    w = load_matrix(W + (b * rows + s0) * MICS * bins + f, bins, f < bins, rows - s0, ROWS, MICS)
    total = zeros(ROWS, MICS, BLOCK, tl.float32)
    for t in range(first, tl.minimum(first + span, tl.load(lengths + b).to(tl.int32))):
        at = b * frames + t
        x = load_row(Z + at * MICS * bins + f, bins, f < bins, MICS)
        added = ()
        for s in tl.static_range(ROWS):
            g = _weight(G, at * rows + s0 + s, f, bins, s0 + s < rows, POOLED)
            added += (add_outer(total[s], scale(g, dot(w[s], x)), x),)
        total = added
    for s in tl.static_range(ROWS):
        target = sums + (slot * rows + s0 + s) * MICS * bins + f
        store_row(target, bins, total[s], (f < bins) & (s0 + s < rows))


@kernel
def covariances(
    G: Tensor, Z: Tensor, sums: Tensor,
    lengths: Tensor, frames: Tensor, span: Tensor, bins: Tensor, rows: Tensor,
    ROWS: tl.constexpr, MICS: tl.constexpr, BLOCK: tl.constexpr, POOLED: tl.constexpr,
) -> None:  # fmt: skip
    """A packed matrix for each row of weights."""
    b, slot, first, s0, f = _place(frames, span, bins, rows, ROWS, BLOCK)
    total = ()
    for _ in tl.static_range(ROWS * MICS * MICS):
        total += (tl.zeros((BLOCK,), tl.float32),)
    for t in range(first, tl.minimum(first + span, tl.load(lengths + b).to(tl.int32))):
        at = b * frames + t
        x = load_row(Z + at * MICS * bins + f, bins, f < bins, MICS)
        added = ()
        for s in tl.static_range(ROWS):
            g = _weight(G, at * rows + s0 + s, f, bins, s0 + s < rows, POOLED)
            for i in tl.static_range(MICS):
                y = scale(g, x[i])
                for j in tl.static_range(MICS):
                    if j <= i:
                        added += (total[len(added)] + y[0] * x[j][0] + y[1] * x[j][1],)
                    else:
                        added += (total[len(added)] + y[1] * x[j][0] - y[0] * x[j][1],)
        total = added
    for k in tl.static_range(ROWS * MICS * MICS):
        target = sums + ((slot * rows + s0) * MICS * MICS + k) * bins + f
        tl.store(target, total[k], (f < bins) & (s0 + k // (MICS * MICS) < rows))


@kernel
def covariance_rows(
    G: Tensor, Z: Tensor, sums: Tensor,
    lengths: Tensor, frames: Tensor, span: Tensor, bins: Tensor, rows: Tensor,
    ROWS: tl.constexpr, MICS: tl.constexpr, BLOCK: tl.constexpr, POOLED: tl.constexpr,
) -> None:  # fmt: skip
    """The same where a thread cannot hold a matrix. `rows` counts those of all the matrices."""
    b, slot, first, r0, f = _place(frames, span, bins, rows, ROWS, BLOCK)
    total = ()
    for _ in tl.static_range(ROWS * MICS):
        total += (tl.zeros((BLOCK,), tl.float32),)
    for t in range(first, tl.minimum(first + span, tl.load(lengths + b).to(tl.int32))):
        at = b * frames + t
        x = load_row(Z + at * MICS * bins + f, bins, f < bins, MICS)
        added = ()
        for r in tl.static_range(ROWS):
            i = (r0 + r) % MICS
            g = _weight(G, at * (rows // MICS) + (r0 + r) // MICS, f, bins, r0 + r < rows, POOLED)
            y = scale(g, load(Z + (at * MICS + i) * bins + f, f < bins))
            for j in tl.static_range(MICS):
                turned = tl.where(j <= i, y[0], y[1]), tl.where(j <= i, y[1], -y[0])
                added += (total[len(added)] + turned[0] * x[j][0] + turned[1] * x[j][1],)
        total = added
    for k in tl.static_range(ROWS * MICS):
        target = sums + ((slot * rows + r0) * MICS + k) * bins + f
        tl.store(target, total[k], (f < bins) & (r0 + k // MICS < rows))


@kernel
def energy(
    Z: Tensor, R: Tensor,
    lengths: Tensor, frames: Tensor, span: Tensor, bins: Tensor, rows: Tensor,
    ROWS: tl.constexpr, MICS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    b, _, first, _, f = _place(frames, span, bins, rows, ROWS, BLOCK)
    for t in range(first, tl.minimum(first + span, frames)):
        at = b * frames + t
        x, r = (
            load_row(Z + at * MICS * bins + f, bins, f < bins, MICS),
            tl.zeros((BLOCK,), tl.float32),
        )
        for m in tl.static_range(MICS):
            r += inner(x[m], x[m])
        tl.store(R + at * bins + f, r, f < bins)


@kernel
def spread(
    A: Tensor, G: Tensor, W: Tensor, Z: Tensor, out: Tensor,
    lengths: Tensor, frames: Tensor, span: Tensor, bins: Tensor, rows: Tensor,
    ROWS: tl.constexpr, MICS: tl.constexpr, BLOCK: tl.constexpr, POOLED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Adds to so many channels of `out` as A has COLUMNS, for at most ROWS rows."""
    b, _, first, _, f = _place(frames, span, bins, rows, ROWS, BLOCK)
    a = load_matrix(A + b * rows * COLUMNS * bins + f, bins, f < bins, rows, ROWS, COLUMNS)
    w = load_matrix(W + b * rows * MICS * bins + f, bins, f < bins, rows, ROWS, MICS)
    for t in range(first, tl.minimum(first + span, tl.load(lengths + b).to(tl.int32))):
        at = b * frames + t
        x = load_row(Z + at * MICS * bins + f, bins, f < bins, MICS)
        total = load_row(out + at * MICS * bins + f, bins, f < bins, COLUMNS)
        for s in tl.static_range(ROWS):
            g = _weight(G, at * rows + s, f, bins, s < rows, POOLED)
            total = add_outer(total, scale(g, dot(w[s], x)), a[s])
        store_row(out + at * MICS * bins + f, bins, total, f < bins)


@kernel
def power_law_moment(
    W: Tensor, coeffs: Tensor, Z: Tensor, sums: Tensor,
    lengths: Tensor, frames: Tensor, span: Tensor, bins: Tensor, rows: Tensor,
    PIECES: tl.constexpr, MICS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """One row and all bins, in PIECES blocks. A frame is read once and stays in registers."""
    b, slot, first, s, f = _place(frames, span, 1, rows, 1, BLOCK)
    offset, slope, exponent = (
        tl.load(coeffs),
        tl.load(coeffs + 1),
        tl.load(coeffs + 2),
    )
    w = _load_pieces(W + (b * rows + s) * MICS * bins, f, bins, PIECES, MICS, BLOCK)
    total = zeros(PIECES, MICS, BLOCK, tl.float32)
    end = tl.minimum(first + span, tl.load(lengths + b).to(tl.int32))
    for t in tl.range(first, end, num_stages=STAGES):
        x = _load_pieces(Z + (b * frames + t) * MICS * bins, f, bins, PIECES, MICS, BLOCK)
        y = ()
        r = tl.zeros((BLOCK,), tl.float32)
        for p in tl.static_range(PIECES):
            y += (dot(w[p], x[p]),)
            r += inner(y[p], y[p])
        g = tl.exp2(-exponent * tl.log2(offset + slope * tl.sum(r, 0)))
        added = ()
        for p in tl.static_range(PIECES):
            added += (add_outer(total[p], scale(g, y[p]), x[p]),)
        total = added
    for p in tl.static_range(PIECES):
        target = sums + (slot * rows + s) * MICS * bins + p * BLOCK + f
        store_row(target, bins, total[p], p * BLOCK + f < bins)


@triton.jit
def _load_pieces(
    start: Tensor, f: Tensor, bins: Tensor,
    PIECES: tl.constexpr, MICS: tl.constexpr, BLOCK: tl.constexpr,
) -> Matrix:  # fmt: skip
    pieces = ()
    for p in tl.static_range(PIECES):
        pieces += (load_row(start + p * BLOCK + f, bins, p * BLOCK + f < bins, MICS),)
    return pieces

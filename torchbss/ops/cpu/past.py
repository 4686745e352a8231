"""Passes over stacked frames, x̄(t) = [x(t − lag) for each lag], without ever stacking them.

A task is one block of bins. It copies a stretch of frames at a time to planes, (row, 2, frame,
LANES), which stay in the first cache and in which a tile may start at any frame.
"""

import numpy as np

from ..plain import ROUNDING
from .jit import inline, kernel, task
from .layout import Array, aligned, look_ahead, to_tiles, weight
from .matrix import as_matrix, divide, substitute
from .simd import (
    FRAMES,
    LANES,
    accumulate,
    add_product,
    assemble,
    broadcast,
    conj,
    load,
    place,
    prefetch,
    store,
    window,
    zeros,
)
from .threads import parallel_for

RUNS = 16  # in a stretch
LOADING = ROUNDING[4]


@task
def _planes(rows: int, lags: Array) -> tuple[Array, int]:
    """Room for a stretch and for all that the lags reach, and the runs of it that come before."""
    before = after = 0
    for lag in lags:
        before, after = max(before, -(-lag // FRAMES)), max(after, -(lag // FRAMES))
    return aligned((rows, 2, (before + RUNS + after) * FRAMES, LANES), np.float32), before


@task
def _copy(Z: Array, b: int, block: int, first: int, planes: Array) -> None:
    for k in range(planes.shape[2] // FRAMES):
        for m in range(Z.shape[3]):
            if 0 <= first + k < Z.shape[1]:
                place(planes, (m, 0, k * FRAMES), load(Z, (b, first + k, block, m)))
            else:
                place(planes, (m, 0, k * FRAMES), zeros())


@inline
def _dot(A: Array, i: int, start: int, B: Array, j: int, other: int, runs: int) -> Array:
    """Σ a conj(b) along two rows of planes, as a tile that is still to be summed."""
    total = zeros()
    for k in range(runs):
        a, b = window(A, (i, 0, start + k * FRAMES)), window(B, (j, 0, other + k * FRAMES))
        total = add_product(total, a, conj(b))
    return total


@task
def _correlate(k: int, lengths: Array, lags: Array, Y: Array, Z: Array, out: Array) -> None:
    (b, block), rows, mics = divmod(k, Z.shape[2]), Y.shape[3], Z.shape[3]
    sums, end = aligned((rows, len(lags) * mics, 2, LANES), np.float32), -(-lengths[b] // FRAMES)
    (x, before), y = _planes(mics, lags), aligned((rows, 2, RUNS * FRAMES, LANES), np.float32)
    for first in range(0, end, RUNS):
        _copy(Z, b, block, first - before, x)
        _copy(Y, b, block, first, y)
        runs = min(RUNS, end - first)
        for s, tap in np.ndindex(rows, len(lags)):
            start = before * FRAMES - lags[tap]
            for m in range(mics):
                accumulate(sums, (s, tap * mics + m), _dot(y, s, 0, x, m, start, runs))
    for f, s, n in np.ndindex(min(LANES, out.shape[1] - block * LANES), *sums.shape[:2]):
        out[b, block * LANES + f, s, n] = complex(sums[s, n, 0, f], sums[s, n, 1, f])


@task
def _terms(W: Array, lags: Array, mics: int) -> tuple[Array, Array]:
    """For each row of a block's filters: the column, microphone and lag of each entry that is not
    zero, and their number. A prediction's filters start with the identity.
    """
    terms, counts = aligned((*W.shape[:2], 3), np.int64), aligned((len(W),), np.int64)
    for s, n in np.ndindex(W.shape[:2]):
        k = counts[s]
        terms[s, k, 0], terms[s, k, 1], terms[s, k, 2] = n, n % mics, lags[n // mics]
        for f in range(LANES):
            if W[s, n, 0, f] != 0 or W[s, n, 1, f] != 0:
                counts[s] = k + 1
    return terms, counts


@task
def _project(k: int, lengths: Array, lags: Array, W: Array, Z: Array, Y: Array) -> None:
    (b, block), mics = divmod(k, Z.shape[2]), Z.shape[3]
    x, before = _planes(mics, lags)
    terms, counts = _terms(W[b, block], lags, mics)
    for first in range(0, Z.shape[1], RUNS):
        _copy(Z, b, block, first - before, x)
        for s in range(W.shape[2]):
            for run in range(first, min(first + RUNS, Z.shape[1])):
                prefetch(Z, (b, run + RUNS, block, s % mics))
                prefetch(Y, (b, run + RUNS, block, s))
                y, now = zeros(), (before + run - first) * FRAMES
                for n in range(counts[s]):
                    w = broadcast(W, (b, block, s, terms[s, n, 0]))
                    y = add_product(y, w, window(x, (terms[s, n, 1], 0, now - terms[s, n, 2])))
                store(Y, (b, run, block, s), y)
    for t in range(lengths[b], Z.shape[1] * FRAMES):
        for s, part, f in np.ndindex(W.shape[2], 2, LANES):
            Y[b, t // FRAMES, block, s, part, t % FRAMES, f] = 0


@task
def _covariance(length: int, lags: Array, G: Array, Z: Array, b: int, block: int, R: Array) -> None:
    """Row i of R gets Σ g x̄ᵢ x̄ⱼ* for j ≤ i. Rows past those of x̄ are of the frame itself.

    A tile holds two rows by two columns of R, so each number that is read serves twice.
    """
    mics, end, size = Z.shape[3], -(-length // FRAMES), R.shape[1]
    x, before = _planes(mics, lags)
    weights = aligned((RUNS, FRAMES, LANES), np.float32)
    weighted = aligned((2, 2, RUNS * FRAMES, LANES), np.float32)
    sums = aligned(((len(R) + 1) // 2, (size + 1) // 2, 2, FRAMES, LANES), np.float32)
    starts, channels = aligned((len(R) + 1,), np.int64), aligned((len(R) + 1,), np.int64)
    for n in range(len(starts)):
        starts[n], channels[n] = before * FRAMES - (lags[n // mics] if n < size else 0), n % mics
    for first in range(0, end, RUNS):
        _copy(Z, b, block, first - before, x)
        runs = min(RUNS, end - first)
        for k in range(runs):
            store(weights, (k,), weight(G, b, first + k, block, 0))
        for t, f in np.ndindex(max((first + runs) * FRAMES - length, 0), LANES):
            weights[runs - 1, FRAMES - 1 - t, f] = 0
        for i in range(len(sums)):
            for k in range(i * RUNS // len(sums), (i + 1) * RUNS // len(sums)):
                look_ahead(Z, b, first + RUNS + k, block)
            for row in range(2):
                mic, start = channels[2 * i + row], starts[2 * i + row]
                for k in range(runs):
                    tile = load(weights, (k,)) * window(x, (mic, 0, start + k * FRAMES))
                    place(weighted, (row, 0, k * FRAMES), tile)
            for j in range(min(i + 1, sums.shape[1])):
                m, n, s, r = channels[2 * j], channels[2 * j + 1], starts[2 * j], starts[2 * j + 1]
                total = load(sums, (i, j))
                for t in range(runs * FRAMES):
                    top, bottom, left, right = (0, 0, t), (1, 0, t), (m, 0, s + t), (n, 0, r + t)
                    rows = assemble(weighted, (top, top, bottom, bottom))
                    total = add_product(total, rows, conj(assemble(x, (left, right, left, right))))
                store(sums, (i, j), total)
    for i in range(len(R)):
        for j in range(min(i + 1, size)):
            for part in range(2):
                for f in range(LANES):
                    R[i, j, part, f] = sums[i // 2, j // 2, part, 2 * (i % 2) + j % 2, f]


@task
def _regress(
    k: int, lengths: Array, lags: Array, G: Array, ridge: Array, B: Array, Z: Array, out: Array
) -> None:
    (b, block), mics, size = divmod(k, Z.shape[2]), Z.shape[3], ridge.shape[2]
    lanes = min(LANES, out.shape[1] - block * LANES)
    R, last = aligned((size + mics + 1, size, 2, LANES), np.float32), size + mics
    _covariance(lengths[b], lags, G, Z, b, block, R[: size if len(B) else last])
    rounding = aligned((size, LANES), np.float32)
    for f, n in np.ndindex(lanes, size):
        rounding[n, f] = LOADING * R[n, n, 0, f]
        R[n, n, 0, f] += rounding[n, f] + ridge[b, block * LANES + f, n]
        for m in range(mics * (len(B) > 0)):
            entry = B[b, block * LANES + f, m, n]
            R[size + m, n, 0, f], R[size + m, n, 1, f] = entry.real, entry.imag
    divide(as_matrix(R[size:last]), as_matrix(R[:size]), 0.0)
    for m, n, f in np.ndindex(mics, size, LANES):
        R[last, n, 0, f] += rounding[n, f] * R[size + m, n, 0, f]
        R[last, n, 1, f] += rounding[n, f] * R[size + m, n, 1, f]
    substitute(as_matrix(R[last:]), as_matrix(R[:size]))
    for f, n in np.ndindex(lanes, size):
        for m in range(mics):
            out[b, block * LANES + f, m, n] = complex(R[size + m, n, 0, f], R[size + m, n, 1, f])
        gain = R[n, n, 0, f] ** -0.5 if R[n, n, 0, f] > 0 else 0  # from L D Lᴴ to Cholesky's
        out[b, block * LANES + f, mics, n] = gain * complex(R[last, n, 0, f], R[last, n, 1, f])


@task
def _recurse(
    k: int, lags: Array, G: Array, keep: Array, ridge: Array, C: Array, Z: Array, held: tuple
) -> None:
    (old, new, out), (b, block), mics = held, divmod(k, Z.shape[2]), Z.shape[3]
    size, first = out.shape[3], block * LANES
    lanes = min(LANES, out.shape[1] - first)
    R = aligned((size + mics, size, 2, LANES), np.float32)
    _covariance(G.shape[1], lags, G, Z, b, block, R)
    (group, lane), row = divmod(first, old.shape[3]), 0
    for i in range(size + mics):
        for j in range(min(i + 1, size)):
            for part in range(2):
                for f in range(LANES):
                    R[i, j, part, f] += keep[b] * old[b, group, row, np.uint64(lane + f)]
                    new[b, group, row, np.uint64(lane + f)] = R[i, j, part, f]
                row += 1
    for f, tap, i in np.ndindex(lanes, len(lags), mics):
        n, scale = tap * mics + i, ridge[b, first + f, tap]
        R[n, n, 0, f] += LOADING * R[n, n, 0, f]
        for j in range(i + 1):
            R[n, n - i + j, 0, f] += scale * C[b, first + f, i, j].real
            R[n, n - i + j, 1, f] += scale * C[b, first + f, i, j].imag
    divide(as_matrix(R[size:]), as_matrix(R[:size]), 0.0)
    for f, m, n in np.ndindex(lanes, mics, size):
        out[b, first + f, m, n] = complex(R[size + m, n, 0, f], R[size + m, n, 1, f])


@kernel
def correlate(threads: int, lengths: Array, lags: Array, Y: Array, Z: Array, out: Array) -> None:
    parallel_for(threads, len(Z) * Z.shape[2], _correlate, (lengths, lags, Y, Z, out))


@kernel
def project(threads: int, lengths: Array, lags: Array, W: Array, Z: Array, Y: Array) -> None:
    parallel_for(threads, len(Z) * Z.shape[2], _project, (lengths, lags, to_tiles(W), Z, Y))


@kernel
def regress(
    threads: int,
    lengths: Array,
    lags: Array,
    G: Array,
    ridge: Array,
    B: Array,
    Z: Array,
    out: Array,
) -> None:
    parallel_for(threads, len(Z) * Z.shape[2], _regress, (lengths, lags, G, ridge, B, Z, out))


@kernel
def recurse(
    threads: int, lags: Array, G: Array, keep: Array, ridge: Array, C: Array, Z: Array, *held: Array
) -> None:
    parallel_for(threads, len(Z) * Z.shape[2], _recurse, (lags, G, keep, ridge, C, Z, held))

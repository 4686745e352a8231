"""The passes over the data, in Numba."""

import numpy as np

from .jit import kernel, task
from .layout import AHEAD, Array, aligned, gather, look_ahead, output, reach_of, to_tiles, weight
from .simd import (
    FRAMES,
    LANES,
    SIZE,
    accumulate,
    accumulate_product,
    add_product,
    broadcast,
    conj,
    fetch,
    fetch_across,
    load,
    pooled,
    prefetch,
    prefetch_line,
    put,
    real,
    store,
    widen,
    zeros,
)
from .threads import parallel_for


@task
def _pack(k: int, spans: Array, lengths: Array, X: Array, Z: Array) -> None:
    b, first, end = spans[k]
    # Follow the source through memory: by frames if its bins are adjacent, and else by bins.
    along_bins, along_frames = X.strides[3] == X.itemsize, X.strides[1] == X.itemsize
    together = 1 if along_bins else 16
    for start in range(first, end, together):
        for m, block in np.ndindex(Z.shape[3], Z.shape[2]):
            lanes = min(LANES, X.shape[3] - block * LANES)
            for run in range(start, min(start + together, end)):
                frames = min(FRAMES, lengths[b] - run * FRAMES)
                corner = b, run * FRAMES, m, block * LANES
                if along_bins and frames == FRAMES:
                    prefetch(X, (b, (run + 1) * FRAMES, m, block * SIZE))
                    store(Z, (b, run, block, m), fetch(X, corner))
                elif along_frames and frames == FRAMES and lanes == LANES:
                    store(Z, (b, run, block, m), fetch_across(X, corner))
                else:
                    store(Z, (b, run, block, m), zeros())
                    for t, f in np.ndindex(max(frames, 0), lanes):
                        x = X[b, run * FRAMES + t, m, block * LANES + f]
                        Z[b, run, block, m, 0, t, f], Z[b, run, block, m, 1, t, f] = x.real, x.imag


@task
def _unpack(k: int, spans: Array, lengths: Array, Z: Array, X: Array) -> None:
    b, first, end = spans[k]
    for run in range(first, end):
        for block, m in np.ndindex(Z.shape[2], Z.shape[3]):
            put(X, (b, run * FRAMES, m, block * LANES), load(Z, (b, run, block, m)))
    for t in range(max(first * FRAMES, lengths[b]), min(end * FRAMES, X.shape[1])):
        for m, f in np.ndindex(X.shape[2], X.shape[3]):
            X[b, t, m, f] = 0


@task
def _correlate(k: int, lengths: Array, Y: Array, Z: Array, hermitian: bool, out: Array) -> None:
    """A task is one block of bins. If Y is Z, only the lower triangle is summed."""
    (b, block), rows, mics = divmod(k, Z.shape[2]), Y.shape[3], Z.shape[3]
    sums = aligned((rows, mics, 2, LANES), np.float64)
    for run in range(-(-lengths[b] // FRAMES)):
        for s in range(rows):
            prefetch(Y, (b, run + AHEAD, block, s))
            for m in range(s if hermitian else mics):  # There are too few registers to keep y.
                y, x = widen(load(Y, (b, run, block, s))), widen(load(Z, (b, run, block, m)))
                accumulate_product(sums, (s, m), y, conj(x))
            if hermitian:
                y = widen(load(Y, (b, run, block, s)))
                accumulate(sums, (s, s), real(y * conj(y)))
    for f in range(min(LANES, out.shape[1] - block * LANES)):
        for s, m in np.ndindex(rows, mics):
            i, j, sign = (m, s, -1) if hermitian and m > s else (s, m, 1)
            out[b, block * LANES + f, s, m] = complex(sums[i, j, 0, f], sign * sums[i, j, 1, f])


@task
def _weighted_sums(sources: int, length: int, G: Array, Z: Array, b: int, block: int) -> Array:
    """Up to the diagonal, (mic, mic, source, 2, LANES)."""
    mics = Z.shape[3]
    sums = aligned((mics, mics, sources, 2, LANES), np.float32)
    weights = aligned((sources, FRAMES, LANES), np.float32)
    for run in range(-(-length // FRAMES)):
        for s in range(sources):
            store(weights, (s,), weight(G, b, run, block, s))
            for t in range(FRAMES * (G.shape[3] > 1)):
                prefetch_line(G, (b, (run + 2 * AHEAD) * FRAMES + t, s, block * LANES))
        for i in range(mics):
            prefetch(Z, (b, run + AHEAD, block, i))
            x = load(Z, (b, run, block, i))
            for s in range(sources):
                accumulate_product(sums, (i, i, s), load(weights, (s,)), real(x * conj(x)))
            if sources == 1:  # Weighing x first saves a third of the work.
                x = load(weights, (0,)) * x
                for j in range(i):
                    accumulate_product(sums, (i, j, 0), x, conj(load(Z, (b, run, block, j))))
                continue
            for j in range(i):  # There are too few registers to keep x.
                product = load(Z, (b, run, block, i)) * conj(load(Z, (b, run, block, j)))
                for s in range(sources):
                    accumulate_product(sums, (i, j, s), load(weights, (s,)), product)
    return sums


@task
def _covariances(k: int, lengths: Array, G: Array, Z: Array, out: Array) -> None:
    """A task is one block of bins, whose sums then stay in the first cache."""
    (b, block), sources, mics = divmod(k, Z.shape[2]), G.shape[2], Z.shape[3]
    if sources == 2:  # The usual number gets code of its own, without loops over them.
        sums = _weighted_sums(2, lengths[b], G, Z, b, block)
    else:
        sums = _weighted_sums(sources, lengths[b], G, Z, b, block)
    for f in range(min(LANES, out.shape[1] - block * LANES)):
        for s, i, j in np.ndindex(sources, mics, mics):
            entry = sums[i, j, s, 0, f] if j <= i else -sums[j, i, s, 1, f]
            out[b, block * LANES + f, s, i, j] = entry


@task
def _energy(k: int, spans: Array, Z: Array, R: Array) -> None:
    b, first, end = spans[k]
    for run in range(first, end):
        for block in range(Z.shape[2]):
            total = real(zeros())
            for m in range(Z.shape[3]):
                prefetch(Z, (b, run, block + AHEAD, m))
                x = load(Z, (b, run, block, m))
                total += real(x * conj(x))
            put(R, (b, run * FRAMES, 0, block * LANES), total)


@task
def _project(k: int, spans: Array, W: Array, reach: Array, Z: Array, add: bool, Y: Array) -> None:
    b, first, end = spans[k]
    outputs = aligned((W.shape[2], 2, FRAMES, LANES), np.float32)  # Y may be Z
    for run in range(first, end):
        for block in range(Z.shape[2]):
            look_ahead(Z, b, run, block + AHEAD)
            for s in range(W.shape[2]):
                store(outputs, (s,), output(W, Z, b, run, block, s, reach[s, 0], reach[s, 1]))
            for s in range(W.shape[2]):
                y = load(outputs, (s,))
                store(Y, (b, run, block, s), y + load(Y, (b, run, block, s)) if add else y)


@task
def _power(k: int, spans: Array, W: Array, Q: Array, reach: Array, Z: Array, R: Array) -> None:
    (b, first, end), same, rows = spans[k], Q is W, W.shape[2]
    sums = aligned((rows, FRAMES, LANES), np.float32)
    for run in range(first, end):
        for s in range(rows):
            store(sums, (s,), real(zeros()))
        for block in range(Z.shape[2]):
            look_ahead(Z, b, run, block + AHEAD)
            for s in range(rows):
                y = output(W, Z, b, run, block, s, reach[s, 0], reach[s, 1])
                q = y
                if not same:  # `output`, but a call in a branch would count references here.
                    q = zeros()
                    for m in range(Z.shape[3]):
                        q = add_product(
                            q, broadcast(Q, (b, block, s, m)), load(Z, (b, run, block, m))
                        )
                if R.shape[3] > 1:
                    put(R, (b, run * FRAMES, s, block * LANES), real(y * conj(q)))
                else:
                    store(sums, (s,), add_product(load(sums, (s,)), y, conj(q)))
        for s in range(rows * (R.shape[3] == 1)):
            put(R, (b, run * FRAMES, s, 0), pooled(load(sums, (s,))))


@task
def _moment(k: int, spans: Array, W: Array, G: Array, Z: Array, sums: Array) -> None:
    (b, first, end), mics = spans[k], Z.shape[3]
    for run in range(first, end):
        for block in range(Z.shape[2]):
            look_ahead(Z, b, run, block + AHEAD)
            for s in range(W.shape[2]):
                score = weight(G, b, run, block, s) * output(W, Z, b, run, block, s, 0, mics)
                for m in range(mics):
                    x = load(Z, (b, run, block, m))
                    accumulate_product(sums, (k, block, s, m), score, conj(x))


@task
def _spread(k: int, spans: Array, A: Array, G: Array, W: Array, Z: Array, total: Array) -> None:
    (b, first, end), mics = spans[k], Z.shape[3]
    scores = aligned((W.shape[2], 2, FRAMES, LANES), np.float32)
    for run in range(first, end):
        for block in range(Z.shape[2]):
            look_ahead(Z, b, run, block + AHEAD)
            for s in range(W.shape[2]):
                y = output(W, Z, b, run, block, s, 0, mics)
                store(scores, (s,), weight(G, b, run, block, s) * y)
            for m in range(mics):
                prefetch(total, (b, run, block + AHEAD, m))
                x = load(total, (b, run, block, m))
                for s in range(W.shape[2]):
                    x = add_product(x, conj(broadcast(A, (b, block, s, m))), load(scores, (s,)))
                store(total, (b, run, block, m), x)


@task
def _forms(k: int, spans: Array, H: Array, Z: Array, R: Array) -> None:
    """H is Hermitian and flattened. Each pair of microphones is taken once. R starts at zero."""
    (b, first, end), mics, per_bin = spans[k], Z.shape[3], R.shape[3] > 1
    totals = aligned((H.shape[2], FRAMES, LANES), np.float32)
    for block in range(Z.shape[2]):  # outermost, so that its matrices stay in the first cache
        for run in range(first, end):
            for i in range(mics):
                prefetch(Z, (b, run + AHEAD, block, i))
                for j in range(i + 1):
                    product = conj(load(Z, (b, run, block, i))) * load(Z, (b, run, block, j))
                    for s in range(H.shape[2]):
                        h = broadcast(H, (b, block, s, i * mics + j))
                        h = h if i == j else h + h
                        store(totals, (s,), add_product(load(totals, (s,)), h, product))
            for s in range(H.shape[2]):
                total, index = load(totals, (s,)), (b, run * FRAMES, s, block * LANES * per_bin)
                put(R, index, total if per_bin else fetch(R, index) + pooled(total))
                store(totals, (s,), real(zeros()))


@task
def _spread_forms(
    k: int, spans: Array, H: Array, reach: Array, G: Array, Z: Array, total: Array
) -> None:
    (b, first, end), rows, mics = spans[k], H.shape[2], Z.shape[3]
    weights = aligned((rows, FRAMES, LANES), np.float32)
    for block in range(Z.shape[2]):
        for run in range(first, end):
            for s in range(rows):
                store(weights, (s,), weight(G, b, run, block, s))
            for i in range(mics):
                prefetch(Z, (b, run + AHEAD, block, i))
                prefetch(total, (b, run + AHEAD, block, i))
                for j in range(reach[i, 0], i + 1):
                    h = zeros()
                    for s in range(rows):
                        entry = broadcast(H, (b, block, s, i * mics + j))
                        h = add_product(h, load(weights, (s,)), entry)
                    row, column = (b, run, block, i), (b, run, block, j)
                    store(total, row, add_product(load(total, row), h, load(Z, column)))
                    if j < i:
                        store(
                            total, column, add_product(load(total, column), conj(h), load(Z, row))
                        )


@task
def _covariances_adjoint(
    k: int, spans: Array, H: Array, G: Array, Z: Array, total: Array, R: Array
) -> None:
    """H holds the rows of all the matrices. Each y = H x serves both results."""
    (b, first, end), rows, mics = spans[k], G.shape[2], Z.shape[3]
    held = aligned((2, rows, FRAMES, LANES), np.float32)  # the forms so far, and the weights
    for run in range(first, end):
        for block in range(Z.shape[2]):
            look_ahead(Z, b, run, block + AHEAD)
            look_ahead(total, b, run, block + AHEAD)
            for s in range(rows):
                store(held, (1, s), weight(G, b, run, block, s))
                for i in range(mics):
                    y, at = output(H, Z, b, run, block, s * mics + i, 0, mics), (b, run, block, i)
                    store(held, (0, s), add_product(load(held, (0, s)), y, conj(load(Z, at))))
                    store(total, at, add_product(load(total, at), load(held, (1, s)), y))
                if R.shape[3] > 1 or block == Z.shape[2] - 1:
                    forms = load(held, (0, s))
                    index = b, run * FRAMES, s, block * LANES * (R.shape[3] > 1)
                    put(R, index, forms if R.shape[3] > 1 else pooled(forms))
                    store(held, (0, s), real(zeros()))


@kernel
def pack(threads: int, spans: Array, lengths: Array, X: Array, Z: Array) -> None:
    parallel_for(threads, len(spans), _pack, (spans, lengths, X, Z))


@kernel
def unpack(threads: int, spans: Array, lengths: Array, Z: Array, X: Array) -> None:
    parallel_for(threads, len(spans), _unpack, (spans, lengths, Z, X))


@kernel
def correlate(threads: int, lengths: Array, Y: Array, Z: Array, same: bool, out: Array) -> None:
    parallel_for(threads, len(Z) * Z.shape[2], _correlate, (lengths, Y, Z, same, out))


@kernel
def covariances(threads: int, lengths: Array, G: Array, Z: Array, out: Array) -> None:
    parallel_for(threads, len(Z) * Z.shape[2], _covariances, (lengths, G, Z, out))


@kernel
def covariances_adjoint(
    threads: int, spans: Array, H: Array, G: Array, Z: Array, total: Array, R: Array
) -> None:
    parallel_for(threads, len(spans), _covariances_adjoint, (spans, to_tiles(H), G, Z, total, R))


@kernel
def energy(threads: int, spans: Array, Z: Array, R: Array) -> None:
    parallel_for(threads, len(spans), _energy, (spans, Z, R))


@kernel
def project(threads: int, spans: Array, W: Array, Z: Array, add: bool, Y: Array) -> None:
    parallel_for(threads, len(spans), _project, (spans, to_tiles(W), reach_of(W), Z, add, Y))


@kernel
def power(threads: int, spans: Array, W: Array, Q: Array, Z: Array, R: Array) -> None:
    tiled = to_tiles(W)
    other = tiled if Q is W else to_tiles(Q)
    parallel_for(threads, len(spans), _power, (spans, tiled, other, reach_of(W), Z, R))


@kernel
def moment(threads: int, spans: Array, W: Array, G: Array, Z: Array, out: Array) -> None:
    tiled = to_tiles(W)
    sums = aligned((len(spans), *tiled.shape[1:]), np.float32)
    parallel_for(threads, len(spans), _moment, (spans, tiled, G, Z, sums))
    gather(sums, spans, out)


@kernel
def spread(
    threads: int, spans: Array, A: Array, G: Array, W: Array, Z: Array, total: Array
) -> None:
    parallel_for(threads, len(spans), _spread, (spans, to_tiles(A), G, to_tiles(W), Z, total))


@kernel
def forms(threads: int, spans: Array, H: Array, Z: Array, R: Array) -> None:
    parallel_for(threads, len(spans), _forms, (spans, to_tiles(H), Z, R))


@kernel
def spread_forms(threads: int, spans: Array, H: Array, G: Array, Z: Array, total: Array) -> None:
    reach = reach_of(H.reshape(len(H), -1, Z.shape[3], Z.shape[3]))
    parallel_for(threads, len(spans), _spread_forms, (spans, to_tiles(H), reach, G, Z, total))

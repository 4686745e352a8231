"""Passes that find a power law's weights and use them, a run at a time while it is in cache."""

import numpy as np

from .jit import inline, kernel, task
from .layout import AHEAD, Array, aligned, gather, look_ahead, output, to_tiles
from .simd import (
    FRAMES,
    LANES,
    accumulate_product,
    add_product,
    broadcast,
    conj,
    load,
    pooled,
    prefetch,
    real,
    store,
    zeros,
)
from .threads import parallel_for


@inline
def _weigh(G: Array, coeffs: Array) -> None:
    """Turn powers (frame, LANES), still to be summed over lanes, into their weights."""
    for t in range(len(G)):
        r = np.float32(0)
        for f in range(LANES):
            r += G[t, f]
        base = coeffs[0] + coeffs[1] * r
        g = 1 / base if coeffs[2] == 1 else base ** -coeffs[2]
        for f in range(LANES):
            G[t, f] = g


@task
def _power_law_moment(k: int, spans: Array, W: Array, coeffs: Array, Z: Array, sums: Array) -> None:
    if W.shape[2] == 1:  # An extractor gets code of its own, without loops over the sources.
        _moment_of(1, k, spans, W, coeffs, Z, sums)
    else:
        _moment_of(W.shape[2], k, spans, W, coeffs, Z, sums)


@task
def _moment_of(
    sources: int, k: int, spans: Array, W: Array, coeffs: Array, Z: Array, sums: Array
) -> None:
    (b, first, end), blocks, mics = spans[k], W.shape[1], W.shape[3]
    Y = aligned((blocks, sources, 2, FRAMES, LANES), np.float32)
    G = aligned((sources, FRAMES, LANES), np.float32)
    by_frame = G.reshape(-1, LANES)
    for run in range(first, end):
        for s in range(sources):
            store(G, (s,), real(zeros()))
        for block in range(blocks):
            if sources > 1:  # With one, the processor looks ahead better by itself.
                look_ahead(Z, b, run, block + AHEAD)
            for s in range(sources):
                y = output(W, Z, b, run, block, s, 0, mics)
                store(Y, (block, s), y)
                store(G, (s,), add_product(load(G, (s,)), y, conj(y)))
        _weigh(by_frame, coeffs)
        for turn in range(blocks // 2, blocks // 2 + blocks):  # the most recently read half first
            block = turn if turn < blocks else turn - blocks
            for s in range(sources):
                score = load(G, (s,)) * load(Y, (block, s))
                for m in range(mics):
                    x = load(Z, (b, run, block, m))
                    accumulate_product(sums, (k, block, s, m), score, conj(x))


@task
def _power_law_adjoint(
    k: int, spans: Array, Q: Array, W: Array, coeffs: Array, Z: Array, total: Array, sums: Array
) -> None:
    """With y = W x, q = Q x and p = g q + 2 y ∂loss/∂r: Σ p xᴴ, and Wᴴ p + Qᴴ g y for `total`."""
    b, first, end = spans[k]
    blocks, sources, mics = W.shape[1:4]
    Y = aligned((blocks, sources, 2, 2, FRAMES, LANES), np.float32)
    G = aligned((3, sources, FRAMES, LANES), np.float32)  # r, ∂loss/∂g and g
    by_frame = G.reshape(3, -1, LANES)
    weights = by_frame[2]
    for run in range(first, end):
        for n, s in np.ndindex(3, sources):
            store(G, (n, s), real(zeros()))
        for block in range(blocks):
            look_ahead(Z, b, run, block + AHEAD)
            for s in range(sources):
                y = output(W, Z, b, run, block, s, 0, mics)
                store(Y, (block, s, 0), y)
                store(G, (2, s), add_product(load(G, (2, s)), y, conj(y)))
                q = output(Q, Z, b, run, block, s, 0, mics)
                store(Y, (block, s, 1), q)
                store(G, (1, s), add_product(load(G, (1, s)), load(Y, (block, s, 0)), conj(q)))
        for s in range(sources):
            store(G, (0, s), pooled(load(G, (2, s))))
            store(G, (1, s), pooled(load(G, (1, s))))
        _weigh(weights, coeffs)
        for t, f in np.ndindex(sources * FRAMES, LANES):
            slope = (
                -coeffs[2] * coeffs[1] * weights[t, f] / (coeffs[0] + coeffs[1] * by_frame[0, t, f])
            )
            by_frame[1, t, f] *= slope + slope
        for block in range(blocks):
            for s in range(sources):
                p = load(G, (2, s)) * load(Y, (block, s, 1))
                p = add_product(p, load(G, (1, s)), load(Y, (block, s, 0)))
                store(Y, (block, s, 1), p)
                store(Y, (block, s, 0), load(G, (2, s)) * load(Y, (block, s, 0)))
                for m in range(mics):
                    accumulate_product(sums, (k, block, s, m), p, conj(load(Z, (b, run, block, m))))
            for m in range(mics if total.size else 0):
                prefetch(total, (b, run, block + AHEAD, m))
                x = load(total, (b, run, block, m))
                for s in range(sources):
                    w, q = broadcast(W, (b, block, s, m)), broadcast(Q, (b, block, s, m))
                    x = add_product(x, conj(w), load(Y, (block, s, 1)))
                    x = add_product(x, conj(q), load(Y, (block, s, 0)))
                store(total, (b, run, block, m), x)


@kernel
def power_law_moment(
    threads: int, spans: Array, W: Array, coeffs: Array, Z: Array, out: Array
) -> None:
    tiled = to_tiles(W)
    sums = aligned((len(spans), *tiled.shape[1:]), np.float32)
    parallel_for(threads, len(spans), _power_law_moment, (spans, tiled, coeffs, Z, sums))
    gather(sums, spans, out)


@kernel
def power_law_adjoint(
    threads: int,
    spans: Array,
    Q: Array,
    W: Array,
    coeffs: Array,
    Z: Array,
    total: Array,
    out: Array,
) -> None:
    tiled = to_tiles(W)
    sums = aligned((len(spans), *tiled.shape[1:]), np.float32)
    parallel_for(
        threads, len(spans), _power_law_adjoint, (spans, to_tiles(Q), tiled, coeffs, Z, total, sums)
    )
    gather(sums, spans, out)

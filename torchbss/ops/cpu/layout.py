"""How the Numba kernels hold their data, and what they share.

Frames are grouped in runs of FRAMES and bins in blocks of LANES, both padded with zeros, so that a
pass reads memory front to back and needs no masks:

    spectra   (batch, run, block, channel, 2, FRAMES, LANES)
    matrices  (batch, block, row, column, 2, LANES)

Weights, powers and unpacked spectra are ordinary arrays, (batch, frame, row, bin or 1).

A task covers one span (item, first run, end run). Sums over frames are kept per span and added in
order, so a result depends neither on the thread count nor on the rest of the batch.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from numpy.typing import NDArray

from .jit import inline, task
from .simd import (
    FRAMES,
    LANES,
    add_product,
    broadcast,
    fetch,
    first_bin,
    load,
    prefetch,
    zeros,
)

Array = NDArray

AHEAD = 2  # blocks or runs; what lies so far on is asked for before it is needed


@intrinsic
def aligned(_: Any, shape: Any, dtype: types.NumberClass) -> Any:
    """Like np.zeros, but starting on a cache line: a vector across two costs two loads.

    It also takes no time to compile, where NumPy's functions take some for each number of axes.
    """
    kind = types.Array(dtype.dtype, len(shape), "C")

    def codegen(context: Any, builder: ir.IRBuilder, _: Any, values: Sequence[ir.Value]) -> Any:
        given = zip(cgutils.unpack_tuple(builder, values[0]), shape, strict=True)
        sizes = [context.cast(builder, size, own, types.intp) for size, own in given]
        itemsize = cgutils.intp_t(context.get_abi_sizeof(context.get_data_type(kind.dtype)))
        *strides, total = accumulate(reversed(sizes), builder.mul, initial=itemsize)
        memory = context.nrt.meminfo_alloc_aligned(builder, total, 64)
        array = context.make_array(kind)(context, builder)
        data = builder.bitcast(context.nrt.meminfo_data(builder, memory), array.data.type)
        cgutils.memset(builder, data, total, 0)
        context.populate_array(
            array, data=data, shape=sizes, strides=strides[::-1], itemsize=itemsize, meminfo=memory
        )
        return array._getvalue()

    return kind(shape, dtype), codegen


@task
def to_tiles(W: Array) -> Array:
    """Complex (batch, freq, row, column) in the layout of matrices."""
    batch, bins, rows, columns = W.shape
    out = aligned((batch, -(-bins // LANES), rows, columns, 2, LANES), np.float32)
    source = W.reshape(batch, bins, -1)
    target = out.reshape(batch, -1, rows * columns, 2, LANES)
    for b in range(batch):
        for f in range(bins):
            block, lane = divmod(np.uint64(f), np.uint64(LANES))
            for n in range(rows * columns):
                target[b, block, n, 0, lane] = source[b, f, n].real
                target[b, block, n, 1, lane] = source[b, f, n].imag
    return out


@task
def gather(sums: Array, spans: Array, out: Array) -> None:
    """Add up each item's spans and write them as complex (batch, freq, row, column)."""
    flat, target = sums.reshape(len(sums), -1), out.reshape(*out.shape[:2], -1)
    source = sums.reshape(*sums.shape[:2], -1, 2, LANES)
    for k in range(len(spans)):
        b = spans[k, 0]
        if k + 1 < len(spans) and spans[k + 1, 0] == b:
            so_far, following = flat[k], flat[k + 1]
            for n in range(len(so_far)):
                following[n] += so_far[n]
            continue
        for f in range(target.shape[1]):
            block, lane = divmod(np.uint64(f), np.uint64(LANES))
            for n in range(target.shape[2]):
                target[b, f, n] = complex(
                    source[k, block, n, 0, lane], source[k, block, n, 1, lane]
                )


@task
def reach_of(W: Array) -> Array:
    """Per row, its first and end column that are not zero throughout: many W are triangular."""
    out = aligned((W.shape[2], 2), np.int64)
    for s, m in np.ndindex(W.shape[2:]):
        for b, f in np.ndindex(W.shape[:2]):
            if W[b, f, s, m] != 0:
                out[s, 0], out[s, 1] = out[s, 0] if out[s, 1] else m, m + 1
                break
    return out


@inline
def look_ahead(Z: Array, b: int, run: int, block: int) -> None:
    """Ask for every channel of a tile that is needed soon."""
    for m in range(Z.shape[3]):
        prefetch(Z, (b, run, block, m))


@inline
def output(W: Array, Z: Array, b: int, run: int, block: int, s: int, first: int, end: int) -> Array:
    """One tile of y = W x, for row s and some of its columns."""
    y = zeros()
    for m in range(first, end):
        y = add_product(y, broadcast(W, (b, block, s, m)), load(Z, (b, run, block, m)))
    return y


@inline
def weight(G: Array, b: int, run: int, block: int, s: int) -> Array:
    per_bin = G.shape[3] > 1
    g = fetch(G, (b, run * FRAMES, s, block * LANES * per_bin))
    return g if per_bin else first_bin(g)

"""The rest of an OGIVE iteration in one launch, in place of some twenty small torch kernels.

A program holds (mic, bin) blocks, with the microphones padded to a power of two, ROOM.
"""

import triton
import triton.language as tl

from .kernels import Tensor
from .registers import Number, inner, load, store


@triton.jit(do_not_specialize=["spans", "bins"], do_not_specialize_on_alignment=["lr"])
def finish(
    sums: Tensor, V: Tensor, W: Tensor, Q: Tensor, basis: Tensor,
    delta: Tensor, lr: Tensor, spans: Tensor, bins: Tensor,
    MICS: tl.constexpr, ROOM: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`separators.ogive.gradient` for rows V = W @ basis, then the rule, in place on W and Q."""
    blocks = tl.cdiv(bins, BLOCK)
    b = (tl.program_id(0) // blocks).to(tl.int64)
    m = tl.arange(0, ROOM)[:, None]
    f = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    own, mask = (b * MICS + m) * bins + f, (m < MICS) & (f < bins)

    re, im = tl.zeros((ROOM, BLOCK), tl.float32), tl.zeros((ROOM, BLOCK), tl.float32)
    for span in tl.range(spans, loop_unroll_factor=4):
        part = load(sums + ((b * spans + span) * MICS + m) * bins + f, mask)
        re, im = re + part[0], im + part[1]
    v = load(V + own, mask)
    weighted = tl.sum(inner((re, im), v), 0, keep_dims=True) + 1e-20
    plain = tl.sum(inner(v, v), 0, keep_dims=True) + 1e-20
    d = re / weighted - v[0] / plain, im / weighted - v[1] / plain
    if basis is not None:
        d = _times_adjoint(d, basis + b * MICS * MICS * bins + m * bins + f, bins, m, mask, MICS)
    store(delta + own, d, mask)

    rate = tl.full((ROOM, BLOCK), tl.load(lr), tl.float32)
    if Q is not None:
        q = tl.load(Q + own, mask, other=1) + inner(d, d)
        tl.store(Q + own, q, mask)
        rate *= tl.rsqrt(q)
    w = load(W + own, mask)
    store(W + own, (w[0] - rate * d[0], w[1] - rate * d[1]), mask)


@triton.jit
def _times_adjoint(
    d: Number, first_row: Tensor, bins: Tensor, m: Tensor, mask: Tensor, MICS: tl.constexpr
) -> Number:
    re, im = tl.zeros_like(d[0]), tl.zeros_like(d[1])
    for i in tl.static_range(MICS):
        a = load(first_row + i * MICS * bins, mask)
        re = tl.where(m == i, tl.sum(inner(d, a), 0, keep_dims=True), re)
        im = tl.where(m == i, tl.sum(d[1] * a[0] - d[0] * a[1], 0, keep_dims=True), im)
    return re, im

"""What the Triton kernel of a fused function calls."""

from typing import TypeAlias

import triton
import triton.language as tl

Tensor: TypeAlias = tl.tensor


@triton.jit
def divide(a: Tensor, b: Tensor) -> Tensor:
    """Rounded as on a CPU, so that a threshold falls in the same place."""
    if a.dtype == tl.float32:
        return tl.div_rn(a, b)
    return a / b


@triton.jit
def root(x: Tensor) -> Tensor:
    """Likewise."""
    if x.dtype == tl.float32:
        return tl.sqrt_rn(x)
    return tl.sqrt(x)


@triton.jit
def sum_along(x: Tensor, AXIS: tl.constexpr) -> Tensor:
    return tl.sum(x, AXIS, keep_dims=True)


@triton.jit
def larger(a: Tensor, b: Tensor) -> Tensor:
    """NaN if there is one, as in torch."""
    return tl.where((b > a) | (b != b), b, a)


@triton.jit
def max_along(x: Tensor, AXIS: tl.constexpr) -> Tensor:
    """Likewise."""
    return tl.max(x, AXIS, keep_dims=True) + sum_along(tl.where(x != x, x, 0), AXIS)


@triton.jit
def ranked(rows: Tensor, size: Tensor, rank: Tensor, TERMS: tl.constexpr) -> Tensor:
    """The value with `rank` others under it, a bit at a time, as on the CPU."""
    REAL: tl.constexpr = rows.dtype.element_ty
    BITS: tl.constexpr = REAL.primitive_bitwidth
    WHOLE: tl.constexpr = tl.int32 if BITS == 32 else tl.int64
    infinity = tl.full((1, 1), float("inf"), REAL).to(WHOLE, bitcast=True)
    one = tl.full(rows.shape, 1, WHOLE)
    found = one << (BITS - 1)
    for bit in range(BITS):
        key = found ^ (one << (BITS - 1 - bit))
        bound = _unkey(key).to(REAL, bitcast=True)
        counts = tl.zeros((rows.shape[0], TERMS), tl.int32)
        for first in range(0, size, TERMS):
            at = first + tl.arange(0, TERMS)[None, :]
            counts += (tl.load(rows + at, at < size, float("inf")) < bound).to(tl.int32)
        found = tl.where(
            (tl.sum(counts, 1, keep_dims=True) <= rank) & (key <= infinity), key, found
        )
    return _unkey(found).to(REAL, bitcast=True)


@triton.jit
def _unkey(key: Tensor) -> Tensor:
    MAGNITUDE: tl.constexpr = (1 << (key.dtype.primitive_bitwidth - 1)) - 1
    return tl.where(key < 0, key ^ MAGNITUDE, key)

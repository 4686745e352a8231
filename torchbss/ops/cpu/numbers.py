"""Tiles of a single frame: one real or complex *number* for each of LANES bins.

They also have the arithmetic of `simd`. In memory a complex one is (2, LANES), real part first.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.types.misc import CPointer
from numba.extending import intrinsic

from .simd import LANES, Code, Parts, Tile, lower


@intrinsic
def pointer(_: Any, array: types.Array) -> Any:
    """To the first entry. It does not keep the array alive."""

    def codegen(context: Any, builder: ir.IRBuilder, _: Any, values: Parts) -> ir.Value:
        return context.make_array(array)(context, builder, *values).data

    return CPointer(array.dtype)(array), codegen


@intrinsic
def load_number(_: Any, floats: CPointer, index: types.Integer) -> Any:
    """The complex number that starts at floats[index], real part first."""

    def body(code: Code, p: ir.Value, i: ir.Value) -> Parts:
        return [code.builder.load(part, align=4) for part in code.vectors(p, LANES, 2, i)]

    return lower(Tile(2, 32, LANES), (floats, index), body)


@intrinsic
def store_number(_: Any, floats: CPointer, index: types.Integer, z: Tile) -> Any:
    def body(code: Code, p: ir.Value, i: ir.Value, parts: Parts) -> None:
        for place, part in zip(code.vectors(p, LANES, len(parts), i), parts, strict=True):
            code.builder.store(part, place, align=4)

    return lower(types.void, (floats, index, z), body)


@intrinsic
def number(_: Any, value: types.Number) -> Any:
    """A real number that is the same in every bin."""
    tile = Tile(1, 32, LANES)

    def body(code: Code, x: ir.Value) -> Parts:
        first = code.builder.insert_element(tile.vector(None), x, cgutils.int32_t(0))
        return [code.pick(first, [0] * LANES)]

    return lower(tile, (types.float32,), body)


@intrinsic
def reciprocal(_: Any, tile: Tile) -> Any:
    """Of a real tile."""
    return lower(tile, (tile,), lambda code, z: [code.builder.fdiv(tile.vector(1.0), *z)])


@intrinsic
def root(_: Any, tile: Tile) -> Any:
    """The square root of a real tile."""
    name = f"llvm.sqrt.v{tile.size}f{tile.bits}"
    return lower(tile, (tile,), lambda code, z: [code.call(name, tile.vector, *z)])


@intrinsic
def if_positive(_: Any, x: Tile, a: Tile, b: Tile) -> Any:
    """a where x is positive, and b elsewhere. All are real."""

    def body(code: Code, z: Parts, a: Parts, b: Parts) -> Parts:
        return [code.builder.select(code.builder.fcmp_ordered(">", *z, x.vector(None)), *a, *b)]

    return lower(x, (x, a, b), body)

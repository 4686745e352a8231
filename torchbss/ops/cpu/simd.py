"""A Numba type for a tile of FRAMES x LANES numbers that lives in vector registers.

The kernels do arithmetic on whole tiles. LLVM splits each operation into the host's vector
instructions, so nothing depends on what its auto-vectoriser happens to recognise.

In memory a complex tile is (2, FRAMES, LANES), real part first; a real one lacks the first axis.
The functions below exist only inside compiled code and do not check bounds.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, overload, register_model

LANES = 16 if binding.get_host_cpu_features().get("avx512f") else 8
FRAMES = 4  # a complex tile then takes eight registers
SIZE = FRAMES * LANES
# Allows fused multiply-add, but keeps NaN and infinity meaningful.
FLAGS = ("contract", "reassoc", "nsz")

Index = Any  # a tuple of integers
Parts = Sequence[ir.Value]  # [real] or [real, imaginary]


class Tile(types.Type):
    def __init__(self, parts: int, bits: int = 32) -> None:
        self.parts, self.bits = parts, bits
        self.vector = ir.VectorType(ir.FloatType() if bits == 32 else ir.DoubleType(), SIZE)
        super().__init__(f"Tile({parts}, {bits})")


@register_model(Tile)
class TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, tile: Tile) -> None:
        super().__init__(manager, tile, ir.ArrayType(tile.vector, tile.parts))


REAL, COMPLEX, WIDE = Tile(1), Tile(2), Tile(2, 64)


class Code:
    """The few LLVM instructions that tiles need."""

    def __init__(self, context: Any, builder: ir.IRBuilder, array: types.Type | None) -> None:
        self.context, self.builder, self.array = context, builder, array

    def add(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.fadd(a, b, flags=FLAGS)

    def mul(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.fmul(a, b, flags=FLAGS)

    def neg(self, a: ir.Value) -> ir.Value:
        return self.builder.fneg(a, flags=FLAGS)

    def pick(self, vector: ir.Value, lanes: Sequence[int], more: ir.Value = None) -> ir.Value:
        mask = ir.Constant(ir.VectorType(ir.IntType(32), len(lanes)), list(lanes))
        return self.builder.shuffle_vector(vector, more or vector, mask)

    def pointers(self, array: ir.Value, index: ir.Value, size: int, parts: int) -> Parts:
        """The addresses of `parts` consecutive vectors, starting at array[index]."""
        view = self.context.make_array(self.array)(self.context, self.builder, array)
        leading = cgutils.unpack_tuple(self.builder, index)
        full = leading + [cgutils.intp_t(0)] * (len(view.shape.type) - len(leading))
        first = cgutils.get_item_pointer(self.context, self.builder, self.array, view, full)
        is_double = self.array.dtype == types.float64  # type: ignore[union-attr]
        vector = ir.VectorType(ir.DoubleType() if is_double else ir.FloatType(), size)
        first = self.builder.bitcast(first, vector.as_pointer())
        return [self.builder.gep(first, [cgutils.intp_t(k)]) for k in range(parts)]

    def read(self, array: ir.Value, index: ir.Value, size: int, parts: int) -> Parts:
        return [self.builder.load(p, align=4) for p in self.pointers(array, index, size, parts)]


def _lower(result: types.Type, inputs: Sequence[types.Type], body: Callable[..., Any]) -> Any:
    """The signature and code generator of `body`, which takes and returns tiles as `Parts`."""

    def codegen(context: Any, builder: ir.IRBuilder, _: Any, values: Parts) -> ir.Value:
        arguments = [
            cgutils.unpack_tuple(builder, value, kind.parts) if isinstance(kind, Tile) else value
            for kind, value in zip(inputs, values, strict=True)
        ]
        parts = body(Code(context, builder, inputs[0] if inputs else None), *arguments)
        return cgutils.pack_array(builder, parts) if parts else context.get_dummy_value()

    return result(*inputs), codegen


@intrinsic
def zeros(_: Any) -> Any:
    """A complex tile of zeros."""
    return _lower(COMPLEX, (), lambda code: [COMPLEX.vector(None)] * 2)


@intrinsic
def load(_: Any, array: types.Array, index: Index) -> Any:
    """The tile array[index]: complex if three axes remain, real if two."""
    tile = Tile(array.ndim - len(index) - 1)
    return _lower(tile, (array, index), lambda code, a, i: code.read(a, i, SIZE, tile.parts))


def _fetch(adjacent: int) -> Any:
    """Make a function that reads a tile from complex64 (batch, freq, mic, frame), from an index on.

    The numbers along axis `adjacent`, which is freq or frame, must follow each other in memory.
    """
    across, (count, size) = 4 - adjacent, (FRAMES, LANES) if adjacent == 1 else (LANES, FRAMES)
    places = [
        t * LANES + f if adjacent == 1 else f * FRAMES + t
        for t in range(FRAMES)
        for f in range(LANES)
    ]

    def body(code: Code, array: ir.Value, index: ir.Value) -> Parts:
        builder = code.builder
        rows: list[ir.Value] = []
        for k in range(count):
            place = builder.add(builder.extract_value(index, across), cgutils.intp_t(k))
            rows += code.read(array, builder.insert_value(index, place, across), 2 * size, 1)
        while len(rows) > 1:
            rows = [
                code.pick(a, range(2 * a.type.count), b)
                for a, b in zip(rows[::2], rows[1::2], strict=True)
            ]
        return [code.pick(rows[0], [2 * place + part for place in places]) for part in (0, 1)]

    return intrinsic(lambda _, array, index: _lower(COMPLEX, (array, index), body))


fetch_by_frame, fetch_by_bin = _fetch(adjacent=1), _fetch(adjacent=3)


@intrinsic
def broadcast(_: Any, array: types.Array, index: Index) -> Any:
    """The complex numbers array[index], shaped (2, LANES), repeated for every frame."""

    def body(code: Code, a: ir.Value, i: ir.Value) -> Parts:
        return [code.pick(row, [*range(LANES)] * FRAMES) for row in code.read(a, i, LANES, 2)]

    return _lower(COMPLEX, (array, index), body)


@intrinsic
def store(_: Any, array: types.Array, index: Index, tile: Tile) -> Any:
    """array[index] = tile."""

    def body(code: Code, a: ir.Value, i: ir.Value, parts: Parts) -> None:
        for pointer, part in zip(code.pointers(a, i, SIZE, len(parts)), parts, strict=True):
            code.builder.store(part, pointer, align=4)

    return _lower(types.void, (array, index, tile), body)


@intrinsic
def accumulate(_: Any, array: types.Array, index: Index, tile: Tile) -> Any:
    """Add the tile's sum over frames to array[index], shaped (2, LANES)."""

    def body(code: Code, a: ir.Value, i: ir.Value, parts: Parts) -> None:
        for pointer, part in zip(code.pointers(a, i, LANES, 2), parts, strict=True):
            total = code.builder.load(pointer, align=4)
            for start in range(0, SIZE, LANES):
                total = code.add(code.pick(part, range(start, start + LANES)), total)
            code.builder.store(total, pointer, align=4)

    return _lower(types.void, (array, index, tile), body)


@intrinsic
def conj(_: Any, tile: Tile) -> Any:
    return _lower(tile, (tile,), lambda code, z: [z[0], code.neg(z[1])])


@intrinsic
def real(_: Any, tile: Tile) -> Any:
    return _lower(REAL, (tile,), lambda code, z: z[:1])


@intrinsic
def widen(_: Any, tile: Tile) -> Any:
    """The complex tile in double precision."""
    return _lower(WIDE, (tile,), lambda code, z: [code.builder.fpext(p, WIDE.vector) for p in z])


@intrinsic
def _add(_: Any, left: Tile, right: Tile) -> Any:
    return _lower(right, (left, right), lambda code, a, b: [*map(code.add, a, b)])


@intrinsic
def _mul(_: Any, left: Tile, right: Tile) -> Any:
    def body(code: Code, a: Parts, b: Parts) -> Parts:
        product = [code.mul(a[0], part) for part in b]
        if len(a) == 1:
            return product
        return [*map(code.add, product, [code.mul(a[1], code.neg(b[1])), code.mul(a[1], b[0])])]

    return _lower(right, (left, right), body)


@overload(operator.add, strict=False)
@overload(operator.iadd, strict=False)
def _plus(a: Any, b: Any) -> Any:
    return (lambda a, b: _add(a, b)) if isinstance(a, Tile) and a == b else None


@overload(operator.mul, strict=False)
def _times(a: Any, b: Any) -> Any:
    fits = isinstance(a, Tile) and isinstance(b, Tile) and a.parts <= b.parts
    return (lambda a, b: _mul(a, b)) if fits else None

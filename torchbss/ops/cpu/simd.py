"""A Numba type for a tile of FRAMES x LANES numbers that lives in vector registers.

The kernels do arithmetic on whole tiles. LLVM splits each operation into the host's vector
instructions, so nothing depends on what its auto-vectoriser happens to recognise.

In memory a complex tile is (2, FRAMES, LANES), real part first; a real one lacks the first axis.
The functions below exist only inside compiled code and do not check bounds.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, overload, register_model

LANES = 16 if binding.get_host_cpu_features().get("avx512f") else 8
FRAMES = 4  # a complex tile then takes eight registers
SIZE = FRAMES * LANES
# Allows fused multiply-add, but keeps NaN and infinity meaningful.
FLAGS = ("contract", "reassoc", "nsz")

_BIT, _INT, _INDEX = cgutils.bool_t, cgutils.int32_t, cgutils.intp_t

Index = Any  # a tuple of integers
Parts = Sequence[ir.Value]  # [real] or [real, imaginary]


class Tile(types.Type):
    """With a `size` of LANES it is one of `numbers`."""

    def __init__(self, parts: int, bits: int = 32, size: int = SIZE) -> None:
        self.parts, self.bits, self.size = parts, bits, size
        self.vector = ir.VectorType(ir.FloatType() if bits == 32 else ir.DoubleType(), size)
        super().__init__(f"Tile({parts}, {bits}, {size})")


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

    def fma(self, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        return self.call(
            f"llvm.fmuladd.v{a.type.count}{a.type.element.intrinsic_name}", a.type, a, b, c
        )

    def terms(self, a: Parts, b: Parts) -> list[list[tuple[ir.Value, ir.Value]]]:
        """For each part of the product a b, the pairs of factors that add up to it."""
        if len(a) == 1:
            return [[(a[0], part)] for part in b]
        return [[(a[0], b[0]), (a[1], self.neg(b[1]))], [(a[0], b[1]), (a[1], b[0])]]

    def sum_of(self, terms: Iterable[Parts], total: ir.Value = None) -> ir.Value:
        """In this order. Given the freedom to change that, LLVM runs out of registers."""
        for a, b in terms:
            total = self.mul(a, b) if total is None else self.fma(a, b, total)
        return total

    def neg(self, a: ir.Value) -> ir.Value:
        return self.builder.fneg(a, flags=FLAGS)

    def pick(self, vector: ir.Value, lanes: Sequence[int], more: ir.Value = None) -> ir.Value:
        mask = ir.Constant(ir.VectorType(ir.IntType(32), len(lanes)), list(lanes))
        return self.builder.shuffle_vector(vector, more or vector, mask)

    def pointers(self, array: ir.Value, index: ir.Value, size: int, parts: int) -> Parts:
        """The addresses of `parts` consecutive vectors, starting at array[index]."""
        view, leading = self._view(array), cgutils.unpack_tuple(self.builder, index)
        full = leading + [_INDEX(0)] * (len(view.shape.type) - len(leading))
        first = cgutils.get_item_pointer(self.context, self.builder, self.array, view, full)
        return self.vectors(first, size, parts, _INDEX(0))

    def vectors(self, address: ir.Value, size: int, parts: int, skipped: ir.Value) -> Parts:
        """The same, starting so many entries after an address."""
        is_double = self.array.dtype == types.float64  # type: ignore[union-attr]
        vector = ir.VectorType(ir.DoubleType() if is_double else ir.FloatType(), size)
        first = self.builder.bitcast(self.builder.gep(address, [skipped]), vector.as_pointer())
        return [self.builder.gep(first, [_INDEX(k)]) for k in range(parts)]

    def read(self, array: ir.Value, index: ir.Value, size: int, parts: int) -> Parts:
        return [self.builder.load(p, align=4) for p in self.pointers(array, index, size, parts)]

    def planes(self, array: ir.Value, index: ir.Value, size: int = SIZE) -> Parts:
        """The addresses of a tile's real and imaginary part, which the second axis tells apart."""
        indices = (self.builder.insert_value(index, _INDEX(part), 1) for part in (0, 1))
        return [self.pointers(array, each, size, 1)[0] for each in indices]

    def join(self, vectors: Parts) -> ir.Value:
        """A power of two of vectors, end to end."""
        while len(vectors) > 1:
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [self.pick(a, range(2 * a.type.count), b) for a, b in pairs]
        return vectors[0]

    def call(self, name: str, result: ir.Type, *inputs: ir.Value) -> ir.Value:
        kind = ir.FunctionType(result, [value.type for value in inputs])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, inputs)

    def rows(self, array: ir.Value, index: ir.Value, parts: int) -> Iterator[Parts]:
        """For each frame of a tile in an array (batch, frame, row, bin): its address and mask."""
        builder, size = self.builder, parts * LANES
        _, frames, _, bins = cgutils.unpack_tuple(builder, self._view(array).shape)
        _, first, _, f = cgutils.unpack_tuple(builder, index)
        left = builder.mul(builder.sub(bins, f), _INDEX(parts))
        for k in range(FRAMES):
            t = builder.add(first, _INDEX(k))
            count = builder.select(builder.icmp_signed("<", t, frames), left, _INDEX(0))
            name, kind = f"llvm.get.active.lane.mask.v{size}i1.i32", ir.VectorType(_BIT, size)
            mask = self.call(name, kind, _INT(0), builder.trunc(count, _INT))
            yield *self.pointers(array, builder.insert_value(index, t, 1), size, 1), mask

    def _view(self, array: ir.Value) -> Any:
        return self.context.make_array(self.array)(self.context, self.builder, array)


def lower(result: types.Type, inputs: Sequence[types.Type], body: Callable[..., Any]) -> Any:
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
    return lower(COMPLEX, (), lambda code: [COMPLEX.vector(None)] * 2)


@intrinsic
def load(_: Any, array: types.Array, index: Index) -> Any:
    """The tile array[index]: complex if three axes remain, real if two."""
    tile = Tile(array.ndim - len(index) - 1)
    return lower(tile, (array, index), lambda code, a, i: code.read(a, i, SIZE, tile.parts))


@intrinsic
def window(_: Any, array: types.Array, index: Index) -> Any:
    """The complex tile that starts at (row, 0, frame) of planes (row, 2, frame, LANES)."""

    def body(code: Code, a: ir.Value, i: ir.Value) -> Parts:
        return [code.builder.load(pointer, align=4) for pointer in code.planes(a, i)]

    return lower(COMPLEX, (array, index), body)


@intrinsic
def assemble(_: Any, array: types.Array, indices: Index) -> Any:
    """A complex tile of single frames from planes, given a (row, 0, frame) for each."""

    def body(code: Code, a: ir.Value, each: ir.Value) -> Parts:
        frames = (code.planes(a, i, LANES) for i in cgutils.unpack_tuple(code.builder, each))
        parts = zip(*frames, strict=True)
        return [code.join([code.builder.load(p, align=4) for p in part]) for part in parts]

    return lower(COMPLEX, (array, indices), body)


@intrinsic
def place(_: Any, array: types.Array, index: Index, tile: Tile) -> Any:
    """The inverse of `window`."""

    def body(code: Code, a: ir.Value, i: ir.Value, parts: Parts) -> None:
        for pointer, part in zip(code.planes(a, i), parts, strict=True):
            code.builder.store(part, pointer, align=4)

    return lower(types.void, (array, index, tile), body)


@intrinsic
def fetch(_: Any, array: types.Array, index: Index) -> Any:
    """A tile from an ordinary array (batch, frame, row, bin), with zeros beyond its ends.

    Its bins must be adjacent in memory.
    """
    tile = COMPLEX if array.dtype == types.complex64 else REAL

    def body(code: Code, a: ir.Value, i: ir.Value) -> Parts:
        kind = ir.VectorType(ir.FloatType(), tile.parts * LANES)
        name = f"llvm.masked.load.v{kind.count}f32.p0"
        rows = code.rows(a, i, tile.parts)
        whole = code.join([code.call(name, kind, p, _INT(4), mask, kind(None)) for p, mask in rows])
        return [code.pick(whole, range(k, whole.type.count, tile.parts)) for k in range(tile.parts)]

    return lower(tile, (array, index), body)


@intrinsic
def put(_: Any, array: types.Array, index: Index, tile: Tile) -> Any:
    """The inverse of `fetch`."""

    def body(code: Code, a: ir.Value, i: ir.Value, parts: Parts) -> None:
        name = f"llvm.masked.store.v{len(parts) * LANES}f32.p0"
        for t, (pointer, mask) in enumerate(code.rows(a, i, len(parts))):
            lanes = [k * SIZE + t * LANES + f for f in range(LANES) for k in range(len(parts))]
            row = code.pick(parts[0], lanes, parts[-1])
            bits = code.builder.bitcast(mask, ir.IntType(len(lanes)))
            # On AMD's processors a store with a mask is slow.
            with code.builder.if_else(code.builder.icmp_signed("==", bits, bits.type(-1))) as arms:
                with arms[0]:
                    code.builder.store(row, pointer, align=4)
                with arms[1]:
                    code.call(name, ir.VoidType(), row, pointer, _INT(4), mask)

    return lower(types.void, (array, index, tile), body)


@intrinsic
def fetch_across(_: Any, array: types.Array, index: Index) -> Any:
    """A whole tile from complex64 (batch, frame, row, bin) whose frames are adjacent in memory."""

    def body(code: Code, a: ir.Value, i: ir.Value) -> Parts:
        builder = code.builder
        bins = (builder.add(builder.extract_value(i, 3), _INDEX(f)) for f in range(LANES))
        whole = code.join(
            [code.read(a, builder.insert_value(i, f, 3), 2 * FRAMES, 1)[0] for f in bins]
        )
        places = [f * FRAMES + t for t in range(FRAMES) for f in range(LANES)]
        return [code.pick(whole, [2 * place + part for place in places]) for part in (0, 1)]

    return lower(COMPLEX, (array, index), body)


def _prefetching(lines: int, array: types.Array, index: Index) -> Any:
    def body(code: Code, a: ir.Value, i: ir.Value) -> None:
        for line in code.pointers(a, i, 16, lines):
            code.call("llvm.prefetch.p0", ir.VoidType(), line, _INT(0), _INT(3), _INT(1))

    return lower(types.void, (array, index), body)


@intrinsic
def prefetch(_: Any, array: types.Array, index: Index) -> Any:
    """Start to read a complex tile's worth of memory at array[index], which need not exist."""
    return _prefetching(2 * SIZE // 16, array, index)


@intrinsic
def prefetch_line(_: Any, array: types.Array, index: Index) -> Any:
    """The same for one cache line."""
    return _prefetching(1, array, index)


@intrinsic
def pooled(_: Any, tile: Tile) -> Any:
    """In every bin of a real tile, the sum over its bins."""

    def body(code: Code, z: Parts) -> Parts:
        total = z[0]
        for bit in range(LANES.bit_length() - 1):
            total = code.add(total, code.pick(total, [n ^ 1 << bit for n in range(SIZE)]))
        return [total]

    return lower(REAL, (tile,), body)


@intrinsic
def first_bin(_: Any, tile: Tile) -> Any:
    """In every bin of a real tile, its first."""
    lanes = [n - n % LANES for n in range(SIZE)]
    return lower(REAL, (tile,), lambda code, z: [code.pick(z[0], lanes)])


@intrinsic
def broadcast(_: Any, array: types.Array, index: Index) -> Any:
    """The complex numbers array[index], shaped (2, LANES), repeated for every frame."""

    def body(code: Code, a: ir.Value, i: ir.Value) -> Parts:
        return [code.pick(row, [*range(LANES)] * FRAMES) for row in code.read(a, i, LANES, 2)]

    return lower(COMPLEX, (array, index), body)


@intrinsic
def store(_: Any, array: types.Array, index: Index, tile: Tile) -> Any:
    """array[index] = tile."""

    def body(code: Code, a: ir.Value, i: ir.Value, parts: Parts) -> None:
        for pointer, part in zip(code.pointers(a, i, SIZE, len(parts)), parts, strict=True):
            code.builder.store(part, pointer, align=4)

    return lower(types.void, (array, index, tile), body)


@intrinsic
def accumulate(_: Any, array: types.Array, index: Index, tile: Tile) -> Any:
    """Add the tile's sum over frames to array[index], shaped (2, LANES)."""

    def body(code: Code, a: ir.Value, i: ir.Value, parts: Parts) -> None:
        for pointer, part in zip(code.pointers(a, i, LANES, len(parts)), parts, strict=True):
            total = code.builder.load(pointer, align=4)
            for start in range(0, SIZE, LANES):
                total = code.add(code.pick(part, range(start, start + LANES)), total)
            code.builder.store(total, pointer, align=4)

    return lower(types.void, (array, index, tile), body)


@intrinsic
def accumulate_product(_: Any, array: types.Array, index: Index, a: Tile, b: Tile) -> Any:
    """`accumulate` of a · b, which is never held."""

    def body(code: Code, sums: ir.Value, i: ir.Value, a: Parts, b: Parts) -> None:
        pointers, terms = code.pointers(sums, i, LANES, len(b)), code.terms(a, b)
        totals = [code.builder.load(pointer, align=4) for pointer in pointers]
        for start in range(0, SIZE, LANES):  # One frame at a time needs the fewest registers.
            at = range(start, start + LANES)
            now = [[[code.pick(x, at) for x in term] for term in part] for part in terms]
            totals = [*map(code.sum_of, now, totals)]
        for pointer, total in zip(pointers, totals, strict=True):
            code.builder.store(total, pointer, align=4)

    return lower(types.void, (array, index, a, b), body)


@intrinsic
def add_product(_: Any, total: Tile, a: Tile, b: Tile) -> Any:
    """total + a · b."""

    def body(code: Code, total: Parts, a: Parts, b: Parts) -> Parts:
        return [*map(code.sum_of, code.terms(a, b), total)]

    return lower(total, (total, a, b), body)


@intrinsic
def conj(_: Any, tile: Tile) -> Any:
    return lower(tile, (tile,), lambda code, z: [z[0], code.neg(z[1])])


@intrinsic
def real(_: Any, tile: Tile) -> Any:
    return lower(Tile(1, tile.bits, tile.size), (tile,), lambda code, z: z[:1])


@intrinsic
def widen(_: Any, tile: Tile) -> Any:
    """The complex tile in double precision."""
    return lower(WIDE, (tile,), lambda code, z: [code.builder.fpext(p, WIDE.vector) for p in z])


@intrinsic
def _neg(_: Any, tile: Tile) -> Any:
    return lower(tile, (tile,), lambda code, z: [*map(code.neg, z)])


@intrinsic
def _add(_: Any, left: Tile, right: Tile) -> Any:
    return lower(right, (left, right), lambda code, a, b: [*map(code.add, a, b)])


@intrinsic
def _mul(_: Any, left: Tile, right: Tile) -> Any:
    return lower(right, (left, right), lambda code, a, b: [*map(code.sum_of, code.terms(a, b))])


@overload(operator.neg, strict=False)
def _minus(a: Any) -> Any:
    return (lambda a: _neg(a)) if isinstance(a, Tile) else None


@overload(operator.add, strict=False)
@overload(operator.iadd, strict=False)
def _plus(a: Any, b: Any) -> Any:
    return (lambda a, b: _add(a, b)) if isinstance(a, Tile) and a == b else None


@overload(operator.mul, strict=False)
def _times(a: Any, b: Any) -> Any:
    fits = isinstance(a, Tile) and isinstance(b, Tile) and a.parts <= b.parts
    return (lambda a, b: _mul(a, b)) if fits else None

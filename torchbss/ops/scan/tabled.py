"""One frame of a large `Program` as a table, and LLVM code that works through any such table.

An entry is an operation on whole rows of bins: its kind, its target and its operands. A row is
named by its slot, times 16, plus twice the number of its buffer, plus one if it is to be negated.
"""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from ..cpu.simd import LANES
from .graph import Value
from .layout import row_length
from .program import Program
from .team import BUFFERS, MEET, SHARE
from .unrolled import OPERATIONS, Code, V

STATE, INPUT, OUTPUT, SCRATCH, BOARD = (2 * BUFFERS.index(name) for name in BUFFERS)

TERMS = 4  # products that one entry can add to a sum, which saves storing it in between


def _products(count: int) -> str:
    """The first operand, plus the products of the others in pairs."""
    lines, total = [], "{0}"
    for k in range(count):
        lines.append(f"{{y}}.{k} = fmul contract {{V}} {{{2 * k + 1}}}, {{{2 * k + 2}}}")
        before, total = total, "{y}" if k == count - 1 else f"{{y}}.{k}.sum"
        lines.append(f"{total} = fadd contract {{V}} {before}, {{y}}.{k}")
    return "\n".join(lines)


# What is done to each block of a row.
BLOCKS = OPERATIONS | {f"products{n}": _products(n) for n in range(1, TERMS + 1)}
BLOCKS["copy"] = "{y} = bitcast {V} {0} to {V}"
# The next two fill a row: with a number from the table, or with a row's sum.
KINDS = {kind: n for n, kind in enumerate([*BLOCKS, "constant", "pool", "meet", "end"])}

Entry = tuple[str, Value, tuple[Value, ...]]


def tabled(program: Program) -> Code:
    nodes, entries = program.graph.nodes, [*_entries(program)]
    rows: dict[Value, int] = {}
    uses = Counter(abs(v) for _, _, operands in entries for v in operands)
    uses.update(map(abs, [*program.changed.values(), *program.outputs]))
    outputs: dict[Value, list[int]] = {}
    for slot, value in enumerate(program.outputs):
        outputs.setdefault(abs(value), []).append(slot)
    table, free, slots = list[int](), list[int](), 0

    def read(value: Value) -> int:
        """A row that no one else is waiting for is free for the next result."""
        index = abs(value)
        uses[index] -= 1
        if not uses[index] and rows[index] & 15 == SCRATCH:
            free.append(rows[index])
        return rows[index] + (value < 0)

    kept = {*map(abs, program.changed.values())}  # These are read while the state changes.
    for kind, index, operands in entries:
        sources = [*map(read, operands)]
        if kind == "post":
            table += KINDS["copy"], 16 * program.pools[index] + BOARD, *sources
            continue
        if kind == "meet":
            table.append(KINDS[kind])
            continue
        if kind in ("state", "input"):
            sources = [16 * int(nodes[index][2]) + (STATE if kind == "state" else INPUT)]
            kind = "copy" if index in kept else ""
        elif kind == "pool":
            sources = [16 * program.pools[index] + BOARD]
        elif kind == "constant":
            sources = [int(np.float32(nodes[index][2]).view(np.int32))]
        if kind:
            if not free:
                free, slots = [16 * slots + SCRATCH], slots + 1
            rows[index] = free.pop()
            table += KINDS[kind], rows[index], *sources
        else:
            rows[index] = sources[0]
        for slot in outputs.get(index, ()):
            table += KINDS["copy"], 16 * slot + OUTPUT, read(program.outputs[slot])
    for slot, value in program.changed.items():
        table += KINDS["copy"], 16 * slot + STATE, read(value)
    table += KINDS["meet"], KINDS["end"]
    return Code("\n".join(_reader(program.bins)), slots, np.array(table, np.int32).tobytes())


def _entries(program: Program) -> Iterator[Entry]:
    """The nodes in order, with each product that only a sum uses folded into that sum."""
    nodes = program.graph.nodes
    entries = {index: nodes[index][:2] for index in program.order}

    def times(sign: Value, operands: tuple[Value, ...]) -> tuple[Value, ...]:
        """The operands of a sum of products, such that it has this sign."""
        return (
            tuple(-v if k % 2 or not k else v for k, v in enumerate(operands))
            if sign < 0
            else operands
        )

    for index, product, rest in program.multiply_adds():
        first, second = entries.pop(abs(product))[1]
        kind, earlier = entries[abs(rest)]
        has_room = kind.startswith("products") and len(earlier) < 2 * TERMS
        joins = has_room and program.uses[abs(rest)] == 1
        operands = times(rest, entries.pop(abs(rest))[1]) if joins else (rest,)
        operands += first if product > 0 else -first, second
        entries[index] = f"products{len(operands) // 2}", operands
    for own, pools in program.sweeps:
        yield from ((entries[i][0], i, entries[i][1]) for i in own if i in entries)
        yield from (("post", p, nodes[p][1]) for p in pools)
        yield from [("meet", 0, ())] * bool(pools)
        yield from (("pool", p, ()) for p in pools)


def _reader(bins: int) -> Iterator[str]:
    row = row_length(bins)
    whole, buffers = f"<{LANES} x i32>", ", ".join(f"ptr %{name}" for name in BUFFERS)

    def everywhere(name: str, number: str, kind: str) -> Iterator[str]:
        vector = f"<{LANES} x {kind}>"
        yield f"{name}.0 = insertelement {vector} poison, {kind} {number}, i32 0"
        yield f"{name} = shufflevector {vector} {name}.0, {vector} poison, {whole} zeroinitializer"

    def decode(kind: str, operands: int) -> Iterator[str]:
        """%KIND.0 stands for the target, and the following numbers for the operands."""
        yield f"{kind}:\n%{kind}.after = getelementptr i32, ptr %entry, i64 {operands + 2}"
        yield f"store ptr %{kind}.after, ptr %place"
        for k in range(operands + 1):
            x = f"%{kind}.{k}"
            yield f"{x}.field = getelementptr i32, ptr %entry, i64 {k + 1}"
            yield f"{x}.name = load i32, ptr {x}.field\n{x}.buffer = and i32 {x}.name, 14"
            yield f"{x}.where = getelementptr i32, ptr %bases, i32 {x}.buffer"
            yield f"{x}.base = load ptr, ptr {x}.where\n{x}.slot = lshr i32 {x}.name, 4"
            yield f"{x}.row = getelementptr [{row} x float], ptr {x}.base, i32 {x}.slot"
            yield f"{x}.negative = shl i32 {x}.name, 31"
            yield from everywhere(f"{x}.sign", f"{x}.negative", "i32")

    def load(x: str, kind: str) -> str:
        return f"""{x}.at = getelementptr float, ptr {x}.row, i64 %{kind}.f
            {x}.raw = load {whole}, ptr {x}.at, align 4
            {x}.signed = xor {whole} {x}.raw, {x}.sign
            {x} = bitcast {whole} {x}.signed to {V}"""

    def fill(kind: str, *body: str) -> Iterator[str]:
        """The target gets %KIND.y, block by block."""
        yield f"br label %{kind}.fill\n{kind}.fill:"
        yield f"%{kind}.f = phi i64 [%first_bin, %{kind}], [%{kind}.next, %{kind}.fill]"
        yield from body
        yield f"%{kind}.at = getelementptr float, ptr %{kind}.0.row, i64 %{kind}.f"
        yield f"store {V} %{kind}.y, ptr %{kind}.at, align 4"
        yield f"%{kind}.next = add i64 %{kind}.f, {LANES}"
        yield f"%{kind}.more = icmp slt i64 %{kind}.next, %end_bin"
        yield f"br i1 %{kind}.more, label %{kind}.fill, label %read"

    yield f"define internal void @frame({buffers}, ptr %table, {SHARE}) noinline {{"
    yield "%bases = alloca [5 x ptr]\n%place = alloca ptr\nstore ptr %table, ptr %place"
    for k, name in enumerate(BUFFERS):
        yield f"%base.{name} = getelementptr ptr, ptr %bases, i64 {k}"
        yield f"store ptr %{name}, ptr %base.{name}"
    yield "br label %read\nread:\n%entry = load ptr, ptr %place\n%kind = load i32, ptr %entry"
    cases = " ".join(f"i32 {number}, label %{kind}" for kind, number in KINDS.items())
    yield f"switch i32 %kind, label %end [{cases}]\nend:\nret void"

    for kind, text in BLOCKS.items():
        operands = [f"%{kind}.{k + 1}" for k in range(2 * TERMS + 1) if f"{{{k}}}" in text]
        result = text.format(*operands, y=f"%{kind}.y", V=V, n=LANES)
        yield from decode(kind, len(operands))
        yield from fill(kind, *(load(x, kind) for x in operands), result)

    yield from decode("constant", 1)
    yield "%number = load float, ptr %constant.1.field"
    yield from everywhere("%constant.y", "%number", "float")
    yield from fill("constant")

    yield from decode("pool", 1)
    yield f"%pool.y = call {V} @pool(ptr %pool.1.row, i32 {bins})"
    yield from fill("pool")

    yield from decode("meet", -1)
    yield f"{MEET}\nbr label %read\n}}"

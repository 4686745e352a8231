"""One stage as a function in LLVM's text form."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..cpu.simd import LANES
from .cpu_routines import IN_MEMORY, REDUCTIONS, TYPES, constant
from .kernel import Kernel, Launch, literal
from .nodes import length_rank
from .schedule import ALIGNMENT, Access, Index, Stage, Step

# A job is a row of 64-bit words: a count of the tasks that have been taken, a `Launch`, the
# addresses of the tensors, and the kernel's whole and real numbers.
HEAD = 1 + len(Launch._fields)

# A stage has three loops, one inside the other: over rows, along a row in vectors, and over the
# terms of a reduction along another axis. These are the places for code among them, in order.
START, IN_ROW, IN_VECTOR, IN_TERM, AFTER_TERMS, AFTER_VECTORS = range(6)

STAGE = """
define internal void @stage{number}(ptr %job, i64 %item, i64 %part, i64 %parts) {{
  {start}
  %some = icmp slt {first}, {end.name}
  br i1 %some, label %begin, label %done
begin:
  {loops}
  br label %done
done:
  ret void
}}
"""
LOOP = """
  br label %before{n}
before{n}:
  br label %loop{n}
loop{n}:
  %i{n} = phi i64 [{first.name}, %before{n}], [%next{n}, %latch{n}]
  {body}
  br label %latch{n}
latch{n}:
  %next{n} = add i64 %i{n}, {step}
  %more{n} = icmp slt i64 %next{n}, {end.name}
  br i1 %more{n}, label %loop{n}, label %after{n}
after{n}:
"""

# For whole numbers and conditions, and for real numbers.
INSTRUCTIONS = {
    "add": ("add", "fadd contract"),
    "subtract": ("sub", "fsub contract"),
    "multiply": ("mul", "fmul contract"),
    "divide": ("", "fdiv"),
    "and": ("and", ""),
    "or": ("or", ""),
    "xor": ("xor", ""),
    "less": ("icmp slt", "fcmp olt"),
    "at_most": ("icmp sle", "fcmp ole"),
    "equal": ("icmp eq", "fcmp oeq"),
}
REAL = "float", "double"


class Value(NamedTuple):
    type: str
    name: str
    place: int = START  # the earliest at which it is known

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


class Range(NamedTuple):
    first: Value
    end: Value
    step: int


ITEM, PART, PARTS = (Value("i64", name) for name in ("%item", "%part", "%parts"))
ROW, VECTOR, TERM = (Value("i64", f"%i{n}", n) for n in (IN_ROW, IN_VECTOR, IN_TERM))
ZERO, ONE = Value("i64", "0"), Value("i64", "1")


class Writer:
    """Each instruction goes to the earliest place where its operands are known.

    Attributes:
        routines: Those of `cpu_routines` that the stage calls.
    """

    def __init__(self, kernel: Kernel, stage: Stage) -> None:
        self.kernel, self.stage, self.routines = kernel, stage, set[tuple[str, str, int]]()
        long = sum(length_rank(size) > 0 for size in stage.sizes)
        self.width = (1, LANES, ALIGNMENT)[min(long, 2)]  # A sum down columns reads whole lines.
        self.lines = [list[str]() for _ in range(AFTER_VECTORS + 1)]
        self.known: dict[str, Value] = {}
        self.counters = {None: ZERO} | {k: TERM for k in [stage.reduced] if k is not None}
        self.counters |= {k: VECTOR for k in [stage.lane] if k is not None}

    def text(self, number: int) -> str:
        ranges, values = self.ranges(), list[Value]()
        for step in self.stage.steps:
            values.append(self.step(step, *(values[k] for k in step.operands)))
        parts: dict[Access, dict[int, Value]] = {}  # The two of a complex output go together.
        for reduction, step_number, target in self.stage.results:
            x, type = values[step_number], TYPES[target.dtype]
            whole = target._replace(part=0)
            parts.setdefault(whole, {})[target.part] = (
                self.reduce(reduction, x, type) if reduction else x
            )
        for target, each in parts.items():
            self.store(target, [each[part] for part in sorted(each)])
        body = ""
        for n, bounds in reversed([*enumerate(ranges, IN_ROW)]):
            after = [] if n == IN_TERM else self.lines[AFTER_TERMS + IN_VECTOR - n]
            body = LOOP.format(
                n=n, body="\n".join([*self.lines[n], body, *after]), **bounds._asdict()
            )
        first, end, _ = ranges[self.shared_loop()]
        start = "\n".join(self.lines[START])
        return STAGE.format(number=number, start=start, first=first, end=end, loops=body)

    # Loops

    def ranges(self) -> list[Range]:
        """Of the three loops. It also takes the counter of rows apart, into one for each axis."""
        stage, rows, left = self.stage, ONE, ROW
        outer = [k for k in range(len(stage.sizes)) if k not in self.counters]
        for k in reversed(outer):
            size = self.whole(stage.sizes[k])
            self.counters[k] = left if k == outer[0] else self.integer("urem", left, size)
            rows, left = self.integer("mul", rows, size), self.integer("udiv", left, size)
        inner = stage.lane, None if stage.reduced == stage.lane else stage.reduced
        length, terms = (ONE if k is None else self.whole(stage.sizes[k]) for k in inner)
        ranges = [Range(ZERO, rows, 1), Range(ZERO, length, self.width), Range(ZERO, terms, 1)]
        ranges[self.shared_loop()] = self.share(ranges[self.shared_loop()])
        return ranges

    def shared_loop(self) -> int:
        """The one that the parts share out. A sum down a long column leaves too few rows."""
        reduced = self.stage.reduced
        if reduced is None or reduced == self.stage.lane:
            return 0
        return int(length_rank(self.stage.sizes[reduced]) > 0)

    def share(self, whole: Range) -> Range:
        operate, step = self.integer, self.whole(str(whole.step))
        steps = operate("udiv", operate("add", whole.end, self.whole(str(whole.step - 1))), step)
        first, end = (
            operate("mul", operate("udiv", operate("mul", steps, part), PARTS), step)
            for part in (PART, operate("add", PART, ONE))
        )
        return Range(first, end, whole.step)

    def reduce(self, kind: str, x: Value, type: str) -> Value:
        """A sum over a long axis is kept in double precision."""
        stage, is_real = self.stage, type in REAL
        size, is_across = stage.sizes[stage.reduced or 0], stage.reduced == stage.lane
        held = "double" if kind == "sum" and is_real and length_rank(size) else type
        x, n = self.cast(x, type, held), IN_VECTOR if is_across else IN_TERM
        start = self.constant(0 if kind == "sum" else -math.inf, held)
        total = Value(x.type, f"%total{len(self.known)}", n)
        if is_across:
            ends = self.lanes(Index(stage.lane)), self.splat(self.whole(size))
            inside = self.emit(self.vector("i1"), "icmp slt {0}, {1.name}", *ends)
            x = self.emit(x.type, "select {}, {}, {}", inside, x, start)
        add, across = REDUCTIONS[kind, is_real]
        new = self.emit(x.type, add.replace("TYPE", x.type), total, x)
        sources = f"[{start.name}, %before{n}], [{new.name}, %latch{n}]"
        self.lines[n].insert(0, f"{total.name} = phi {x.type} {sources}")
        new = new._replace(place=AFTER_VECTORS if is_across else AFTER_TERMS)
        new = self.splat(self.emit(held, across.replace("TYPE", held), new)) if is_across else new
        return self.cast(new, held, type)

    # Values

    def emit(self, type: str, form: str, *operands: Value) -> Value:
        """`form` has a field for each operand."""
        if (text := form.format(*operands)) not in self.known:
            place = max((operand.place for operand in operands), default=START)
            self.known[text] = value = Value(type, f"%v{len(self.known)}", place)
            self.lines[place].append(text if type == "void" else f"{value.name} = {text}")
        return self.known[text]

    def call(self, result: str, name: str, type: str, *arguments: Value) -> Value:
        self.routines.add((name, type, width := LANES if name == "ranked" else self.width))
        fields = ", ".join(["{}"] * len(arguments))
        return self.emit(result, f"call {result} @{name}.{type}.{width}({fields})", *arguments)

    def integer(self, instruction: str, a: Value, b: Value) -> Value:
        if (neutral := {"add": ZERO, "mul": ONE}.get(instruction)) in (a, b):
            return b if a == neutral else a
        return self.emit("i64", instruction + " {0}, {1.name}", a, b)

    def word(self, type: str, index: int) -> Value:
        """From the job, counting after its head."""
        address = self.emit("ptr", f"getelementptr i64, ptr %job, i64 {HEAD + index}")
        return self.emit(type, f"load {type}, {{}}", address)

    def whole(self, text: str) -> Value:
        if (value := literal(text)) is not None:
            return Value("i64", str(int(value)))
        return self.word("i64", self.kernel.tensors + self.kernel.whole[text])

    def number(self, text: str, type: str) -> Value:
        if (value := literal(text)) is not None:
            return self.constant(value, type)
        if type not in REAL:
            return self.cast(self.splat(self.whole(text)), "i64", type)
        index = self.kernel.tensors + len(self.kernel.whole) + self.kernel.real[text]
        return self.cast(self.splat(self.word("double", index)), "double", type)

    def vector(self, type: str) -> str:
        return f"<{self.width} x {type}>"

    def constant(self, value: float, type: str) -> Value:
        return Value(self.vector(type), f"splat ({type} {constant(value, type)})")

    def splat(self, x: Value) -> Value:
        type, zeros = self.vector(x.type), f"{self.vector('i32')} zeroinitializer"
        first = self.emit(type, f"insertelement {type} poison, {{}}, i32 0", x)
        return self.emit(type, f"shufflevector {{}}, {type} poison, {zeros}", first)

    def cast(self, x: Value, old: str, new: str) -> Value:
        if old == new:
            return x
        if new in REAL:
            way = {"i1": "uitofp", "i64": "sitofp", "float": "fpext", "double": "fptrunc"}[old]
        else:
            way = "fptosi" if old in REAL else "zext" if old == "i1" else "trunc"
        return self.emit(self.vector(new), f"{way} {{}} to {self.vector(new)}", x)

    def index(self, at: Index) -> Value:
        """In the first lane."""
        steps = self.integer("mul", self.counters[at.loop], self.whole(str(at.step)))
        return self.integer("add", steps, self.whole(at.start))

    def lanes(self, at: Index) -> Value:
        """The index in every lane."""
        first = self.splat(self.index(at))
        if self.counters[at.loop] != VECTOR:
            return first
        steps = ", ".join(f"i64 {k * at.step}" for k in range(self.width))
        return self.emit(first.type, f"add {{}}, <{steps}>", first)

    def step(self, step: Step, *x: Value) -> Value:
        kind, type = step.kind, TYPES[step.dtype]
        vector, given = self.vector(type), [TYPES[self.stage.steps[k].dtype] for k in step.operands]
        match kind:
            case _ if kind in INSTRUCTIONS:
                return self.emit(
                    vector, INSTRUCTIONS[kind][given[0] in REAL] + " {0}, {1.name}", *x
                )
            case "number":
                return self.number(step.detail, type)
            case "index":
                return self.lanes(step.detail)
            case "load":
                return self.load(step.detail)
            case "cast":
                return self.cast(x[0], given[0], type)
            case "where":
                return self.emit(vector, "select {}, {}, {}", *x)
            case "not":
                return self.emit(vector, "xor {0}, {1.name}", *x, self.constant(-1, type))
            case "negate":
                form = "fneg {0}" if type in REAL else "sub {1}, {0.name}"
                return self.emit(vector, form, *x, self.constant(0, type))
            case "exp" | "log" if type == "float" and self.width > 1:
                return self.call(vector, kind, type, *x)
            case "ranked":
                row, size = self.address(step.detail)[0], self.whole(step.detail.axes[-1][1])
                rank = self.emit("i64", "extractelement {}, i32 0", x[0])
                return self.splat(self.call(type, "ranked", type, row, size, rank))
        return self.emit(vector, f"call {vector} @llvm.{kind}({{}})", *x)

    # Memory

    def address(self, access: Access) -> tuple[Value, Sequence[Value] | None]:
        """Of an entry, or of a vector in a padded row of scratch space; the latter comes with no
        numbers. Any other row comes with its stride, the first lane's index, its step and its size.
        """
        terms = [*self.offsets(access)]
        row: Sequence[Value] | None = None
        for at, size, stride in access.axes:
            index, is_inside = self.index(at), self.stage.stays_inside(at, size)
            if self.counters[at.loop] == VECTOR:
                is_whole = access.tensor < 0 and stride == "1" and is_inside
                numbers = self.whole(stride), index, self.whole(str(at.step)), self.whole(size)
                terms, row = ([*terms, index], ()) if is_whole else (terms, numbers)
                continue
            if not is_inside:
                index = self.emit("i64", "call i64 @llvm.smax({}, i64 0)", index)
                last = self.integer("sub", self.whole(size), ONE)
                index = self.emit("i64", "call i64 @llvm.smin({}, {})", index, last)
            terms.append(self.integer("mul", index, self.whole(stride)))
        address = self.word("ptr", access.tensor % self.kernel.tensors)
        for term in sorted(terms, key=lambda term: term.place):
            address = self.emit(
                "ptr", f"getelementptr {IN_MEMORY[access.dtype]}, {{}}, {{}}", address, term
            )
        return address, row

    def offsets(self, access: Access) -> Iterator[Value]:
        yield from (
            self.whole(str(access.part)),
            self.integer("mul", ITEM, self.whole(access.item)),
        )
        for factor, size in access.offsets:
            yield self.integer("mul", self.whole(str(factor)), self.whole(size))

    def load(self, access: Access) -> Value:
        (address, row), type = self.address(access), IN_MEMORY[access.dtype]
        if row is None:
            found = self.splat(self.emit(type, f"load {type}, {{}}", address))
        elif row:
            found = self.call(self.vector(type), "read", type, address, *row)
        else:
            found = self.emit(
                self.vector(type), f"load {self.vector(type)}, {{}}, align 1", address
            )
        return self.cast(found, type, TYPES[access.dtype])

    def store(self, target: Access, parts: Sequence[Value]) -> None:
        (address, row), type = self.address(target), IN_MEMORY[target.dtype]
        parts = [self.cast(x, TYPES[target.dtype], type) for x in parts]
        if row:
            name = "write" if len(parts) == 1 else "write_complex"
            self.call("void", name, type, *parts, address, row[0], row[1], row[3])
            return
        for part, x in enumerate(parts):
            x = x if row is not None else self.emit(type, "extractelement {}, i32 0", x)
            place = self.emit("ptr", f"getelementptr {type}, {{}}, i64 {part}", address)
            self.emit("void", "store {}, {}, align 1", x, place)

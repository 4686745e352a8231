"""A kernel as LLVM code. Threads take items, or parts of one stage of an item."""

import ctypes
import math
import struct
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..cpu import machine, openmp
from ..cpu.simd import LANES
from ..memory import empty
from . import cpu_routines as routines
from .kernel import Kernel, Launch, launches, literal
from .nodes import length_rank
from .cpu_routines import IN_MEMORY, TYPES
from .schedule import Access, Index, Result, Stage, Step

SHARED = 60_000  # steps, from which a second thread saves more than it costs
KEPT = 1 << 20  # bytes
CPU = torch.device("cpu")

# A job is a row of 64-bit words: a count of the tasks that have been taken, a `Launch`, the
# addresses of the tensors, and the kernel's whole and real numbers.
HEAD = 1 + len(Launch._fields)
WORK = """
define void @work(ptr %job) {{
  %head = load [5 x i64], ptr %job
  %batch = extractvalue [5 x i64] %head, 1
  %parts = extractvalue [5 x i64] %head, 2
  %first = extractvalue [5 x i64] %head, 3
  %end = extractvalue [5 x i64] %head, 4
  br label %take
take:
  %task = atomicrmw add ptr %job, i64 1 monotonic
  %item = udiv i64 %task, %parts
  %part = urem i64 %task, %parts
  %any = icmp slt i64 %item, %batch
  br i1 %any, label %step, label %done
step:
  %k = phi i64 [%first, %take], [%next, %step]
  %entry = getelementptr ptr, ptr @stages, i64 %k
  %stage = load ptr, ptr %entry
  call void %stage(ptr %job, i64 %item, i64 %part, i64 %parts)
  %next = add i64 %k, 1
  %more = icmp slt i64 %next, %end
  br i1 %more, label %step, label %take
done:
  ret void
}}
@stages = internal constant [{count} x ptr] [{stages}]
"""

# For whole numbers and conditions, and for real numbers.
INSTRUCTIONS = {
    "add": ("add", "fadd contract"),
    "subtract": ("sub", "fsub contract"),
    "multiply": ("mul", "fmul contract"),
    "divide": ("", "fdiv"),
    "and": ("and", ""),
    "or": ("or", ""),
    "less": ("icmp slt", "fcmp olt"),
    "at_most": ("icmp sle", "fcmp ole"),
    "equal": ("icmp eq", "fcmp oeq"),
}
CASTS = {"bi": "zext", "bf": "uitofp", "bd": "uitofp", "if": "sitofp", "id": "sitofp"}
CASTS |= {"fi": "fptosi", "di": "fptosi", "fd": "fpext", "df": "fptrunc"}
LETTERS = {"i1": "b", "i64": "i", "float": "f", "double": "d"}


class Room(threading.local):
    """Scratch space that a thread keeps for small calls."""

    def __init__(self) -> None:
        self.memory = ctypes.create_string_buffer(KEPT + 64)
        self.address = -(-ctypes.addressof(self.memory) // 64) * 64


ROOM = Room()


class Runner:
    def __init__(self, kernel: Kernel) -> None:
        used: set[tuple] = set()
        each = [Writer(kernel, stage, used).text(k) for k, stage in enumerate(kernel.stages)]
        names = ", ".join(f"ptr @stage{k}" for k in range(len(each)))
        each.append(WORK.format(count=len(each), stages=names))
        text = "\n".join([*each, *(routines.define(*routine) for routine in sorted(used))])
        code = machine.cached(text, lambda: machine.compiled(text))
        whole, real = HEAD + len(kernel.fields) + 1 + len(kernel.whole), len(kernel.real)
        self.work, self.words = openmp.Work(machine.loaded(code, "work")), ctypes.c_int64 * (whole + real)
        self.pack = struct.Struct(f"{whole}q{real}d").pack_into

    def run(
        self, tensors: Sequence[Tensor], whole: tuple, real: tuple, work: tuple, scratch: int, batch: int
    ) -> None:
        """See `binding.Call`."""
        room = None if batch * scratch <= KEPT else empty([batch * scratch], torch.uint8, CPU)
        fields = *map(Tensor.data_ptr, tensors), ROOM.address if room is None else room.data_ptr()
        job, fields = self.words(), fields + whole + real
        if batch * sum(work) < SHARED:
            self.pack(job, 0, 0, batch, 1, 0, len(work), *fields)
            self.work(job)
            return
        threads = openmp.count()
        shares = [1 if steps < SHARED or batch >= 4 * threads else threads for steps in work]
        for launch in launches(batch, shares):
            self.pack(job, 0, 0, *launch, *fields)
            openmp.together(self.work, job, batch * launch.parts)


class Value(NamedTuple):
    type: str
    name: str
    level: int = 0  # how many loops it must be inside

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


class Writer:
    """One stage as a function. Each instruction is put outside as many loops as it can be.

    The loops are, from the outside: one over all rows, one along a row in vectors, and one that
    reduces another axis.
    """

    def __init__(self, kernel: Kernel, stage: Stage, used: set[tuple]) -> None:
        self.kernel, self.stage, self.used = kernel, stage, used
        self.width = 1 if stage.lane is None else LANES
        self.lines: list[list[str]] = [[], [], [], []]  # by level, before the next loop
        self.closing: list[list[str]] = [[], [], [], []]  # and after it
        self.phis: list[list[str]] = [[], [], [], []]
        self.known: dict[str, Value] = {}
        self.counters = [Value("i64", f"%i{level}", level) for level in range(4)]

    def text(self, number: int) -> str:
        stage, one = self.stage, self.whole("1")
        self.loops = {stage.reduced: self.counters[3], stage.lane: self.counters[2]}
        rows, left = one, self.counters[1]
        for k in reversed([k for k in range(len(stage.sizes)) if k not in self.loops]):
            size = self.whole(stage.sizes[k])
            self.loops[k] = left if k == min({*range(k + 1)} - {*self.loops}) else self.integer("urem", left, size)
            rows, left = self.integer("mul", rows, size), self.integer("udiv", left, size)
        values: list[Value] = []
        for step in stage.steps:
            values.append(self.step(step, *(values[k] for k in step.operands)))
        for result in stage.results:
            self.result(result, values[result.step])

        part, parts = Value("i64", "%part"), Value("i64", "%parts")
        first, end = (
            self.integer("udiv", self.integer("mul", rows, k), parts) for k in (part, self.integer("add", part, one))
        )
        inner = (stage.lane, None if stage.reduced == stage.lane else stage.reduced)
        sizes = [one if k is None else self.whole(stage.sizes[k]) for k in inner]
        ranges = (first.name, end, 1), ("0", sizes[0], self.width), ("0", sizes[1], 1)
        header = f"define internal void @stage{number}(ptr %job, i64 %item, i64 %part, i64 %parts) {{"
        guard = f"%some = icmp slt {first}, {end.name}\nbr i1 %some, label %begin, label %done\nbegin:"
        loops = self.loop(1, ranges)
        return "\n".join([header, *self.lines[0], guard, *loops, "br label %done\ndone:\nret void\n}"])

    def loop(self, n: int, ranges: Sequence[tuple[str, Value, int]]) -> Iterator[str]:
        """It runs at least once."""
        if n <= len(ranges):
            first, end, step = ranges[n - 1]
            yield f"br label %before{n}\nbefore{n}:\nbr label %loop{n}\nloop{n}:"
            yield f"%i{n} = phi i64 [{first}, %before{n}], [%next{n}, %latch{n}]"
            yield from (*self.phis[n], *self.lines[n], *self.loop(n + 1, ranges), *self.closing[n])
            yield f"br label %latch{n}\nlatch{n}:\n%next{n} = add i64 %i{n}, {step}"
            yield f"%more{n} = icmp slt i64 %next{n}, {end.name}"
            yield f"br i1 %more{n}, label %loop{n}, label %after{n}\nafter{n}:"

    # Values

    def emit(self, type: str, form: str, *operands: Value) -> Value:
        """`form` has places for the operands."""
        if (text := form.format(*operands)) not in self.known:
            level = max((operand.level for operand in operands), default=0)
            self.known[text] = value = Value(type, f"%v{len(self.known)}", level)
            self.lines[level].append(f"{value.name} = {text}")
        return self.known[text]

    def integer(self, instruction: str, a: Value, b: Value) -> Value:
        neutral = "0" if instruction == "add" else "1"
        if instruction in ("add", "mul") and neutral in (a.name, b.name):
            return b if a.name == neutral else a
        return self.emit("i64", instruction + " {0}, {1.name}", a, b)

    def word(self, type: str, place: int) -> Value:
        return self.emit(type, f"load {type}, {{}}", self.emit("ptr", f"getelementptr i64, ptr %job, i64 {place}"))

    def whole(self, text: str) -> Value:
        if (value := literal(text)) is not None:
            return Value("i64", str(int(value)))
        return self.word("i64", HEAD + len(self.kernel.fields) + 1 + self.kernel.whole[text])

    def vector(self, type: str) -> str:
        return f"<{self.width} x {type}>"

    def splat(self, x: Value) -> Value:
        type = self.vector(x.type)
        first = self.emit(type, f"insertelement {type} poison, {{}}, i32 0", x)
        return self.emit(type, f"shufflevector {{}}, {type} poison, {self.vector('i32')} zeroinitializer", first)

    def constant(self, value: float, type: str) -> Value:
        return Value(self.vector(type), f"splat ({type} {routines.constant(value, type)})")

    def cast(self, x: Value, old: str, new: str) -> Value:
        if old == new:
            return x
        instruction = CASTS.get(LETTERS.get(old, "") + LETTERS.get(new, ""), "zext" if old == "i1" else "trunc")
        return self.emit(self.vector(new), f"{instruction} {{}} to {self.vector(new)}", x)

    def index(self, at: Index) -> Value:
        """Of the first lane."""
        counter = self.whole("0") if at.loop is None else self.loops[at.loop]
        return self.integer("add", self.integer("mul", counter, self.whole(str(at.step))), self.whole(at.start))

    def lanes(self, at: Index) -> Value:
        """The index in every lane."""
        first = self.splat(self.index(at))
        if not self.is_along(at):
            return first
        steps = ", ".join(f"i64 {k * at.step}" for k in range(self.width))
        return self.emit(first.type, f"add {{}}, <{steps}>", first)

    def is_along(self, at: Index) -> bool:
        return at.loop is not None and at.loop == self.stage.lane

    def step(self, step: Step, *x: Value) -> Value:
        kind, type = step.kind, TYPES[step.dtype]
        vector, given = self.vector(type), [TYPES[self.stage.steps[k].dtype] for k in step.operands]
        if kind in INSTRUCTIONS:
            instruction = INSTRUCTIONS[kind][given[0] in ("float", "double")]
            return self.emit(vector, instruction + " {0}, {1.name}", *x)
        match kind:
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
                return self.emit(vector, "sub {1}, {0.name}" if type == "i64" else "fneg {0}", *x, self.constant(0, type))
            case "ranked":
                row, size = self.address(step.detail)[0], self.whole(step.detail.axes[-1][1])
                rank = self.emit("i64", "extractelement {}, i32 0", x[0])
                return self.splat(self.emit(type, *self.call(type, "ranked", type, row, size, rank)))
        return self.emit(vector, f"call {vector} @llvm.{kind}({{}})", *x)

    def number(self, text: str, type: str) -> Value:
        if (value := literal(text)) is not None:
            return self.constant(value, type)
        if type in ("i1", "i64"):
            return self.cast(self.splat(self.whole(text)), "i64", type)
        place = HEAD + len(self.kernel.fields) + 1 + len(self.kernel.whole) + self.kernel.real[text]
        return self.cast(self.splat(self.word("double", place)), "double", type)

    def call(self, result: str, name: str, type: str, *arguments: Value) -> tuple:
        """The form and the operands of a call of one of the `routines`."""
        self.used.add((name, type))
        return f"call {result} @{name}.{type}({', '.join(['{}'] * len(arguments))})", *arguments

    # Memory

    def address(self, access: Access) -> tuple[Value, tuple[Index, str, str] | None]:
        """Of an entry; or of a row, with the axis that the lanes run along."""
        terms, along = [self.integer("mul", Value("i64", "%item"), self.whole(access.item))], None
        terms += (self.integer("mul", self.whole(str(n)), self.whole(size)) for n, size in access.offsets if n)
        for at, size, stride in access.axes:
            if self.is_along(at):
                along = at, size, stride
                continue
            index = self.index(at)
            if not self.is_inside(at, size):
                last = self.integer("sub", self.whole(size), self.whole("1"))
                index = self.emit("i64", "call i64 @llvm.smax({}, i64 0)", index)
                index = self.emit("i64", "call i64 @llvm.smin({}, {})", index, last)
            terms.append(self.integer("mul", index, self.whole(stride)))
        address = self.word("ptr", HEAD + access.tensor % (len(self.kernel.fields) + 1))
        for term in sorted(terms, key=lambda term: term.level):
            address = self.moved(address, IN_MEMORY[access.dtype], term)
        return address, along

    def moved(self, address: Value, type: str, distance: Value) -> Value:
        return self.emit("ptr", f"getelementptr {type}, {{}}, {{}}", address, distance)

    def is_inside(self, at: Index, size: str) -> bool:
        return at.loop is not None and at == Index(at.loop) and self.stage.sizes[at.loop] == size

    def is_whole(self, access: Access, at: Index, size: str, stride: str) -> bool:
        """Whether a whole vector lies there, as in a padded row of scratch space."""
        return access.tensor < 0 and stride == "1" and self.is_inside(at, size)

    def load(self, access: Access) -> Value:
        (address, along), type = self.address(access), IN_MEMORY[access.dtype]
        vector = self.vector(type)
        if along is None:
            found = self.splat(self.emit(type, f"load {type}, {{}}", address))
        elif self.is_whole(access, *along):
            address = self.moved(address, type, self.counters[2])
            found = self.emit(vector, f"load {vector}, {{}}, align 1", address)
        else:
            at, size, stride = along
            place = self.whole(stride), self.index(at), self.whole(str(at.step)), self.whole(size)
            found = self.emit(vector, *self.call(vector, "read", type, address, *place))
        return self.cast(found, type, TYPES[access.dtype])

    def result(self, result: Result, x: Value) -> None:
        """The instructions that finish and store it go after the loops that they need."""
        target, type = result.target, TYPES[result.target.dtype]
        address, along = self.address(target)
        if along and self.is_whole(target, *along):
            address = self.moved(address, IN_MEMORY[target.dtype], self.counters[2])
        place = [self.whole(text) for text in along[1:]] if along else []
        level, lines = 2, self.lines
        if result.reduction:
            level = 1 if self.stage.reduced == self.stage.lane else 2
            x, held = self.accumulated(result.reduction, x, type, level + 1)
        self.lines = [self.closing[level]] * 4  # What follows is not shared with other results.
        known = dict(self.known)
        if result.reduction and level == 1:
            operation = routines.REDUCTIONS[result.reduction, held != "i64"].format(held)
            x = self.splat(self.emit(held, operation + " {})", x))
        x = self.cast(x, held, type) if result.reduction else x
        x, type = self.cast(x, type, IN_MEMORY[target.dtype]), IN_MEMORY[target.dtype]
        if along is None:
            form, *operands = "store {}, {}", self.emit(type, "extractelement {}, i32 0", x), address
        elif self.is_whole(target, *along):
            form, *operands = "store {}, {}, align 1", x, address
        else:
            form, *operands = self.call("void", "write", type, x, address, place[1], self.counters[2], place[0])
        self.closing[level].append(form.format(*operands))
        self.lines = lines
        self.known = {text if text in known else value.name: value for text, value in self.known.items()}

    def accumulated(self, kind: str, x: Value, type: str, level: int) -> tuple[Value, str]:
        """The running result, and its type. A sum over a long axis is kept in double precision."""
        stage, is_real = self.stage, type != "i64"
        assert stage.reduced is not None
        size = stage.sizes[stage.reduced]
        held = "double" if kind == "sum" and is_real and length_rank(size) else type
        x = self.cast(x, type, held)
        start = self.constant(0 if kind == "sum" else -math.inf, held)
        total = Value(x.type, f"%total{len(self.known)}", level)
        if stage.reduced == stage.lane:
            ends = self.lanes(Index(stage.lane)), self.splat(self.whole(size))
            inside = self.emit(self.vector("i1"), "icmp slt {0}, {1.name}", *ends)
            x = self.emit(x.type, "select {}, {}, {}", inside, x, start)
        if kind == "sum":
            after = self.emit(x.type, INSTRUCTIONS["add"][is_real] + " {0}, {1.name}", total, x)
        else:
            larger = "maximum" if is_real else "smax"
            after = self.emit(x.type, f"call {x.type} @llvm.{larger}({{}}, {{}})", total, x)
        sources = f"[{start.name}, %before{level}], [{after.name}, %latch{level}]"
        self.phis[level].append(f"{total.name} = phi {x.type} {sources}")
        return after, held

"""One frame of a `Program` as LLVM vector code, with an instruction for every operation."""

import ctypes
import struct
from itertools import chain
from typing import NamedTuple

from ..cpu.simd import LANES
from .graph import Value
from .layout import row_length
from .program import Program, Sweep
from .team import BUFFERS, MEET, SHARE

V = f"<{LANES} x float>"
OPERATIONS = {
    "add": "{y} = fadd contract {V} {0}, {1}",
    "multiply": "{y} = fmul contract {V} {0}, {1}",
    "reciprocal": "{y} = fdiv {V} splat (float 1.0), {0}",
    "rsqrt": "{y}.0 = call {V} @llvm.sqrt({V} {0})\n{y} = fdiv {V} splat (float 1.0), {y}.0",
    "exp": "{y} = call {V} @llvm.exp({V} {0})",
    "log": "{y} = call {V} @llvm.log({V} {0})",
    "greater": "{y}.0 = fcmp ogt {V} {0}, {1}\n"
    "{y} = select <{n} x i1> {y}.0, {V} splat (float 1.0), {V} zeroinitializer",
    "where": "{y}.0 = fcmp une {V} {0}, zeroinitializer\n"
    "{y} = select <{n} x i1> {y}.0, {V} {1}, {V} {2}",
}


class Code(NamedTuple):
    text: str  # defines `frame`, a function of the buffers, the table and a thread's `SHARE`
    scratch: int  # slots
    table: bytes


class Store(NamedTuple):
    buffer: str
    slot: int
    value: Value


class Unrolled:
    """Writes the function that does one frame: a loop over blocks of bins for each sweep.

    What is the same in every bin is worked out before the loop, from the first block.
    """

    def __init__(self, program: Program) -> None:
        self.program, self.nodes = program, program.graph.nodes
        self.uniform = program.graph.uniform(program.shared)
        self.old = program.graph.arguments("state", len(program.state))
        results = [Store("state", *item) for item in program.changed.items()]
        results += [Store("output", *item) for item in enumerate(program.outputs)]
        self.results = sorted(results)
        # Values that a later sweep uses wait in the scratch buffer.
        self.handed_on: dict[Value, int] = {}
        for sweep in program.sweeps:
            used = [v for index in sweep.nodes + sweep.pools for v in program.graph.operands(index)]
            used += [] if sweep.pools else [result.value for result in self.results]
            for index in sorted({*map(abs, used)} - {*sweep.nodes} - self.uniform):
                if self.nodes[index][0] in OPERATIONS:
                    self.handed_on.setdefault(index, len(self.handed_on))

        self.names: dict[Value, str] = {}
        self.offset = ".first"  # what makes a buffer's name that of the current block
        buffers = ", ".join(f"ptr {'noalias' * (name != 'board')} %{name}" for name in BUFFERS)
        self.lines = [f"define internal void @frame({buffers}, ptr %table, {SHARE}) noinline {{"]
        self.lines.append("before0:")
        self._point_to("%first_bin")
        for number, sweep in enumerate(program.sweeps):
            self._compute([index for index in sweep.nodes if index in self.uniform], [])
            self._loop(number, sweep)
        self.lines += MEET, "ret void\n}"

    def code(self) -> Code:
        return Code("\n".join(self.lines), len(self.handed_on), b"")

    def _loop(self, n: int, sweep: Sweep) -> None:
        emit, bins, lasting = self.lines.append, self.program.bins, dict(self.names)
        emit(f"br label %sweep{n}\nsweep{n}:")
        emit(f"%f{n} = phi i64 [%first_bin, %before{n}], [%next{n}, %sweep{n}]")
        self.offset = str(n)
        self._point_to(f"%f{n}")
        varying = [index for index in sweep.nodes if index not in self.uniform]
        terms = [Store("board", self.program.pools[p], self.nodes[p][1][0]) for p in sweep.pools]
        self._compute(varying, terms or self.results)
        emit(f"%next{n} = add i64 %f{n}, {LANES}\n%more{n} = icmp slt i64 %next{n}, %end_bin")
        emit(f"br i1 %more{n}, label %sweep{n}, label %before{n + 1}\nbefore{n + 1}:")
        self.names, self.offset = lasting, ""
        self.lines += [MEET] * bool(terms)
        for p, term in zip(sweep.pools, terms, strict=True):
            row = self._address(*term[:2])
            self.names[p] = self._assign(f"call {V} @pool(ptr {row}, i32 {bins})")
        self.offset = ".first"

    def _point_to(self, first: str) -> None:
        for name in BUFFERS:
            self.lines.append(
                f"%{name}{self.offset} = getelementptr float, ptr %{name}, i64 {first}"
            )

    def _compute(self, indices: list[Value], results: list[Store]) -> None:
        """Each result is stored as soon as it is known, which frees its register."""
        waiting: dict[Value, list[Store]] = {}
        for result in results:
            waiting.setdefault(abs(result.value), []).append(result)
        for index in indices:
            kind, operands, _ = self.nodes[index]
            if kind in OPERATIONS:
                names, y = [*map(self._name, operands)], f"%v{index}"
                self.lines.append(OPERATIONS[kind].format(*names, y=y, V=V, n=LANES))
                self.names[index] = y
            elif index in self.uniform:
                self._name(index)
            if index in self.handed_on:
                self._store("scratch", self.handed_on[index], index)
            for result in waiting.pop(index, ()):
                self._store(*result)
        for result in chain(*waiting.values()):
            self._store(*result)

    def _store(self, buffer: str, slot: int, value: Value) -> None:
        if buffer == "state":
            self._name(self.old[slot])  # Read it while it is still there.
        name = self._name(value)
        self.lines.append(f"store {V} {name}, ptr {self._address(buffer, slot)}, align 4")

    def _name(self, value: Value) -> str:
        """How to refer to a value from here on, loading or negating it if need be."""
        if value not in self.names:
            kind, _, detail = self.nodes[abs(value)]
            if value < 0:
                name = self._assign(f"fneg contract {V} {self._name(-value)}")
            elif kind == "constant":
                name = f"splat (float 0x{struct.pack('>d', ctypes.c_float(detail).value).hex()})"
            else:
                place = ("scratch", self.handed_on[value]) if kind in OPERATIONS else (kind, detail)
                name = self._assign(f"load {V}, ptr {self._address(*place)}, align 4")
            self.names[value] = name
        return self.names[value]

    def _address(self, buffer: str, slot: float) -> str:
        distance = slot * row_length(self.program.bins)
        return self._assign(f"getelementptr float, ptr %{buffer}{self.offset}, i64 {distance}")

    def _assign(self, instruction: str) -> str:
        name = f"%t{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return name

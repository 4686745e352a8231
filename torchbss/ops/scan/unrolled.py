"""One frame of a `Program` as LLVM vector code, with an instruction for every operation."""

import ctypes
import struct
from itertools import chain
from typing import NamedTuple

from ..cpu.simd import LANES
from .graph import Value
from .layout import row_length
from .program import Program, Sweep

BUFFERS = "state", "input", "output", "scratch"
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
    text: str  # defines `frame`, a function of the buffers and the table
    scratch: int  # slots
    table: bytes


class Store(NamedTuple):
    buffer: str
    slot: int
    value: Value


class Unrolled:
    """Writes the function that does one frame: a loop over blocks of bins for each sweep.

    What is the same in every bin is worked out before the loop, and kept in the first block.
    """

    def __init__(self, program: Program) -> None:
        self.program, self.nodes = program, program.graph.nodes
        self.uniform = program.graph.uniform(program.shared)
        self.old = program.graph.arguments("state", len(program.state))
        results = [Store("state", *item) for item in program.changed.items()]
        results += [Store("output", *item) for item in enumerate(program.outputs)]
        self.once = [r for r in results if r.buffer == "state" and self.old[r.slot] in self.uniform]
        self.results = sorted({*results} - {*self.once})
        # Values that a later sweep uses wait in the scratch buffer.
        self.handed_on: dict[Value, int] = {}
        for sweep in program.sweeps:
            used = [v for index in sweep.nodes + sweep.pools for v in program.graph.operands(index)]
            used += [] if sweep.pools else [result.value for result in self.results]
            for index in sorted({*map(abs, used)} - {*sweep.nodes} - self.uniform):
                if self.nodes[index][0] in OPERATIONS:
                    self.handed_on.setdefault(index, len(self.handed_on))

        self.names: dict[Value, str] = {}
        self.offset = ""  # what makes a buffer's name that of the current block
        buffers = ", ".join(f"ptr noalias %{name}" for name in BUFFERS)
        self.lines = [f"define internal void @frame({buffers}, ptr %table) noinline {{\nbefore0:"]
        for number, sweep in enumerate(program.sweeps):
            self._compute([index for index in sweep.nodes if index in self.uniform], [])
            self._loop(number, sweep)
        self._compute([], self.once)
        self.lines.append("ret void\n}")

    def code(self) -> Code:
        return Code("\n".join(self.lines), len(self.handed_on), b"")

    def _loop(self, n: int, sweep: Sweep) -> None:
        emit, bins, lasting = self.lines.append, self.program.bins, dict(self.names)
        emit(f"br label %sweep{n}\nsweep{n}:")
        emit(f"%f{n} = phi i32 [0, %before{n}], [%next{n}, %sweep{n}]")
        for p in sweep.pools:
            emit(f"%sum{p} = phi {V} [zeroinitializer, %before{n}], [%sum{p}.1, %sweep{n}]")
        for buffer in BUFFERS:
            emit(f"%{buffer}{n} = getelementptr float, ptr %{buffer}, i32 %f{n}")
        self.offset = str(n)
        varying = [index for index in sweep.nodes if index not in self.uniform]
        self._compute(varying, [] if sweep.pools else self.results)
        emit(f"%inside{n} = call <{LANES} x i1> @llvm.get.active.lane.mask(i32 %f{n}, i32 {bins})")
        for p in sweep.pools:
            emit(f"%sum{p}.0 = fadd {V} %sum{p}, {self._name(self.program.graph.operands(p)[0])}")
            emit(f"%sum{p}.1 = select <{LANES} x i1> %inside{n}, {V} %sum{p}.0, {V} %sum{p}")
        emit(f"%next{n} = add i32 %f{n}, {LANES}\n%more{n} = icmp slt i32 %next{n}, {bins}")
        emit(f"br i1 %more{n}, label %sweep{n}, label %before{n + 1}\nbefore{n + 1}:")
        self.names, self.offset = lasting, ""
        for p in sweep.pools:
            emit(f"%v{p}.0 = call reassoc float @llvm.vector.reduce.fadd(float 0.0, {V} %sum{p}.1)")
            emit(f"%v{p}.1 = insertelement {V} poison, float %v{p}.0, i32 0")
            emit(f"%v{p} = shufflevector {V} %v{p}.1, {V} poison, <{LANES} x i32> zeroinitializer")
            self.names[p] = f"%v{p}"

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

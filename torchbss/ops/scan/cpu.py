"""A `Program` as vector code, compiled by Numba's LLVM. Threads take whole streams."""

import ctypes
import platform
import struct
from collections.abc import Callable
from functools import cache
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from ..cpu import threads
from ..cpu.machine import compiled
from ..cpu.simd import LANES
from .graph import Value
from .layout import row_length
from .program import Program, Sweep

LARGEST = 120_000  # operations in a program; more would take too long to compile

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

# What a dead microphone leaves in a running mean decays to subnormal numbers, which are slow.
FLUSH_SUBNORMALS = """
  %modes = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %modes)
  %before = load i32, ptr %modes
  %flushing = or i32 %before, 32832
  store i32 %flushing, ptr %modes
  call void @llvm.x86.sse.ldmxcsr(ptr %modes)
""", """
  store i32 %before, ptr %modes
  call void @llvm.x86.sse.ldmxcsr(ptr %modes)
"""  # fmt: skip

# A job is (next stream, streams, frames, state, input, output, scratch).
WORKER = """
define void @work(ptr %job) {{
{enter}
  %fields = load {{i64, i64, i64, ptr, ptr, ptr, ptr}}, ptr %job
  %streams = extractvalue {{i64, i64, i64, ptr, ptr, ptr, ptr}} %fields, 1
  %frames = extractvalue {{i64, i64, i64, ptr, ptr, ptr, ptr}} %fields, 2
  %states = extractvalue {{i64, i64, i64, ptr, ptr, ptr, ptr}} %fields, 3
  %inputs = extractvalue {{i64, i64, i64, ptr, ptr, ptr, ptr}} %fields, 4
  %outputs = extractvalue {{i64, i64, i64, ptr, ptr, ptr, ptr}} %fields, 5
  %scratches = extractvalue {{i64, i64, i64, ptr, ptr, ptr, ptr}} %fields, 6
  br label %take
take:
  %b = atomicrmw add ptr %job, i64 1 monotonic
  %start = mul i64 %b, %frames
  %any = icmp slt i64 %b, %streams
  br i1 %any, label %step, label %done
step:
  %count = phi i64 [0, %take], [%next, %step]
  %next = add i64 %count, 1
  %left = sub i64 %frames, %next
  %t = add i64 %start, {frame}
  %state = getelementptr [{state} x float], ptr %states, i64 %b
  %input = getelementptr [{input} x float], ptr %inputs, i64 %t
  %output = getelementptr [{output} x float], ptr %outputs, i64 %t
  %scratch = getelementptr [{scratch} x float], ptr %scratches, i64 %b
  call void @frame(ptr %state, ptr %input, ptr %output, ptr %scratch)
  %more = icmp sgt i64 %left, 0
  br i1 %more, label %step, label %take
done:
{leave}
  ret void
}}
"""


class Result(NamedTuple):
    buffer: str
    slot: int
    value: Value


def fits(program: Program, device: torch.device) -> bool:
    return program.size <= LARGEST


def run(program: Program, state: Tensor, inputs: Tensor, outputs: Tensor) -> None:
    """All three are contiguous. The state is updated in place."""
    work, handed_on = _kernel(program)
    scratch = state.new_empty(len(state), handed_on, state.shape[2])
    buffers = (tensor.data_ptr() for tensor in (state, inputs, outputs, scratch))
    threads.together(work, (ctypes.c_int64 * 7)(0, *inputs.shape[:2], *buffers), len(state))


@cache
def _kernel(program: Program) -> tuple[Callable, int]:
    frame, row = _Frame(program), row_length(program.bins)
    enter, leave = FLUSH_SUBNORMALS if platform.machine() in ("x86_64", "AMD64") else ("", "")
    worker = WORKER.format(
        enter=enter,
        leave=leave,
        frame="%left" if program.backwards else "%count",
        state=len(program.state) * row,
        input=program.inputs * row,
        output=len(program.outputs) * row,
        scratch=len(frame.handed_on) * row,
    )
    return threads.Work(compiled("\n".join([*frame.lines, worker]), "work")), len(frame.handed_on)


class _Frame:
    """Writes the function that does one frame: a loop over blocks of bins for each sweep.

    What is the same in every bin is worked out before the loop, and kept in the first block.
    """

    def __init__(self, program: Program) -> None:
        self.program, self.nodes = program, program.graph.nodes
        self.uniform = program.graph.uniform(program.shared)
        self.old = program.graph.arguments("state", len(program.state))
        results = [Result("state", *item) for item in program.changed.items()]
        results += [Result("output", *item) for item in enumerate(program.outputs)]
        self.once = [r for r in results if r.buffer == "state" and self.old[r.slot] in self.uniform]
        self.results = sorted({*results} - {*self.once})
        # Values that a later sweep uses wait in the scratch buffer.
        self.handed_on: dict[Value, int] = {}
        for sweep in program.sweeps:
            used = [v for index in sweep.nodes + sweep.pools for v in self.nodes[index].operands]
            used += [] if sweep.pools else [result.value for result in self.results]
            for index in sorted({*map(abs, used)} - {*sweep.nodes} - self.uniform):
                if self.nodes[index].kind in OPERATIONS:
                    self.handed_on.setdefault(index, len(self.handed_on))

        self.names: dict[Value, str] = {}
        self.offset = ""  # what makes a buffer's name that of the current block
        buffers = ", ".join(f"ptr noalias %{name}" for name in BUFFERS)
        self.lines = [f"define internal void @frame({buffers}) noinline {{\nbefore0:"]
        for number, sweep in enumerate(program.sweeps):
            self._compute([index for index in sweep.nodes if index in self.uniform], [])
            self._loop(number, sweep)
        self._compute([], self.once)
        self.lines.append("ret void\n}")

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
            emit(f"%sum{p}.0 = fadd {V} %sum{p}, {self._name(self.nodes[p].operands[0])}")
            emit(f"%sum{p}.1 = select <{LANES} x i1> %inside{n}, {V} %sum{p}.0, {V} %sum{p}")
        emit(f"%next{n} = add i32 %f{n}, {LANES}\n%more{n} = icmp slt i32 %next{n}, {bins}")
        emit(f"br i1 %more{n}, label %sweep{n}, label %before{n + 1}\nbefore{n + 1}:")
        self.names, self.offset = lasting, ""
        for p in sweep.pools:
            emit(f"%v{p}.0 = call reassoc float @llvm.vector.reduce.fadd(float 0.0, {V} %sum{p}.1)")
            emit(f"%v{p}.1 = insertelement {V} poison, float %v{p}.0, i32 0")
            emit(f"%v{p} = shufflevector {V} %v{p}.1, {V} poison, <{LANES} x i32> zeroinitializer")
            self.names[p] = f"%v{p}"

    def _compute(self, indices: list[Value], results: list[Result]) -> None:
        """Each result is stored as soon as it is known, which frees its register."""
        waiting: dict[Value, list[Result]] = {}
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

"""A `Program` as vector code for the CPU, compiled by Numba's LLVM. A thread takes whole streams."""

import ctypes
import platform
import struct
from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

from ..cpu import threads
from ..cpu.machine import compiled
from ..cpu.simd import LANES
from .graph import Value
from .layout import row_length
from .program import Program, Sweep

LARGEST = 60_000  # operations in a program; more would take too long to compile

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


def fits(program: Program, device: torch.device) -> bool:
    return program.size <= LARGEST


def run(program: Program, state: Tensor, inputs: Tensor, outputs: Tensor) -> None:
    """All three are contiguous. The state is updated in place."""
    work, handed_on = _kernel(program)
    scratch = state.new_empty(len(state), handed_on, state.shape[2])
    buffers = (tensor.data_ptr() for tensor in (state, inputs, outputs, scratch))
    threads.together(work, (ctypes.c_int64 * 7)(0, *inputs.shape[:2], *buffers), len(state))


@cache
def _kernel(program: Program) -> tuple[threads.Work, int]:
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
    return threads.Work(compiled("\n".join([*frame.lines(), worker]), "work")), len(frame.handed_on)


class _Frame:
    """Writes the function that does one frame: a loop over blocks of bins for each sweep."""

    def __init__(self, program: Program) -> None:
        self.program, self.nodes = program, program.graph.nodes
        self.stores: dict[Value, list[tuple[str, int, Value]]] = {}
        for buffer, slots in ("state", program.changed.items()), ("output", enumerate(program.outputs)):
            for slot, value in slots:
                self.stores.setdefault(abs(value), []).append((buffer, slot, value))
        # Values that a later sweep uses wait in the scratch buffer.
        self.handed_on: dict[Value, int] = {}
        for sweep in program.sweeps:
            used = {abs(v) for index in sweep.nodes + sweep.pools for v in self.nodes[index].operands}
            for index in sorted(used.union(() if sweep.pools else self.stores) - {*sweep.nodes}):
                if self.nodes[index].kind in OPERATIONS:
                    self.handed_on.setdefault(index, len(self.handed_on))

    def lines(self) -> Iterator[str]:
        buffers = ", ".join(f"ptr noalias %{name}" for name in ("state", "input", "output", "scratch"))
        yield f"define internal void @frame({buffers}) noinline {{\nbefore0:"
        for number, sweep in enumerate(self.program.sweeps):
            self.number, self.names, self.body = number, {}, []
            yield from self._loop(sweep)
        yield "ret void\n}"

    def _loop(self, sweep: Sweep) -> Iterator[str]:
        n, bins = self.number, self.program.bins
        yield f"br label %sweep{n}\nsweep{n}:"
        yield f"%f{n} = phi i32 [0, %before{n}], [%next{n}, %sweep{n}]"
        for p in sweep.pools:
            yield f"%sum{p} = phi {V} [zeroinitializer, %before{n}], [%sum{p}.1, %sweep{n}]"
        for buffer in ("state", "input", "output", "scratch"):
            yield f"%{buffer}{n} = getelementptr float, ptr %{buffer}, i32 %f{n}"
        self._compute(sweep)
        terms = [self._name(self.nodes[p].operands[0]) for p in sweep.pools]
        yield from self.body
        yield f"%inside{n} = call <{LANES} x i1> @llvm.get.active.lane.mask(i32 %f{n}, i32 {bins})"
        for p, term in zip(sweep.pools, terms, strict=True):
            yield f"%sum{p}.0 = fadd {V} %sum{p}, {term}"
            yield f"%sum{p}.1 = select <{LANES} x i1> %inside{n}, {V} %sum{p}.0, {V} %sum{p}"
        yield f"%next{n} = add i32 %f{n}, {LANES}\n%more{n} = icmp slt i32 %next{n}, {bins}"
        yield f"br i1 %more{n}, label %sweep{n}, label %before{n + 1}\nbefore{n + 1}:"
        for p in sweep.pools:
            yield f"%p{p}.0 = call reassoc float @llvm.vector.reduce.fadd(float 0.0, {V} %sum{p}.1)"
            yield f"%p{p}.1 = insertelement {V} poison, float %p{p}.0, i32 0"
            yield f"%p{p} = shufflevector {V} %p{p}.1, {V} poison, <{LANES} x i32> zeroinitializer"

    def _compute(self, sweep: Sweep) -> None:
        stores = {} if sweep.pools else dict(self.stores)
        old = self.program.graph.arguments("state", len(self.program.state))

        def store(buffer: str, slot: int, value: Value) -> None:
            if buffer == "state":
                self._name(old[slot])  # Read it while it is still there.
            name = self._name(value)
            self.body.append(f"store {V} {name}, ptr {self._address(buffer, slot)}, align 4")

        for index in sweep.nodes:
            kind, operands, _ = self.nodes[index]
            if kind in OPERATIONS:
                names, y = [*map(self._name, operands)], f"%v{index}"
                self.body.append(OPERATIONS[kind].format(*names, y=y, V=V, n=LANES))
                self.names[index] = y
            if index in self.handed_on:
                store("scratch", self.handed_on[index], index)
            for place in stores.pop(index, ()):
                store(*place)
        for places in stores.values():
            for place in places:
                store(*place)

    def _name(self, value: Value) -> str:
        """How to refer to a value in this sweep, loading or negating it if need be."""
        if value in self.names:
            return self.names[value]
        kind, _, detail = self.nodes[abs(value)]
        name = f"%s{self.number}.{value}"
        if value < 0:
            self.body.append(f"{name} = fneg contract {V} {self._name(-value)}")
        elif kind == "constant":
            single = ctypes.c_float(detail).value
            name = f"splat (float 0x{struct.pack('>d', single).hex()})"
        elif kind == "pool":
            name = f"%p{value}"
        else:
            place = ("scratch", self.handed_on[value]) if kind in OPERATIONS else (kind, int(detail))
            self.body.append(f"{name} = load {V}, ptr {self._address(*place)}, align 4")
        self.names[value] = name
        return name

    def _address(self, buffer: str, slot: int) -> str:
        name, offset = f"%a{self.number}.{len(self.body)}", slot * row_length(self.program.bins)
        self.body.append(f"{name} = getelementptr float, ptr %{buffer}{self.number}, i64 {offset}")
        return name

"""Programs on the CPU, compiled by Numba's LLVM. Threads take streams, or parts of their bins."""

import ctypes
import platform
import struct
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..cpu import machine, openmp
from .layout import ALIGNMENT, row_length
from .plan import Plan
from .tabled import tabled
from .team import BUFFERS, ROUTINES, SHARE
from .unrolled import Unrolled

UNROLLED = 25_000  # operations; LLVM takes too long over more, so they are read from a table
GRAIN = 120_000  # operations times bins: the least that a thread does between two meetings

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
HEADER = struct.Struct("qqq")  # of stored code: the scratch space, the parts and its own length

# A job is a counter of the work that has been taken, and then these. `asked` is the number of parts
# that a stream should be cut into, and `gates` has the teams' counters.
FIELDS = "count", "table", "scratches", "frames", "states", "inputs", "outputs", "asked", "gates"
NUMBERS = "count", "frames", "asked"  # The other fields are addresses.

# A team waits for all its parts, so there are none unless OpenMP gave each a thread.
STREAMS = """
  %wants = icmp sgt i64 %asked, 1
  br i1 %wants, label %ask, label %begin
ask:
  %present = call i32 @torchbss_omp_get_num_threads()
  br label %begin
begin:
  %known = phi i32 [0, %0], [%present, %ask]
  %threads = zext i32 %known to i64
  %needed = mul i64 %count, %asked
  %enough = icmp sge i64 %threads, %needed
  %parts = select i1 %enough, i64 %asked, i64 1
  br label %take
take:
  %task = atomicrmw add ptr %job, i64 1 monotonic
  %b = udiv i64 %task, %parts
  %part = urem i64 %task, %parts
  %low = mul i64 %part, {lines}
  %high = add i64 %low, {lines}
  %first_line = udiv i64 %low, %parts
  %end_line = udiv i64 %high, %parts
  %first_bin = mul i64 %first_line, {line}
  %past = mul i64 %end_line, {line}
  %end_bin = call i64 @llvm.smin(i64 %past, i64 {bins})
  %gate = getelementptr [{line} x i64], ptr %gates, i64 %b
  %start = mul i64 %b, %frames
  %any = icmp slt i64 %b, %count
  br i1 %any, label %step, label %done
step:
  %so_far = phi i64 [0, %take], [%then, %step]
  %then = add i64 %so_far, 1
  %left = sub i64 %frames, %then
  %t = add i64 %start, {frame}
  %state = getelementptr [{state} x float], ptr %states, i64 %b
  %input = getelementptr [{input} x float], ptr %inputs, i64 %t
  %output = getelementptr [{output} x float], ptr %outputs, i64 %t
  %scratch = getelementptr [{scratch} x float], ptr %scratches, i64 %task
  %leader = mul i64 %b, %parts
  %room = getelementptr [{scratch} x float], ptr %scratches, i64 %leader
  %board = getelementptr [{own} x float], ptr %room, i64 1
  call void @frame({buffers}, ptr %table, {share})
  %more = icmp sgt i64 %left, 0
  br i1 %more, label %step, label %take
"""


class Compiled(NamedTuple):
    work: Callable
    scratch: int  # floats per task
    parts: int  # the most threads that a stream is worth
    table: ctypes.Array


def fits(plan: Plan, device: torch.device) -> bool:
    return True


def run(plan: Plan, state: Tensor, inputs: Tensor, outputs: Tensor) -> None:
    """All three are contiguous. The state is updated in place."""
    (streams, frames), buffers = inputs.shape[:2], map(Tensor.data_ptr, (state, inputs, outputs))
    kernel = _kernel(plan)
    parts = max(min(openmp.count() // streams, kernel.parts), 1)
    gates = (ctypes.c_int64 * (ALIGNMENT * streams * (parts > 1)))()
    scratch = torch.empty(streams * parts, kernel.scratch, dtype=torch.float32, device="cpu")
    job: tuple = 0, streams, ctypes.addressof(kernel.table), scratch.data_ptr(), frames
    job += *buffers, parts, ctypes.addressof(gates)
    openmp.together(kernel.work, (ctypes.c_int64 * len(job))(*job), len(scratch))


@cache
def _kernel(plan: Plan) -> Compiled:
    def build() -> bytes:
        program, row = plan.program, row_length(plan.program.bins)
        code = Unrolled(program).code() if program.size <= UNROLLED else tabled(program)
        worker, scratch = _worker(plan, row, code.scratch)
        native = machine.compiled(code.text + worker + ROUTINES)
        work = program.size * program.bins // len(program.sweeps)
        parts = min(work // GRAIN, program.bins // ALIGNMENT)
        return HEADER.pack(scratch, parts, len(native)) + native + code.table

    built = machine.cached(plan.name, build)
    (scratch, parts, size), rest = HEADER.unpack_from(built), built[HEADER.size :]
    work = openmp.Work(machine.loaded(rest[:size], "work"))
    return Compiled(work, scratch, parts, ctypes.create_string_buffer(rest[size:]))


def _worker(plan: Plan, row: int, scratch: int) -> tuple[str, int]:
    """What each thread runs on a job, and the floats of scratch space that a task needs.

    The board lies after the scratch space of a team's first thread.
    """
    own, scratch, bins = scratch, scratch + len(plan.program.pools), plan.program.bins
    sizes = {"state": plan.state, "input": plan.inputs, "output": plan.outputs, "scratch": scratch}
    fields = {name: row * slots for name, slots in (sizes | {"own": own}).items()}
    fields |= {"bins": bins, "line": ALIGNMENT, "lines": -(-bins // ALIGNMENT)}
    buffers = ", ".join(f"ptr %{name}" for name in BUFFERS)
    frame = "%left" if plan.program.backwards else "%so_far"
    body = STREAMS.format(frame=frame, buffers=buffers, share=SHARE, **fields)
    enter, leave = FLUSH_SUBNORMALS if platform.machine() in ("x86_64", "AMD64") else ("", "")
    loads = (
        f"%{name}.at = getelementptr i64, ptr %job, i64 {n}\n"
        f"%{name} = load {'i64' if name in NUMBERS else 'ptr'}, ptr %{name}.at\n"
        for n, name in enumerate(FIELDS, 1)
    )
    text = f"{enter}{''.join(loads)}{body}done:{leave}ret void"
    return f"\ndefine void @work(ptr %job) {{{text}\n}}", scratch * row

"""Programs on the CPU, compiled by Numba's LLVM. Threads take streams, or parts of their bins."""

import ctypes
import platform
import struct
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import accumulate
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

# Every job starts with these, after a counter of the work that has been taken.
FIELDS = None, "count", "table", "scratches"
NUMBERS = "count", "frames", "asked", "step"  # The other fields are addresses.

# Then come frames, states, inputs, outputs, the parts that are asked for, and the teams' counters.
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

# Then come the number of threads that have begun, and each tensor's address and step per bin.
BINS = """
  %begun = getelementptr i64, ptr %job, i64 4
  %thread = atomicrmw add ptr %begun, i64 1 monotonic
  %rows = getelementptr [{room} x float], ptr %scratches, i64 %thread
  %output = getelementptr [{input} x float], ptr %rows, i64 1
  %scratch = getelementptr [{output} x float], ptr %output, i64 1
  br label %take
take:
  %first = atomicrmw add ptr %job, i64 {group} monotonic
  %left = sub i64 %count, %first
  %any = icmp sgt i64 %left, 0
  br i1 %any, label %step, label %done
step:
  %bins = call i64 @llvm.smin(i64 %left, i64 {group})
{before}
  call void @frame(
    ptr null, ptr %rows, ptr %output, ptr %scratch, ptr null, ptr %table,
    i64 0, i64 {group}, ptr null, i64 1
  )
{after}
  br label %take
"""

# Copies width x bins floats. Each side has an address, and a step along each of the two.
MOVE = """
define internal void @move(
  ptr %from, i64 %from.k, i64 %from.f, ptr %to, i64 %to.k, i64 %to.f, i64 %width, i64 %bins
) noinline {
  br label %outer
outer:
  %k = phi i64 [0, %0], [%k.1, %latch]
  %i.0 = mul i64 %k, %from.k
  %j.0 = mul i64 %k, %to.k
  br label %inner
inner:
  %f = phi i64 [0, %outer], [%f.1, %inner]
  %i = phi i64 [%i.0, %outer], [%i.1, %inner]
  %j = phi i64 [%j.0, %outer], [%j.1, %inner]
  %source = getelementptr float, ptr %from, i64 %i
  %target = getelementptr float, ptr %to, i64 %j
  %value = load float, ptr %source
  store float %value, ptr %target
  %i.1 = add i64 %i, %from.f
  %j.1 = add i64 %j, %to.f
  %f.1 = add i64 %f, 1
  %more.f = icmp slt i64 %f.1, %bins
  br i1 %more.f, label %inner, label %latch
latch:
  %k.1 = add i64 %k, 1
  %more.k = icmp slt i64 %k.1, %width
  br i1 %more.k, label %outer, label %done
done:
  ret void
}
"""


class Compiled(NamedTuple):
    work: Callable
    scratch: int  # floats per task or thread
    parts: int  # the most threads that a stream is worth
    table: ctypes.Array

    def start(self, count: int, tasks: int, rooms: int, *fields: int) -> None:
        scratch = torch.empty(rooms, self.scratch, dtype=torch.float32, device="cpu")
        job = 0, count, ctypes.addressof(self.table), scratch.data_ptr(), *fields
        openmp.together(self.work, (ctypes.c_int64 * len(job))(*job), tasks)


def fits(plan: Plan, device: torch.device) -> bool:
    return True


def run(plan: Plan, state: Tensor, inputs: Tensor, outputs: Tensor) -> None:
    """All three are contiguous. The state is updated in place."""
    (streams, frames), buffers = inputs.shape[:2], map(Tensor.data_ptr, (state, inputs, outputs))
    kernel = _kernel(plan)
    parts = max(min(openmp.count() // streams, kernel.parts), 1)
    gates = (ctypes.c_int64 * (ALIGNMENT * streams * (parts > 1)))()
    tasks, team = streams * parts, (parts, ctypes.addressof(gates))
    kernel.start(streams, tasks, tasks, frames, *buffers, *team)


def run_bins(plan: Plan, count: int, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """The tensors are contiguous, and have `count` bins over all their items, or one for all."""
    widths, fields = list[int](), list[int]()
    for tensor in (*inputs, *outputs):
        bins = tensor.shape[0] * tensor.shape[1]
        widths.append(tensor.nbytes // 4 // bins)
        fields += tensor.data_ptr(), widths[-1] * (bins > 1)
    _kernel(plan, *widths).start(count, count, openmp.count(), 0, *fields)


@cache
def _kernel(plan: Plan, *widths: int) -> Compiled:
    """A scan, or given the tensors' widths a function of each bin."""

    def build() -> bytes:
        program, row = plan.program, row_length(plan.program.bins)
        code = Unrolled(program).code() if program.size <= UNROLLED else tabled(program)
        worker, scratch = (_bins if widths else _streams)(plan, row, code.scratch, widths)
        native = machine.compiled(code.text + worker + ROUTINES)
        work = program.size * program.bins // len(program.sweeps)
        parts = min(work // GRAIN, program.bins // ALIGNMENT)
        return HEADER.pack(scratch, parts, len(native)) + native + code.table

    built = machine.cached(plan.name, build)
    (scratch, parts, size), rest = HEADER.unpack_from(built), built[HEADER.size :]
    work = openmp.Work(machine.loaded(rest[:size], "work"))
    return Compiled(work, scratch, parts, ctypes.create_string_buffer(rest[size:]))


def _streams(plan: Plan, row: int, scratch: int, _: Sequence[int]) -> tuple[str, int]:
    """The board lies after the scratch space of a team's first thread."""
    own, scratch, bins = scratch, scratch + len(plan.program.pools), plan.program.bins
    sizes = {"state": plan.state, "input": plan.inputs, "output": plan.outputs, "scratch": scratch}
    fields = {name: row * slots for name, slots in (sizes | {"own": own}).items()}
    fields |= {"bins": bins, "line": ALIGNMENT, "lines": -(-bins // ALIGNMENT)}
    buffers = ", ".join(f"ptr %{name}" for name in BUFFERS)
    frame = "%left" if plan.program.backwards else "%so_far"
    body = STREAMS.format(frame=frame, buffers=buffers, share=SHARE, **fields)
    return _worker(body, "frames", "states", "inputs", "outputs", "asked", "gates"), scratch * row


def _bins(plan: Plan, row: int, scratch: int, widths: Sequence[int]) -> tuple[str, int]:
    def moves(reading: bool) -> Iterator[str]:
        for n, (slot, width) in enumerate(zip(accumulate((0, *widths)), widths, strict=False)):
            if (slot < plan.inputs) == reading:
                yield f"%skip{n} = mul i64 %first, %step{n}"
                yield f"%here{n} = getelementptr float, ptr %tensors{n}, i64 %skip{n}"
                yield f"%slot{n} = getelementptr float, ptr %rows, i64 {slot * row}"
                ends = f"ptr %here{n}, i64 1, i64 %step{n}", f"ptr %slot{n}, i64 {row}, i64 1"
                source, target = ends if reading else ends[::-1]
                yield f"call void @move({source}, {target}, i64 {width}, i64 %bins)"

    room = (plan.inputs + plan.outputs + scratch) * row
    body = BINS.format(
        room=room,
        input=plan.inputs * row,
        output=plan.outputs * row,
        group=plan.program.bins,
        before="\n".join(moves(reading=True)),
        after="\n".join(moves(reading=False)),
    )
    tensors = (f"{name}{n}" for n in range(len(widths)) for name in ("tensors", "step"))
    return MOVE + _worker(body, None, *tensors), room


def _worker(body: str, *fields: str | None) -> str:
    """What each thread runs on a job, which is a row of 64-bit numbers and addresses."""
    enter, leave = FLUSH_SUBNORMALS if platform.machine() in ("x86_64", "AMD64") else ("", "")
    loads = (
        f"%{name}.at = getelementptr i64, ptr %job, i64 {n}\n"
        f"%{name} = load {'i64' if name.startswith(NUMBERS) else 'ptr'}, ptr %{name}.at\n"
        for n, name in enumerate((*FIELDS, *fields))
        if name
    )
    return f"\ndefine void @work(ptr %job) {{{enter}{''.join(loads)}{body}done:{leave}ret void\n}}"

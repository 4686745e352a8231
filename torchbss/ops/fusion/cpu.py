"""A kernel as LLVM code. Threads take items, or parts of one stage of an item."""

import ctypes
import json
import struct
import threading

import numpy as np
import torch
from torch import Tensor

from ..cpu import machine, openmp
from ..memory import empty
from .binding import Call, compiled
from .cpu_routines import define
from .cpu_writer import HEAD, Writer
from .kernel import Kernel, Plan, launches

SHARED = 400_000  # steps, from which a second thread saves more than it costs
KEPT = 8 << 20  # bytes
CPU = torch.device("cpu")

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


class Room(threading.local):
    """Scratch space that a thread keeps, since fresh pages can cost more than a kernel does."""

    def __init__(self) -> None:
        self.memory = np.empty(KEPT + 64, np.uint8)
        self.address = -(-self.memory.ctypes.data // 64) * 64


ROOM = Room()


def _built(kernel: Kernel) -> bytes:
    """A line that says what the host needs to know, and then the machine code."""
    writers = [Writer(kernel, stage) for stage in kernel.stages]
    text = "".join(writer.text(k) for k, writer in enumerate(writers))
    names = ", ".join(f"ptr @stage{k}" for k in range(len(writers)))
    text += WORK.format(count=len(writers), stages=names)
    text += define({routine for writer in writers for routine in writer.routines})
    words = HEAD + kernel.tensors + len(kernel.whole), len(kernel.real)
    about = kernel.binding(on_gpu=False), [stage.depth for stage in kernel.stages], *words
    return json.dumps(about).encode() + b"\n" + machine.compiled(text)


class Runner:
    def __init__(self, plan: Plan) -> None:
        about, code = machine.cached(plan.name, lambda: _built(plan.kernel())).split(b"\n", 1)
        binding, self.depths, whole, real = json.loads(about)
        self.bind, self.work = compiled(binding), openmp.Work(machine.loaded(code, "work"))
        self.words = ctypes.c_int64 * (whole + real)
        self.pack = struct.Struct(f"{whole}q{real}d").pack_into

    def run(self, call: Call) -> None:
        tensors, whole, real, work, scratch, batch = call
        room = None if batch * scratch <= KEPT else empty([batch * scratch], torch.uint8, CPU)
        fields = *map(Tensor.data_ptr, tensors), ROOM.address if room is None else room.data_ptr()
        job, fields = self.words(), fields + whole + real
        if batch * sum(work) < SHARED:
            self.pack(job, 0, 0, batch, 1, 0, len(work), *fields)
            self.work(job)
            return
        threads = openmp.count()
        shares = [1 if steps < SHARED or batch >= 4 * threads else threads for steps in work]
        for launch in launches(batch, self.depths, shares):
            self.pack(job, 0, 0, *launch, *fields)
            openmp.together(self.work, job, batch * launch.parts)

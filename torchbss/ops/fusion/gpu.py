"""A kernel in Triton. A program takes an item, or a part of one stage of an item.

The stages of a launch are one program's work in turn, with a barrier after each.
"""

import struct
import textwrap
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..gpu import launch as start
from ..gpu.source import jit_source
from . import gpu_routines
from .binding import Call, compiled
from .gpu_writer import WARPS, Writer
from .kernel import Kernel, Launch, Plan, launches

SHARED = 1 << 19  # steps, from which a stage is shared among several programs
PROGRAMS = 512  # enough to fill a large card

KERNEL = """\
def fused({tensors}, {numbers}):
    item = (tl.program_id(0) // parts).to(tl.int64)
    part = tl.program_id(0) % parts.to(tl.int32)
{stages}
"""


class Runner:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.bind = plan, compiled(plan.kernel().binding(on_gpu=True))
        self.depths = [stage.depth for stage in plan.kernel().stages]

    def run(self, call: Call) -> None:
        tensors, whole, real, work, scratch, batch = call
        room = tensors[0].new_empty(batch * scratch + 1, dtype=torch.uint8)
        most = max(PROGRAMS // batch, 1)
        shares = [1 if steps < SHARED else min(8 * steps // SHARED, most) for steps in work]
        for launch in launches(batch, self.depths, shares):
            start_stages(self.plan, launch, (*tensors, room), whole, real)


def start_stages(
    plan: Plan, launch: Launch, tensors: Sequence[Tensor], whole: tuple, real: tuple
) -> None:
    plain = (torch.view_as_real(t) if t.is_complex() else t for t in tensors)
    bits = struct.unpack(f"{len(real)}q", struct.pack(f"{len(real)}d", *real))
    numbers = *launch[1:], *map(int, whole), *bits
    start(_in_triton(plan.kernel()), launch.batch * launch.parts, *plain, *numbers, num_warps=WARPS)


@cache
def _in_triton(kernel: Kernel) -> Any:
    numbers = [*Launch._fields[1:], *(f"whole{k}" for k in kernel.whole.values())]
    numbers += (f"real{k}" for k in kernel.real.values())
    tensors = [f"tensor{k}" for k in range(kernel.tensors)]
    stages = (line for k in range(len(kernel.stages)) for line in Writer(kernel, k).lines())
    source = KERNEL.format(
        tensors=", ".join(tensors),
        numbers=", ".join(f"{name}: tl.int64" for name in numbers),
        stages=textwrap.indent("\n".join(stages), "    "),
    )
    return jit_source(source, "fused", [*tensors, *numbers], routines=gpu_routines)

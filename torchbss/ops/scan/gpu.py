"""A `Program` as a Triton kernel.

A warp takes 32 bins of one stream from the first frame to the last. For a sum over bins, the warps
of a stream post their shares to each other through memory.
"""

import textwrap
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor

from ..gpu import WARP, launch
from ..gpu.source import jit_source
from . import warps
from .layout import row_length
from .plan import Plan
from .program import Program
from .ptx import BUFFERS, Block, Frame

LARGEST = 45_000  # operations in a step; more would compile too slowly
RESIDENT = 8  # warps that a multiprocessor can hold, however many registers they use

KERNEL = """\
def scan(
    state, inputs, outputs, scratch, board, frames, BLOCK: tl.constexpr, PARTS: tl.constexpr
):
    b, part, board = warps.enrol(board, {pools}, PARTS)
    f = part * BLOCK + tl.arange(0, BLOCK)
    inside = f < {bins}
    f = tl.minimum(f, {bins} - 1)  # Spare lanes read the last bin, and write nothing.
    first = b * frames + {first}
    state += b * {state} + f
    inputs += first * {input} + f
    outputs += first * {output} + f
    scratch += (b * PARTS + part) * {scratch} * BLOCK + tl.arange(0, BLOCK)
    for t in range(frames):
        given = state.to(tl.int64), inputs.to(tl.int64), outputs.to(tl.int64), scratch.to(tl.int64)
        given += (inside.to(tl.int32),)
{frame}
        inputs += {direction} * {input}
        outputs += {direction} * {output}
"""


def fits(plan: Plan, device: torch.device) -> bool:
    program = plan.program
    if device.type == "cuda":  # A stream's warps wait for each other, so all must be resident.
        room = RESIDENT * torch.cuda.get_device_properties(device).multi_processor_count
        if 2 * triton.cdiv(program.bins, WARP) > room:
            return False
    return program.size <= LARGEST


def run(plan: Plan, state: Tensor, inputs: Tensor, outputs: Tensor) -> None:
    """All three are contiguous. The state is updated in place."""
    program = plan.program
    # The interpreter runs one warp after the other, so there one must take all the bins.
    block = triton.next_power_of_2(program.bins) if warps.INTERPRETED else WARP
    (streams, frames), parts = inputs.shape[:2], triton.cdiv(program.bins, block)
    board = state.new_zeros(1 + streams * 2 * len(program.pools) * parts, dtype=torch.int64)
    kernel, slots = _kernel(program, block)
    tensors = state, inputs, outputs, state.new_empty(streams * parts * slots * block), board
    sizes = {"BLOCK": block, "PARTS": parts, "num_warps": 1, "maxnreg": 255}
    launch(kernel, streams * parts, *tensors, frames, **sizes)


@cache
def _kernel(program: Program, block: int) -> tuple[Any, int]:
    """With the slots of scratch space that it needs."""
    row = row_length(program.bins, "triton")
    frame = Frame(program, block, row)
    slots = max(frame.scratch, 1)
    source = KERNEL.format(
        bins=program.bins,
        pools=len(program.pools),
        first="frames - 1" if program.backwards else 0,
        direction=-1 if program.backwards else 1,
        state=len(program.state) * row,
        input=program.inputs * row,
        output=len(program.outputs) * row,
        scratch=slots,
        frame=textwrap.indent("\n".join(_sweeps(program, frame.blocks)), 8 * " "),
    )
    return jit_source(source, "scan", ["frames"], warps=warps), slots


def _sweeps(program: Program, blocks: list[Block]) -> Iterator[str]:
    handed = ""
    for (_, pools), (code, given, results) in zip(program.sweeps, blocks, strict=True):
        kinds = ",".join(["=f"] * max(results, 1) + ["l"] * len(BUFFERS) + ["r"] + ["f"] * given)
        types = "tl.float32, " * max(results, 1)
        call = f"{code!r}, {kinds!r}, given + ({handed}), ({types}), False, 1"
        yield f"found = tl.inline_asm_elementwise({call})"
        if pools:
            terms = "".join(f"found[{k}], " for k in range(len(pools)))
            place = f"{program.pools[pools[0]]}, {len(program.pools)}, PARTS"
            yield f"sums = warps.pool(({terms}), inside, board, part, t, {place})"
        handed = "".join(f"{'sums' if k < len(pools) else 'found'}[{k}], " for k in range(results))

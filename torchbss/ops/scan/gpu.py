"""A `Program` as a Triton kernel.

A warp takes 32 bins of one stream and keeps their state in registers from the first frame to the
last. For a sum over bins, the warps of a stream post their shares to each other through memory.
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
from .graph import Value
from .layout import row_length
from .plan import Plan
from .program import Program

LARGEST = 45_000  # operations in a step; more would compile too slowly
RESIDENT = 8  # warps that a multiprocessor can hold, however many registers they use

OPERATIONS = {
    "add": "{0} + {1}",
    "multiply": "{0} * {1}",
    "reciprocal": "1.0 / {0}",
    "rsqrt": "tl.rsqrt({0})",
    "exp": "tl.exp({0})",
    "log": "tl.log({0})",
    "greater": "tl.where({0} > {1}, 1.0, 0.0)",
    "where": "tl.where({0} != 0, {1}, {2})",
    "constant": "tl.full((BLOCK,), float('{detail}'), tl.float32)",
    "state": "state{detail}",
    "input": "input{detail}",
}

KERNEL = """\
def scan(state, inputs, outputs, board, frames, BLOCK: tl.constexpr, PARTS: tl.constexpr):
    b, part, board = warps.enrol(board, {pools}, PARTS)
    f = part * BLOCK + tl.arange(0, BLOCK)
    inside = f < {bins}
    f = tl.minimum(f, {bins} - 1)  # Spare lanes repeat the last bin, and need no masks.
    first = b * frames + {first}
    state += b * {state} + f
    inputs += first * {input} + f
    outputs += first * {output} + f
{before}
    for t in range(frames):
{frame}
        inputs += {direction} * {input}
        outputs += {direction} * {output}
{after}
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
    tensors = state, inputs, outputs, board
    launch(
        _kernel(program),
        streams * parts,
        *tensors,
        frames,
        BLOCK=block,
        PARTS=parts,
        num_warps=1,
        maxnreg=255,
    )


@cache
def _kernel(program: Program) -> Any:
    row = row_length(program.bins, "triton")
    stores = (f"warps.store(state + {slot * row}, state{slot})" for slot in program.changed)
    source = KERNEL.format(
        bins=program.bins,
        pools=len(program.pools),
        first="frames - 1" if program.backwards else 0,
        direction=-1 if program.backwards else 1,
        state=len(program.state) * row,
        input=program.inputs * row,
        output=len(program.outputs) * row,
        before=_indented(_loads("state", len(program.state), row), 1),
        frame=_indented(_frame(program, row), 2),
        after=_indented(stores, 1),
    )
    return jit_source(source, "scan", ["frames"], warps=warps)


def _indented(lines: Iterator[str], depth: int) -> str:
    return textwrap.indent("\n".join(lines), "    " * depth)


def _name(value: Value) -> str:
    return f"v{value}" if value >= 0 else f"(v{-value} * -1.0)"


def _statement(program: Program, index: Value) -> str:
    kind, operands, detail = program.graph.nodes[index]
    return f"v{index} = " + OPERATIONS[kind].format(*map(_name, operands), detail=detail)


def _loads(buffer: str, slots: int, row: int) -> Iterator[str]:
    pointer = "inputs" if buffer == "input" else buffer
    for slot in range(slots):
        yield f"{buffer}{slot} = warps.load({pointer} + {slot * row})"


def _frame(program: Program, row: int) -> Iterator[str]:
    yield from _loads("input", program.inputs, row)
    following = program.inputs * (-1 if program.backwards else 1)
    for slot in range(program.inputs):
        yield f"warps.prefetch(inputs + {(following + slot) * row})"
    for sweep in program.sweeps:
        yield from (_statement(program, index) for index in sweep.nodes)
        if sweep.pools:
            terms = "".join(f"{_name(program.graph.operands(p)[0])}, " for p in sweep.pools)
            posted = program.pools[sweep.pools[0]]
            place = f"inside, board, part, t, {posted}, {len(program.pools)}, PARTS"
            yield f"sums = warps.pool(({terms}), {place})"
            yield from (f"v{p} = sums[{k}].broadcast_to(BLOCK)" for k, p in enumerate(sweep.pools))
    for slot, value in enumerate(program.outputs):
        yield f"warps.store(outputs + {slot * row}, {_name(value)})"
    for slot, value in program.changed.items():
        yield f"state{slot} = {_name(value)}"

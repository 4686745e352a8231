"""A kernel in Triton. A program takes an item, or a part of one stage of an item.

The stages of a launch are one program's work in turn, with a barrier after each. A tile has the
entries that a stage writes along one axis, and the terms that it reduces along the other.
"""

import struct
import textwrap
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..gpu import launch as start
from ..gpu.source import jit_source
from . import gpu_routines
from .kernel import Kernel, Launch, launches, literal
from .nodes import length_rank
from .schedule import Access, Index, Stage, Step

WARPS = 16
ENTRIES = 32 * WARPS  # of a tile: one for each thread
SHARED = 1 << 19  # steps, which one program does in about the time that two launches take
PROGRAMS = 512  # enough to fill a large card

TYPES = {
    torch.bool: "tl.int1",
    torch.long: "tl.int64",
    torch.float32: "tl.float32",
    torch.double: "tl.float64",
}
IN_MEMORY = TYPES | {torch.bool: "tl.int8"}
OPERATIONS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "routines.divide({0}, {1})",
    "negate": "{0} * -1",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "not": "~{0}",
    "less": "{0} < {1}",
    "at_most": "{0} <= {1}",
    "equal": "{0} == {1}",
    "where": "tl.where({0}, {1}, {2})",
    "cast": "{0}.to({type})",
    "sqrt": "routines.root({0})",
    "exp": "tl.exp({0})",
    "log": "tl.log({0})",
    "floor": "tl.floor({0})",
}
FINISHES = {"sum": "routines.total", "max": "routines.largest"}

KERNEL = """\
def fused({tensors}, {numbers}):
    item = (tl.program_id(0) // parts).to(tl.int64)
    part = tl.program_id(0) % parts.to(tl.int32)
{stages}
"""


class Runner:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    def run(
        self,
        tensors: Sequence[Tensor],
        whole: tuple,
        real: tuple,
        work: tuple,
        scratch: int,
        batch: int,
    ) -> None:
        """See `binding.Call`."""
        room = tensors[0].new_empty(batch * scratch + 1, dtype=torch.uint8)
        most = max(PROGRAMS // batch, 1)
        shares = [1 if steps < SHARED else min(8 * steps // SHARED, most) for steps in work]
        for launch in launches(batch, self.kernel.stages, shares):
            start_stages(self.kernel, launch, (*tensors, room), whole, real)


def start_stages(
    kernel: Kernel, launch: Launch, tensors: Sequence[Tensor], whole: tuple, real: tuple
) -> None:
    plain = (torch.view_as_real(t) if t.is_complex() else t for t in tensors)
    bits = struct.unpack(f"{len(real)}q", struct.pack(f"{len(real)}d", *real))
    numbers = *launch[1:], *map(int, whole), *bits
    start(_compiled(kernel), launch.batch * launch.parts, *plain, *numbers, num_warps=WARPS)


@cache
def _compiled(kernel: Kernel) -> Any:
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


class Writer:
    """One stage. Its names end in its number, since Triton ties a name to one shape."""

    def __init__(self, kernel: Kernel, number: int) -> None:
        self.kernel, self.number = kernel, number
        self.stage: Stage = kernel.stages[number]

    def lines(self) -> Iterator[str]:
        stage, n = self.stage, self.number
        size = stage.searched if stage.reduced is None else stage.sizes[stage.reduced]
        terms = 1 if not length_rank(size or "") else 32 if stage.lane != stage.reduced else 64
        # The last axis of a tile runs across threads, so it must be the one that runs along memory.
        self.across = int(terms > 1 and stage.lane == stage.reduced)
        entries, views = ENTRIES // terms, ["[:, None]", "[None, :]"]
        self.tile = (entries, terms) if self.across else (terms, entries)
        kept = [k for k in range(len(stage.sizes)) if k != stage.reduced]
        total = " * ".join(self.small(stage.sizes[k]) for k in kept) or "1"

        yield f"if (first <= {n}) & (end > {n}):"
        yield f"    for e{n} in range(part * {entries}, {total}, parts.to(tl.int32) * {entries}):"
        body = [
            f"left{n} = tl.minimum(e{n} + tl.arange(0, {entries}){views[1 - self.across]}, {total} - 1)"
        ]
        for k in reversed(kept):
            body.append(
                f"i{n}_{k} = left{n} % {self.small(stage.sizes[k])}"
                if k != kept[0]
                else f"i{n}_{k} = left{n}"
            )
            body += [f"left{n} = left{n} // {self.small(stage.sizes[k])}"] * (k != kept[0])
        steps = [f"v{n}_{k} = {self.step(step)}" for k, step in enumerate(stage.steps)]
        values = [f"v{n}_{result.step}" for result in stage.results]
        if stage.reduced is not None:
            steps, values = self.reducing(steps, values, terms, views[self.across])
        for result, value in zip(stage.results, values, strict=True):
            address = f"{self.address(result.target)} + 0 * left{n}"
            steps.append(f"tl.store({address}, {value}.to({IN_MEMORY[result.target.dtype]}))")
        yield from (" " * 8 + line for line in body + steps)
        yield "    tl.debug_barrier()"

    def reducing(
        self, steps: list[str], values: list[str], terms: int, view: str
    ) -> tuple[list[str], list[str]]:
        """A loop around the steps, and what its results are then called."""
        stage, n, before, after, results = self.stage, self.number, [], [], []
        size = self.small(stage.sizes[stage.reduced or 0])
        inside = f"j{n} + tl.arange(0, {terms}){view}" if terms > 1 else f"j{n}"
        for k, (result, x) in enumerate(zip(stage.results, values, strict=True)):
            total, type, is_sum = (
                f"total{n}_{k}",
                TYPES[result.target.dtype],
                result.reduction == "sum",
            )
            least = "float('-inf')" if result.target.dtype.is_floating_point else -(2**62)
            before.append(f"{total} = tl.full({self.tile}, {0 if is_sum else least}, {type})")
            new, counts = (
                (f"{total} + {x}", []) if is_sum else (x, [f"(({x} > {total}) | ({x} != {x}))"])
            )
            counts += [f"({inside} < {size})"] * (terms > 1)
            after.append(
                f"{total} = tl.where({' & '.join(counts)}, {new}, {total})"
                if counts
                else f"{total} = {new}"
            )
            finished = f"{FINISHES[result.reduction]}({total}, {self.across})"
            results.append(finished if terms > 1 else total)
        counter = f"i{n}_{stage.reduced} = " + (
            f"tl.minimum({inside}, {size} - 1)" if terms > 1 else inside
        )
        loop = f"for j{n} in range(0, {size}, {terms}):"
        return [*before, loop, *("    " + line for line in [counter, *steps, *after])], results

    def whole(self, text: str) -> str:
        value = literal(text)
        return f"whole{self.kernel.whole[text]}" if value is None else str(int(value))

    def small(self, text: str) -> str:
        """A size. Dividing by one in 64 bits would be slow."""
        return self.whole(text) + ".to(tl.int32)" * (literal(text) is None)

    def index(self, at: Index) -> str:
        terms = (
            []
            if at.loop is None
            else [f"i{self.number}_{at.loop}" + f" * {at.step}" * (at.step != 1)]
        )
        terms += [self.small(at.start)] * (at.start != "0" or not terms)
        return f"({' + '.join(terms)})"

    def address(self, access: Access) -> str:
        tensor = f"tensor{access.tensor % self.kernel.tensors}"
        fixed = [
            f"{tensor}.to(tl.pointer_type({IN_MEMORY[access.dtype]}))",
            f"item * {self.whole(access.item)}",
        ]
        fixed += (f"{n} * {self.whole(size)}" for n, size in access.offsets if n)
        moving = [str(access.part)] * access.part
        for at, size, stride in access.axes:
            index = self.index(at)
            if not self.stage.stays_inside(at, size):
                index = f"tl.minimum(tl.maximum({index}, 0), {self.small(size)} - 1)"
            moving.append(index if stride == "1" else f"{index} * {self.whole(stride)}")
        return " + ".join(fixed + moving)

    def step(self, step: Step) -> str:
        type, operands = TYPES[step.dtype], [f"v{self.number}_{k}" for k in step.operands]
        match step.kind:
            case "number" if (value := literal(step.detail)) is not None:
                constant = f"float('{value}')" if step.dtype.is_floating_point else int(value)
                return f"tl.full((1, 1), {constant}, {type})"
            case "number" if step.dtype.is_floating_point:
                return f"real{self.kernel.real[step.detail]}.to(tl.int64).to(tl.float64, bitcast=True).to({type})"
            case "number":
                return f"{self.whole(step.detail)}.to({type})"
            case "index":
                return f"tl.cast({self.index(step.detail)}, tl.int64)"
            case "load":
                return f"tl.load({self.address(step.detail)})" + " != 0" * (
                    step.dtype == torch.bool
                )
            case "ranked":
                row = f"{self.address(step.detail)} + 0 * left{self.number}"
                size = self.small(step.detail.axes[-1][1])
                return f"routines.ranked({row}, {size}, {operands[0]}, {self.tile[1]})"
        return OPERATIONS[step.kind].format(*operands, type=type)

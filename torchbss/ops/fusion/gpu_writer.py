"""One stage as lines of Triton."""

from collections.abc import Iterator

import torch

from .kernel import Kernel, literal
from .nodes import length_rank
from .schedule import Access, Index, Result, Step

WARPS = 16
ENTRIES = 32 * WARPS  # of a tile: one for each thread
ALONG, DOWN = 64, 32  # terms in a tile, of a long reduction along memory and of one across it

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
    "xor": "{0} ^ {1}",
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
VIEWS = "[:, None]", "[None, :]"  # of a range, along each axis of a tile


class Writer:
    """A tile has the entries that are written along one axis, and the terms of their reduction
    along the other. Spare places in it repeat the last entry, and so need no mask.

    Names end in the stage's number, since Triton ties a name to one shape.
    """

    def __init__(self, kernel: Kernel, number: int) -> None:
        self.kernel, self.n, self.stage = kernel, number, (stage := kernel.stages[number])
        size = stage.searched if stage.reduced is None else stage.sizes[stage.reduced]
        is_along = stage.lane == stage.reduced
        self.terms = 1 if not length_rank(size or "") else ALONG if is_along else DOWN
        # A tile's last axis runs across threads, so it must be the one that runs along memory.
        self.axis = int(self.terms > 1 and is_along)  # that of the terms
        self.entries = ENTRIES // self.terms
        self.tile = (self.entries, self.terms) if self.axis else (self.terms, self.entries)

    def lines(self) -> Iterator[str]:
        n, sizes, entries = self.n, self.stage.sizes, self.entries
        kept = [k for k in range(len(sizes)) if k != self.stage.reduced]
        total = " * ".join(self.small(sizes[k]) for k in kept) or "1"
        each = f"e{n} + tl.arange(0, {entries}){VIEWS[1 - self.axis]}"
        body = [f"left{n} = tl.minimum({each}, {total} - 1)"]
        for k in reversed(kept[1:]):
            body.append(f"i{n}_{k} = left{n} % {self.small(sizes[k])}")
            body.append(f"left{n} = left{n} // {self.small(sizes[k])}")
        body += (f"i{n}_{k} = left{n}" for k in kept[:1])
        yield f"if (first <= {n}) & (end > {n}):"
        yield f"    for e{n} in range(part * {entries}, {total}, parts.to(tl.int32) * {entries}):"
        yield from (" " * 8 + line for line in (*body, *self.work()))
        yield "    tl.debug_barrier()"

    def work(self) -> Iterator[str]:
        """For one tile of entries."""
        stage, n = self.stage, self.n
        steps = [f"v{n}_{k} = {self.step(step)}" for k, step in enumerate(stage.steps)]
        yield from steps if stage.reduced is None else self.reducing(steps, stage.reduced)
        for k, (reduction, step, target) in enumerate(stage.results):
            value = f"total{n}_{k}" if reduction else f"v{n}_{step}"
            if reduction and self.terms > 1:
                value = f"routines.{reduction}_along({value}, {self.axis})"
            address = f"{self.address(target)} + 0 * left{n}"
            yield f"tl.store({address}, {value}.to({IN_MEMORY[target.dtype]}))"

    def reducing(self, steps: list[str], loop: int) -> Iterator[str]:
        n, size, results = self.n, self.small(self.stage.sizes[loop]), self.stage.results
        term = f"j{n} + tl.arange(0, {self.terms}){VIEWS[self.axis]}" if self.terms > 1 else f"j{n}"
        for k, result in enumerate(results):
            type = TYPES[result.target.dtype]
            yield f"total{n}_{k} = tl.full({self.tile}, {_neutral(result)}, {type})"
        yield f"for j{n} in range(0, {size}, {self.terms}):"
        yield f"    i{n}_{loop} = tl.minimum({term}, {size} - 1)"
        yield from ("    " + step for step in steps)
        for k, (reduction, step, _) in enumerate(results):
            total, x = f"total{n}_{k}", f"v{n}_{step}"
            new = f"{total} + {x}" if reduction == "sum" else f"routines.larger({total}, {x})"
            new = f"tl.where({term} < {size}, {new}, {total})" if self.terms > 1 else new
            yield f"    {total} = {new}"

    def whole(self, text: str) -> str:
        value = literal(text)
        return f"whole{self.kernel.whole[text]}" if value is None else str(int(value))

    def small(self, text: str) -> str:
        """A size. Dividing by one in 64 bits would be slow."""
        return self.whole(text) + ".to(tl.int32)" * (literal(text) is None)

    def index(self, at: Index) -> str:
        if at.loop is None:
            return self.small(at.start)
        steps = f"i{self.n}_{at.loop}" + f" * {at.step}" * (at.step != 1)
        return steps if at.start == "0" else f"({steps} + {self.small(at.start)})"

    def address(self, access: Access) -> str:
        pointer = f"tl.pointer_type({IN_MEMORY[access.dtype]})"
        terms = [f"tensor{access.tensor % self.kernel.tensors}.to({pointer})"]
        terms += f"item * {self.whole(access.item)}", *"1" * access.part
        terms += (f"{factor} * {self.whole(size)}" for factor, size in access.offsets if factor)
        for at, size, stride in access.axes:
            index = self.index(at)
            if not self.stage.stays_inside(at, size):
                index = f"tl.minimum(tl.maximum({index}, 0), {self.small(size)} - 1)"
            terms.append(index if stride == "1" else f"{index} * {self.whole(stride)}")
        return " + ".join(terms)

    def number(self, text: str, dtype: torch.dtype) -> str:
        """The host passes a real one as its bits, which keeps its double precision."""
        if (value := literal(text)) is not None:
            constant = f"float('{value}')" if dtype.is_floating_point else int(value)
            return f"tl.full((1, 1), {constant}, {TYPES[dtype]})"
        if not dtype.is_floating_point:
            return f"{self.whole(text)}.to({TYPES[dtype]})"
        bits = f"real{self.kernel.real[text]}.to(tl.int64)"
        return f"{bits}.to(tl.float64, bitcast=True).to({TYPES[dtype]})"

    def step(self, step: Step) -> str:
        operands = [f"v{self.n}_{k}" for k in step.operands]
        match step.kind:
            case "number":
                return self.number(step.detail, step.dtype)
            case "index":
                return f"tl.cast({self.index(step.detail)}, tl.int64)"
            case "load":
                return f"tl.load({self.address(step.detail)})" + " != 0" * (
                    step.dtype == torch.bool
                )
            case "ranked":
                rows = f"{self.address(step.detail)} + 0 * left{self.n}"
                size = self.small(step.detail.axes[-1][1])
                return f"routines.ranked({rows}, {size}, {operands[0]}, {self.terms})"
        return OPERATIONS[step.kind].format(*operands, type=TYPES[step.dtype])


def _neutral(result: Result) -> object:
    if result.reduction == "sum":
        return 0
    return "float('-inf')" if result.target.dtype.is_floating_point else -(2**62)

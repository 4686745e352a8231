"""From expressions to stages: loops over one item, each of which reads only earlier stages.

A node is worked out wherever it is used, unless that would do it more than once. Then it is stored
by a stage of its own. Nodes of one shape that are needed equally late share a stage.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch

from .nodes import REDUCTIONS, VIEWS, Node, Shape, in_order, length_rank

ALIGNMENT = 16  # entries; a vector may run over the end of a row of scratch space up to this
STORED = *REDUCTIONS, "ranked", "store"


class Index(NamedTuple):
    """start + step · (the counter of a stage's loop)."""

    loop: int | None = None
    step: int = 1
    start: str = "0"


Place = tuple[Index, ...]  # an index for each axis of a node


class Access(NamedTuple):
    """An entry in memory. Offsets and strides count real numbers."""

    tensor: int  # −1 is the scratch space
    dtype: torch.dtype
    part: int  # 1 for the imaginary part
    offsets: tuple[tuple[int, str], ...]  # factors, and sizes that they multiply
    item: str  # the stride from item to item
    axes: tuple[tuple[Index, str, str], ...]  # each with its size and its stride


class Step(NamedTuple):
    kind: str
    operands: tuple[int, ...]  # earlier steps
    dtype: torch.dtype
    detail: Any  # an `Access` to read or search, an `Index`, or the text of a number


class Result(NamedTuple):
    reduction: str | None
    step: int
    target: Access


@dataclass(eq=False)
class Stage:
    depth: int  # A stage runs before those of less depth.
    sizes: Shape  # of its loops
    reduced: int | None  # the loop that its results are reduced over
    roots: list[tuple[Node, Place]] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)

    @property
    def lane(self) -> int | None:
        """The loop that is done a vector at a time."""
        return _longest(self.sizes)

    @property
    def searched(self) -> str | None:
        """The size of an axis in which it looks for a rank."""
        return next((s.detail.axes[-1][1] for s in self.steps if s.kind == "ranked"), None)

    def stays_inside(self, at: Index, size: str) -> bool:
        """Whether an index always lies within an axis. One that may not is clamped."""
        return at.loop is not None and at == Index(at.loop) and self.sizes[at.loop] == size


class Schedule:
    """For `results`, which are "store" nodes that name a tensor, its real or imaginary part, and an
    axis with the place on it where they start.

    Attributes:
        scratch: The text of the bytes of scratch space that an item needs.
    """

    def __init__(self, results: Sequence[Node], is_complex: Sequence[bool]) -> None:
        self._is_complex, self._homes = is_complex, dict[Node, Stage]()
        self._last_reads: dict[Node, int] = {}
        self.stages = self._assign(in_order(results))
        self._slots, self._starts, self.scratch = self._lay_out()
        for stage in self.stages:
            self._write(stage)

    def _assign(self, order: list[Node]) -> list[Stage]:
        """Results first, so that every use of a node is known before it is placed."""
        stages, free = dict[tuple, Stage](), _free(order)
        uses = defaultdict[Node, dict[tuple[Stage, Place], None]](dict)
        for x in reversed(order):
            own = [*uses[x]]
            if x.kind in STORED or (x not in free and _is_repeated(x, own)):
                depths = [stage.depth for stage, _ in own]
                stage, place = _stage_for(x, max(depths, default=-1) + 1, stages)
                own, self._homes[x] = [(stage, place)], stage
                self._last_reads[x] = min(depths, default=0)
            for stage, place in own:
                for operand, at in zip(x.operands, _places(x, place), strict=True):
                    uses[operand][stage, at] = None
        return sorted(stages.values(), key=lambda stage: -stage.depth)

    def _lay_out(self) -> tuple[dict[Node, int], dict[tuple, str], str]:
        """Scratch space has an array of slots for each shape. A slot is used again once read."""
        holders, slots = defaultdict[tuple, list[Node]](list), {}
        for stage in self.stages:
            for x in (x for x, _ in stage.roots if x.kind != "store" or x.detail is None):
                held = holders[_form(x)]
                done = (k for k, old in enumerate(held) if self._last_reads[old] > stage.depth)
                slots[x] = k = next(done, len(held))
                held[k : k + 1] = [x]
        starts, total = {}, "0"
        for form in sorted(holders, key=lambda form: -form[0]):  # which keeps each one aligned
            starts[form] = total
            total += f" + {form[0] * len(holders[form])} * {_product(form[1:])}"
        return slots, starts, f"({total} + 63) // 64 * 64"

    def _write(self, stage: Stage) -> None:
        @cache
        def step(kind: str, operands: tuple, dtype: torch.dtype, detail: Any = None) -> int:
            stage.steps.append(Step(kind, operands, dtype, detail))
            return len(stage.steps) - 1

        @cache
        def value(x: Node, place: Place) -> int:
            if x in self._homes:
                return step("load", (), x.dtype, self._in_scratch(x, place))
            return worked_out(x, place)

        def worked_out(x: Node, place: Place) -> int:
            places = _places(x, place)
            if x.kind == "input":
                return step("load", (), x.dtype, self._in_tensor(x, place))
            if x.kind == "ranked":
                row = self._in_scratch(x.operands[0], places[0])
                return step("ranked", (value(x.operands[1], places[1]),), x.dtype, row)
            operands = tuple(map(value, x.operands, places))
            if x.kind in (*VIEWS, *STORED):
                return operands[0]
            return step(x.kind, operands, x.dtype, place[0] if x.kind == "index" else x.detail)

        for x, place in stage.roots:
            target = (self._in_scratch if x in self._slots else self._in_tensor)(x, place)
            reduction = x.kind if x.kind in REDUCTIONS else None
            stage.results.append(Result(reduction, worked_out(x, place), target))

    def _in_tensor(self, x: Node, place: Place) -> Access:
        tensor, part, *piece = x.detail
        strides = [f"stride{tensor}_{k}" + " * 2" * self._is_complex[tensor] for k in _all(x)]
        axes = tuple((place[k], x.shape[k], strides[k]) for k in _looped(x.shape))
        axis, start = piece or (0, "0")
        offsets = () if start == "0" else ((1, f"{start} * {strides[axis]}"),)
        return Access(tensor, x.dtype, part, offsets, strides[0], axes)

    def _in_scratch(self, x: Node, place: Place) -> Access:
        size, *rows = form = _form(x)
        order = _memory_order(x.shape)
        axes = tuple((place[k], x.shape[k], _product(rows[n + 1 :])) for n, k in enumerate(order))
        offsets = (1, f"({self._starts[form]}) // {size}"), (self._slots[x], _product(rows))
        return Access(-1, x.dtype, 0, offsets, f"scratch // {size}", axes)


def _all(x: Node) -> range:
    return range(len(x.shape))


def _looped(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size not in ("1", "batch")]


def _longest(shape: Shape) -> int | None:
    rank, axis = max(((length_rank(size), k) for k, size in enumerate(shape)), default=(0, 0))
    return axis if rank else None


def _memory_order(shape: Shape) -> list[int]:
    """The longest axis is innermost, and any other long one outermost."""
    longest = _longest(shape)
    return sorted(_looped(shape), key=lambda k: (k == longest, not length_rank(shape[k])))


def _form(x: Node) -> tuple:
    """The bytes of an entry, and the sizes that it has in scratch space."""
    sizes = [x.shape[axis] for axis in _memory_order(x.shape)]
    if _longest(x.shape) is not None:
        sizes[-1] = f"(-{sizes[-1]} // {ALIGNMENT} * -{ALIGNMENT})"
    return x.dtype.itemsize, *sizes


def _product(sizes: Sequence[str]) -> str:
    return " * ".join(sizes) or "1"


def _free(order: list[Node]) -> set[Node]:
    """What costs less to work out again than to store: views, and all that needs no data but
    a whole number for each item, as a mask of the valid frames does.
    """
    constant: set[Node] = set()
    for x in order:
        is_data = x.kind == "input" and (x.dtype != torch.long or _looped(x.shape))
        if not is_data and x.kind not in STORED and constant.issuperset(x.operands):
            constant.add(x)
    return constant | {x for x in order if x.kind in (*VIEWS, "cast", "negate", "not")}


def _is_repeated(x: Node, uses: list[tuple[Stage, Place]]) -> bool:
    def is_spread(stage: Stage, place: Place) -> bool:
        return len({index.loop for index in place} - {None}) < len(stage.sizes)

    if x.kind != "input":
        return len(uses) > 1 or is_spread(*uses[0])
    # Reading small matrices across bins is slow, so those that are read over and over are copied.
    is_small = sum(length_rank(size) > 0 for size in x.shape) == 1 < len(_looped(x.shape))
    return is_small and any(is_spread(*use) for use in uses)


def _stage_for(x: Node, depth: int, stages: dict[tuple, Stage]) -> tuple[Stage, Place]:
    """Add a node to the stage that suits it."""
    shape = x.operands[0].shape if x.kind in REDUCTIONS else x.shape
    order = _memory_order(shape)
    sizes = tuple(shape[k] for k in order)
    reduced = order.index(x.detail) if x.kind in REDUCTIONS else None
    key = depth, sizes, reduced, x.kind == "ranked"
    stage = stages.setdefault(key, Stage(*key[:3]))
    place = tuple(Index(order.index(k) if k in order else None) for k in _all(x))
    stage.roots.append((x, place))
    return stage, place


def _places(x: Node, place: Place) -> list[Place]:
    """Which entry of each operand goes into an entry of x."""

    def each() -> Iterator[Sequence[Index]]:
        if x.kind == "arrange":
            yield [Index() if axis is None else place[axis] for axis in x.detail]
        elif x.kind == "slice":
            axis, start, step = x.detail
            loop, inner, offset = place[axis]
            start = start if offset == "0" else f"({start} + {step} * ({offset}))"
            yield *place[:axis], Index(loop, step * inner, start), *place[axis + 1 :]
        else:
            yield from (place[len(place) - len(operand.shape) :] for operand in x.operands)

    return [
        tuple(Index() if size == "1" else index for index, size in zip(at, y.shape, strict=True))
        for y, at in zip(x.operands, each(), strict=True)
    ]

"""Expressions over real arrays of any size, and their derivatives.

A size is the text of a Python expression, such as "mic" or "(frame + 1) // 2", which is worked out
for each call. Two sizes are the same only if their texts are. Shapes broadcast as in torch.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from graphlib import TopologicalSorter
from itertools import zip_longest
from typing import Any
from weakref import WeakValueDictionary

import torch

Shape = tuple[str, ...]

LONG = "frame", "sample", "freq"  # Axes with these names are worth a vector, the last most of all.
COMPARISONS = "less", "at_most", "equal"
REDUCTIONS = "sum", "max"
VIEWS = "arrange", "slice", "expand", "detach"


@dataclass(frozen=True, eq=False)
class Node:
    """Its `detail` is by its kind:

    input    the number of a tensor, and 0 for its real part or 1 for its imaginary part
    number   the text of a size or a constant
    arrange  for each axis of the operand, which axis it becomes; None if its size is one
    slice    an axis, the text of a start, and a step
    sum, max, ranked   an axis, which is kept with a size of one
    """

    kind: str
    operands: tuple["Node", ...]
    shape: Shape
    dtype: torch.dtype
    detail: Any


_known = WeakValueDictionary[Hashable, Node]()


def node(kind: str, operands: tuple, shape: Shape, dtype: torch.dtype, detail: Any = None) -> Node:
    """Equal expressions share one node."""
    fields = kind, operands, shape, dtype, detail
    return _known.setdefault(fields, Node(*fields))


def length_rank(size: str) -> int:
    """Zero for a short axis, and otherwise its place in `LONG`, from one."""
    return max((k for k, name in enumerate(LONG, 1) if name in size), default=0)


def broadcast(*shapes: Shape) -> Shape:
    axes = [
        {*sizes} - {"1"} or {"1"} for sizes in zip_longest(*map(reversed, shapes), fillvalue="1")
    ]
    if any(len(sizes) > 1 for sizes in axes):
        raise ValueError(f"the shapes {shapes} do not broadcast")
    return tuple(sizes.pop() for sizes in reversed(axes))


def with_size(shape: Shape, axis: int, size: str) -> Shape:
    return *shape[:axis], size, *shape[axis + 1 :]


def number(text: object, dtype: torch.dtype) -> Node:
    return node("number", (), (), dtype, str(text))


def position(shape: Shape, axis: int) -> Node:
    """The index along one axis."""
    counting = node("index", (), shape[axis : axis + 1], torch.long)
    return arrange(counting, (0,), (shape[axis], *"1" * (len(shape) - axis - 1)))


def apply(kind: str, *operands: Node) -> Node:
    """An operation on each entry. The operands have one dtype, but for a `where`'s condition."""
    dtype = torch.bool if kind in COMPARISONS else operands[-1].dtype
    return node(kind, operands, broadcast(*(x.shape for x in operands)), dtype)


def cast(x: Node, dtype: torch.dtype) -> Node:
    if dtype == torch.bool != x.dtype:
        return apply("not", apply("equal", x, number(0, x.dtype)))
    return x if x.dtype == dtype else node("cast", (x,), x.shape, dtype)


def only_where(condition: Node, x: Node) -> Node:
    return apply("where", condition, x, number(0, x.dtype))


def expand(x: Node, shape: Shape) -> Node:
    return x if x.shape == shape else node("expand", (x,), broadcast(x.shape, shape), x.dtype)


def arrange(x: Node, axes: Sequence[int | None], shape: Shape) -> Node:
    """Move, add and drop axes. Where two become one, it is their diagonal."""
    moves = tuple(None if size == "1" else axis for axis, size in zip(axes, x.shape, strict=True))
    return node("arrange", (x,), shape, x.dtype, moves)


def sliced(x: Node, axis: int, start: str, size: str, step: int = 1) -> Node:
    """Entries past either end hold anything."""
    return node("slice", (x,), with_size(x.shape, axis, size), x.dtype, (axis, start, step))


def window(x: Node, axis: int, start: str, size: str) -> Node:
    """Entries past either end are zero."""
    part = sliced(x, axis, start, size)
    at = apply("add", position(part.shape, axis), number(start, torch.long))
    ends = (apply("less", at, number(end, torch.long)) for end in (0, x.shape[axis]))
    return only_where(apply("and", apply("not", next(ends)), next(ends)), part)


def reduced(kind: str, x: Node, axis: int, *others: Node) -> Node:
    if x.shape[axis] == "batch":
        raise NotImplementedError("a fused function must treat each item on its own")
    if x.shape[axis] == "1":
        return x
    return node(kind, (x, *others), with_size(x.shape, axis, "1"), x.dtype, axis)


def stored(x: Node, detail: Any = None) -> Node:
    """The same values, written to memory: to an output, or else to scratch space."""
    return node("store", (x,), x.shape, x.dtype, detail)


def in_order(results: Iterable[Node]) -> list[Node]:
    """All that the results need, operands first."""
    found, waiting = dict[Node, tuple[Node, ...]](), [*results]
    while waiting:
        if (x := waiting.pop()) not in found:
            found[x] = x.operands
            waiting += x.operands
    return [*TopologicalSorter(found).static_order()]


def varying(results: Iterable[Node], causes: Iterable[Node]) -> list[Node]:
    """Those of `in_order` that have a derivative by the causes."""
    found, causes = dict[Node, None](), {*causes}
    for x in in_order(results):
        passes = x.dtype.is_floating_point and x.kind not in ("detach", "floor")
        if x in causes or (passes and any(operand in found for operand in x.operands)):
            found[x] = None
    return [*found]


def gradients(seeds: Sequence[tuple[Node, Node]], causes: Sequence[Node]) -> list[Node]:
    """Reverse-mode differentiation. A seed is a result with the gradient that it receives."""
    shares: dict[Node, list[Node]] = {y: [] for y in varying((y for y, _ in seeds), causes)}
    for y, dy in seeds:
        shares.get(y, []).append(_summed_to(dy, y.shape))
    totals = {}
    for y, parts in reversed(shares.items()):
        if parts:
            totals[y] = reduce(lambda a, b: apply("add", a, b), parts)
            for x, share in zip(y.operands, _derive(y, totals[y]), strict=False):
                if x in shares:
                    shares[x].append(_summed_to(share, x.shape))
    return [totals.get(x) or expand(number(0, x.dtype), x.shape) for x in causes]


def _summed_to(share: Node, shape: Shape) -> Node:
    """The adjoint of broadcasting."""
    extra = len(share.shape) - len(shape)
    spread = [axis for axis, size in enumerate((*"1" * extra, *shape)) if size == "1"]
    for axis in sorted(spread, key=lambda axis: length_rank(share.shape[axis])):
        share = reduced("sum", share, axis)
    return arrange(share, [*[None] * extra, *range(len(shape))], shape) if extra else share


def _derive(y: Node, dy: Node) -> Iterator[Node]:
    """Each operand's share of the gradient dy of y."""
    match y.kind, y.operands:
        case "add" | "expand" | "store", _:
            yield from (dy, dy)
        case "subtract", _:
            yield from (dy, apply("negate", dy))
        case "negate", _:
            yield apply("negate", dy)
        case "multiply", (a, b):
            yield from (apply("multiply", dy, b), apply("multiply", dy, a))
        case "divide", (_, b):
            yield (share := apply("divide", dy, b))
            yield apply("negate", apply("multiply", share, y))
        case "sqrt", _:
            yield apply("divide", dy, apply("add", y, y))
        case "exp", _:
            yield apply("multiply", dy, y)
        case "log", (a,):
            yield apply("divide", dy, a)
        case "where", (condition, _, _):
            yield from (dy, only_where(condition, dy), only_where(apply("not", condition), dy))
        case "cast", (a,):
            yield cast(dy, a.dtype)
        case "sum", (a,):
            yield expand(dy, a.shape)
        case "max" | "ranked", (a, *_):  # Entries that tie share it.
            chosen = apply("equal", a, y)
            ties = reduced("sum", cast(chosen, y.dtype), y.detail)
            yield only_where(chosen, apply("divide", dy, ties))
        case "slice", (a,) if y.detail[2] == 1:
            axis, start, _ = y.detail
            yield window(dy, axis, f"-({start})", a.shape[axis])
        case "arrange", (a,):
            yield _arranged_back(dy, y.detail, a.shape)
        case _, (_, *_):
            raise NotImplementedError(f"this {y.kind} has no derivative")


def _arranged_back(dy: Node, moves: Sequence[int | None], shape: Shape) -> Node:
    firsts = [moves.index(axis) if axis in moves else None for axis in range(len(dy.shape))]
    dx = arrange(dy, firsts, tuple(n if k in firsts else "1" for k, n in enumerate(shape)))
    for k, axis in enumerate(moves):
        if axis is not None and k not in firsts:
            pair = position(shape, k), position(shape, moves.index(axis))
            dx = only_where(apply("equal", *pair), dx)
    return dx

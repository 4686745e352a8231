"""A traced function as a kernel: its stages, the numbers that they need, and their launches."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

from torch import Tensor

from ..library import kernels_of
from .binding import Field, source
from .nodes import Node, stored
from .schedule import Access, Index, Schedule
from .standins import Standin


class Launch(NamedTuple):
    """Some stages for every item. With more than one part, none of them reads another."""

    batch: int
    parts: int
    first: int
    end: int


class Kernel:
    """Its tensors are the inputs, the outputs, and then the scratch space.

    Attributes:
        whole, real: The texts of the numbers that the host passes to it, each with its place.
    """

    def __init__(self, inputs: Sequence[Field], numbers: int, outputs: Sequence[Standin]) -> None:
        self.inputs, self.numbers = inputs, numbers
        if any(z.re.shape[:1] != ("batch",) for z in outputs):
            raise ValueError("each result of a fused function must start with the batch axis")
        self.fields = [*inputs, *(Field(z.re.shape, z.dtype) for z in outputs)]
        self.tensors = len(self.fields) + 1
        results = [x for k, z in enumerate(outputs, len(inputs)) for x in _written(z, k)]
        schedule = Schedule(results, [field.dtype.is_complex for field in self.fields])
        self.stages, self._scratch = schedule.stages, schedule.scratch
        self.whole, self.real = (
            {text: k for k, text in enumerate(dict.fromkeys(self._texts(real)))}
            for real in (False, True)
        )

    def binding(self, on_gpu: bool) -> str:
        """The source of the host's work in a call."""
        outputs, texts = self.fields[len(self.inputs) :], ([*self.whole], [*self.real])
        return source(self.inputs, outputs, self.numbers, self.stages, self._scratch, texts, on_gpu)

    def _texts(self, real: bool) -> Iterator[str]:
        def of(detail: Any) -> Iterator[str]:
            if isinstance(detail, Index):
                yield detail.start
            elif isinstance(detail, Access):
                yield from (detail.item, *(size for _, size in detail.offsets))
                yield from (text for at, *texts in detail.axes for text in (at.start, *texts))

        for stage in self.stages:
            given = (s for s in stage.steps if s.kind == "number")
            texts = [s.detail for s in given if s.dtype.is_floating_point == real]
            if not real:
                details = [*(s.detail for s in stage.steps), *(r.target for r in stage.results)]
                texts += *stage.sizes, *(text for detail in details for text in of(detail))
            yield from (text for text in texts if literal(text) is None)


class Plan:
    """A kernel before it is traced. One that is found on disk by its `name` never need be."""

    def __init__(self, name: str | None, build: Callable[[], Kernel]) -> None:
        self.name, self.kernel, self._runners = name, cache(build), dict[str, Any]()

    def __call__(self, backend: str, tensors: Sequence[Tensor], numbers: Sequence) -> Any:
        """The outputs; or None if the tensors are of another kind, empty or too large."""
        if (runner := self._runners.get(backend)) is None:
            runner = self._runners[backend] = kernels_of(backend, __package__).Runner(self)
        if (call := runner.bind(tensors, numbers)) is None:
            return None
        runner.run(call)
        return call[0][len(tensors) :]


def _written(z: Standin, tensor: int) -> Iterator[Node]:
    """What was joined by `cat` is written piece by piece, so each entry is worked out once."""
    (axis, pieces), start = z.pieces, 0
    for piece in pieces:
        yield from (
            stored(x, (tensor, part, axis, str(start))) for part, x in enumerate(piece.parts)
        )
        start += piece.shape[axis]


def literal(text: str) -> float | None:
    """The value of a number that is the same in every call."""
    try:
        return float({"True": "1", "False": "0"}.get(text, text))
    except ValueError:
        return None


def launches(batch: int, depths: Sequence[int], shares: Sequence[int]) -> Iterator[Launch]:
    """From the parts that each stage is worth. Parts cannot wait for each other within a launch."""
    parts: dict[int, int] = {}
    for depth, share in zip(depths, shares, strict=True):
        parts[depth] = max(parts.get(depth, 1), share)
    first = 0
    for alone, run in groupby(depth if parts[depth] > 1 else -1 for depth in depths):
        count = len([*run])
        yield Launch(batch, parts.get(alone, 1), first, first := first + count)

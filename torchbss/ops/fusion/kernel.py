"""A traced function as a kernel: its stages, and the host's work in a call."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..library import kernels_of
from ..memory import empty
from .nodes import Shape, length_rank, stored
from .schedule import Access, Index, Schedule, Stage
from .standins import Standin

SEARCH = 8  # what looking for a rank costs, in passes over its axis

BINDER = """\
def bind(tensors, numbers, on_gpu):
    {inputs} = tensors
    ({numbers}) = numbers
    {shapes}
    batch = max({batches}, 1)
    if {mismatch}:
        return None
    device = t0.device
    {outputs}
    {strides}
    scratch = {scratch}
    tensors = {tensors}, empty((batch * scratch + 1,), torch.uint8, device)
    return tensors, ({whole}), ({real}), ({work}), batch
"""


class Field(NamedTuple):
    shape: Shape  # It starts with "batch".
    dtype: torch.dtype


class Launch(NamedTuple):
    """Some stages for every item. With more than one part, there is only one stage."""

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
        each = enumerate(outputs, len(inputs))
        results = [stored(x, (k, part)) for k, z in each for part, x in enumerate(z.parts)]
        schedule = Schedule(results, [field.dtype.is_complex for field in self.fields])
        self.stages, self._scratch = schedule.stages, schedule.scratch
        self.whole, self.real = (
            {text: k for k, text in enumerate(dict.fromkeys(self._texts(real)))}
            for real in (False, True)
        )

    def __call__(self, backend: str, tensors: Sequence[Tensor], numbers: Sequence) -> Any:
        """The outputs; or None if the sizes do not agree, or one of them is zero or too large."""
        if (bound := self._bind(tensors, numbers, backend == "triton")) is None:
            return None
        every, whole, real, work, batch = bound
        machine = kernels_of(backend, __package__)
        for launch in _launches(batch, work, machine.parts):
            machine.run(self, launch, every, whole, real, batch * sum(work))
        return every[len(tensors) : -1]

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

    @cached_property
    def _bind(self) -> Callable:
        """Straight-line Python, since on short inputs it takes as long as the kernel does."""
        count, names = len(self.inputs), [f"t{k}" for k in range(len(self.fields))]
        shapes, mismatch, seen = [], [], {"batch"}
        for k, (shape, _) in enumerate(self.inputs):
            sizes = [f"size{k}_{axis}" for axis in range(len(shape))]
            mismatch.append(f"{sizes[0]} not in (1, batch)")
            shapes.append(f"{', '.join(sizes)}, = t{k}.shape")
            for own, size in zip(sizes[1:], shape[1:], strict=True):
                if size.isidentifier() and size not in seen:
                    shapes.append(f"{size} = {own}")
                    seen.add(size)
                elif size != "1":
                    mismatch.append(f"{own} != {size}")
        loops = dict.fromkeys(size for stage in self.stages for size in stage.sizes)
        entries = dict.fromkeys(" * ".join(stage.sizes) for stage in self.stages if stage.sizes)
        mismatch += *(f"{size} < 1" for size in loops), *(f"{n} >> 31" for n in entries)
        outputs = (
            f"t{k} = empty(({', '.join(shape)},), {dtype}, device, {_orders(shape, dtype)}[on_gpu])"
            for k, (shape, dtype) in enumerate(self.fields[count:], count)
        )
        strides = [
            "".join(f"stride{k}_{axis}, " for axis in range(len(field.shape))) + f"= t{k}.stride()"
            for k, field in enumerate(self.fields)
        ]
        source = BINDER.format(
            inputs="".join(f"{name}, " for name in names[:count]),
            numbers="".join(f"number{k}, " for k in range(self.numbers)),
            shapes="; ".join(shapes),
            batches=", ".join(f"size{k}_0" for k in range(count)),
            mismatch=" or ".join(mismatch),
            outputs="; ".join(outputs),
            strides="; ".join(strides + [f"stride{k}_0 *= size{k}_0 > 1" for k in range(count)]),
            scratch=self._scratch,
            tensors=", ".join(names),
            whole="".join(f"{text}, " for text in self.whole),
            real="".join(f"{text}, " for text in self.real),
            work="".join(f"{_work(stage)}, " for stage in self.stages),
        )
        scope: dict[str, Any] = {"torch": torch, "empty": empty, "inf": math.inf}
        exec(source, scope)
        return scope["bind"]


def literal(text: str) -> float | None:
    """The value of a number that is the same in every call."""
    try:
        return float({"True": "1", "False": "0"}.get(text, text))
    except ValueError:
        return None


def _orders(shape: Shape, dtype: torch.dtype) -> tuple[tuple[int, ...], ...]:
    """Of an output's axes in memory, on a CPU and on a GPU, as the passes over the data read them.

    Bins are innermost in what also has frames, and on a GPU in filters.
    """
    ranks = [length_rank(size) for size in shape]
    order = 0, *sorted(range(1, len(shape)), key=lambda k: (ranks[k] == max(ranks), not ranks[k]))
    is_large, is_filter = sum(map(bool, ranks)) > 1, "freq" in shape and dtype == torch.cfloat
    return order if is_large else (), order if is_large or is_filter else ()


def _work(stage: Stage) -> str:
    search = [str(SEARCH), stage.searched] if stage.searched else []
    return " * ".join([str(len(stage.steps)), *stage.sizes, *search])


def _launches(batch: int, work: Sequence[int], parts: Callable) -> Iterator[Launch]:
    """A stage that is worth several parts is launched alone, and the others together."""
    if parts(batch, max(work)) == 1:
        yield Launch(batch, 1, 0, len(work))
        return
    shares = [parts(batch, each) for each in work]
    for _, run in groupby(range(len(work)), lambda k: k if shares[k] > 1 else None):
        stages = [*run]
        yield Launch(batch, shares[stages[0]], stages[0], stages[-1] + 1)

"""A scan as one kernel, and its backward pass as two more."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.autograd import Function

from ..._util.cache import fitting
from ..derivatives import Gradients
from ..library import define, first_order_only, kernels_of
from ..memory import empty
from ..naming import name_of
from .graph import Graph
from .layout import Field, Layout, row_length
from .loop import Transition, segment_length
from .plan import Plan, declinable
from .program import Program

PLANS: WeakValueDictionary[int, Plan] = WeakValueDictionary()  # of this process, by id


def _run(plan: int, backend: str, *buffers: Tensor) -> None:
    kernels_of(backend, __package__).run(PLANS[plan], *buffers)


operator = define(
    "scan(int plan, str backend, Tensor(a!) state, Tensor inputs, Tensor(b!) outputs) -> ()",
    _run,
    lambda *_: None,
)


class Scan(NamedTuple):
    plan: Plan
    state: Layout  # the state, then the settings


@declinable
def prepare(
    step: Transition, fields: tuple[Field, ...], changing: int, bins: int, mics: int, backend: str
) -> Scan:
    """Of `fields`, the first `changing` are the step's state."""
    layout, frame = Layout(fields, bins, backend), Layout([Field((mics, 1), True)], bins)

    def call(given: Any) -> list[Any]:
        state, y = step(given[:changing], given[-1], *given[changing:-1])
        return [*state, *given[changing:-1], y]

    sources = call(layout.samples() + frame.samples())[-1].shape[2]
    output = Layout([Field((sources, 1), True)], bins)

    def trace() -> Program:
        graph = Graph()
        *state, y = call(layout.symbols(graph, "state") + frame.symbols(graph, "input"))
        after, shared = layout.values(state), layout.shared(graph, "state")
        return Program(graph, bins, frame.slots, after, output.values([y]), shared)

    name = name_of((step, fields, changing, bins, mics))
    return Scan(Plan(name, trace, layout.slots, frame.slots, output.slots), layout)


class Runner:
    """Runs programs on segments of a stream, as buffers (batch, frame, slot, bin).

    The buffers serve every segment, since fresh memory costs more than a kernel does.
    """

    def __init__(self, backend: str, like: Tensor) -> None:
        self.backend, self.like = backend, like
        self._rooms: dict[Plan | None, Tensor] = {}

    def pack(self, *spectra: Tensor) -> Tensor:
        """From tensors (batch, freq, channel, frame), one after the other in each frame."""
        channels = [X.shape[2] for X in spectra]
        buffer = self._buffer(None, spectra[0].shape[3], 2 * sum(channels))
        for part, X in zip(self._as_spectra(buffer).split(channels, 2), spectra, strict=True):
            part.copy_(torch.view_as_real(X.resolve_conj()))
        return buffer

    def run(self, plan: Plan, state: Tensor, inputs: Tensor) -> Tensor:
        outputs = self._buffer(plan, inputs.shape[1], plan.outputs)
        PLANS[id(plan)] = plan
        operator(id(plan), self.backend, state, inputs, outputs)
        return outputs

    def unpack(self, buffer: Tensor, out: Tensor) -> None:
        torch.complex(*self._as_spectra(buffer).unbind(4), out=out)

    def _as_spectra(self, buffer: Tensor) -> Tensor:
        return buffer.unflatten(2, (-1, 2))[..., : self.like.shape[1]].permute(0, 4, 2, 1, 3)

    def _buffer(self, owner: Plan | None, frames: int, slots: int) -> Tensor:
        shape = len(self.like), frames, slots, row_length(self.like.shape[1], self.backend)
        if owner not in self._rooms or self._rooms[owner].shape != shape:
            self._rooms[owner] = self.like.new_empty(shape, dtype=torch.float32)
        return self._rooms[owner]


def _new_spectra(like: Tensor, channels: int) -> Tensor:
    batch, bins, _, frames = like.shape
    return empty((batch, bins, channels, frames), like.dtype, like.device, (0, 2, 3, 1))


def forward(
    backend: str, scan: Scan, X: Tensor, *given: Tensor, checkpoints: list | None = None
) -> Iterator[Tensor]:
    """The output, then the state and the settings after the last frame."""
    (plan, layout), runner = scan, Runner(backend, X)
    state, Y = layout.pack(given), _new_spectra(X, plan.outputs // 2)
    size = (
        fitting(X, 16 * X.shape[1] * X.shape[2], 16) if checkpoints is None else segment_length(X)
    )
    for x, y in zip(X.split(size, 3), Y.split(size, 3), strict=True):
        if checkpoints is not None:
            checkpoints.append(state.clone())
        runner.unpack(runner.run(plan, state, runner.pack(x)), out=y)
    return chain([Y], layout.unpack(state))


class Checkpointed(Function):
    """`forward`, keeping the state at the start of each segment. `given` must have every bin."""

    @staticmethod
    def forward(ctx: Any, backend: str, scan: Scan, X: Tensor, *given: Tensor) -> Sequence[Tensor]:
        checkpoints: list[Tensor] = []
        Y, *after = forward(backend, scan, X, *given, checkpoints=checkpoints)
        ctx.backend, ctx.scan = backend, scan
        ctx.save_for_backward(X, *checkpoints)
        return Y, *(tensor.clone() for tensor in after)

    @staticmethod
    def backward(ctx: Any, dY: Tensor, *d_after: Tensor) -> Gradients:
        first_order_only()
        (X, *checkpoints), (plan, layout) = ctx.saved_tensors, ctx.scan
        runner, d_state, dX = (
            Runner(ctx.backend, X),
            layout.pack(d_after),
            _new_spectra(X, X.shape[2]),
        )
        segments = (tensor.split(segment_length(X), 3) for tensor in (X, dY, dX))
        for state, x, dy, dx in reversed([*zip(checkpoints, *segments, strict=True)]):
            record = runner.run(plan.recording, state.clone(), runner.pack(x, dy))
            runner.unpack(runner.run(plan.adjoint, d_state, record), out=dx)
        return None, None, dX, *layout.unpack(d_state)

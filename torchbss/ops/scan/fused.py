"""A scan as one kernel, and its backward pass as two more."""

from collections.abc import Sequence
from functools import lru_cache
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from ..tuned import Gradients, first_order_only
from .graph import Graph
from .layout import Field, Layout
from .loop import Step, segment_length
from .program import Program


class Traced(NamedTuple):
    program: Program
    state: Layout  # the state, then the settings


@lru_cache(maxsize=256)
def trace(step: Step, fields: tuple[Field, ...], changing: int, bins: int, mics: int) -> Traced:
    """Call the step once on stand-ins. Of `fields`, the first `changing` are its state."""
    graph, layout, frame = Graph(), Layout(fields, bins), Layout([Field((mics, 1), True)], bins)
    given: Any = layout.symbols(graph, "state") + frame.symbols(graph, "input")
    state, y = step(given[:changing], given[-1], *given[changing:-1])
    found: Any = [*state, *given[changing:-1], y]
    outputs = Layout([Field(y.shape[2:], True)], bins).values(found[-1:])
    return Traced(Program(graph, bins, frame.slots, layout.values(found[:-1]), outputs), layout)


def _pack(X: Tensor) -> Tensor:
    """Spectra (batch, freq, channel, frame) as (batch, frame, slot, bin)."""
    buffer = Layout([Field.of(X.mT)], X.shape[1]).pack([X.mT])
    return buffer.unflatten(1, (X.shape[3], -1))


def _unpack(buffer: Tensor, bins: int) -> Tensor:
    _, frames, slots, _ = buffer.shape
    return Layout([Field((frames, slots // 2), True)], bins).unpack(buffer)[0].mT


def _run(kernels: ModuleType, program: Program, state: Tensor, inputs: Tensor) -> Tensor:
    outputs = inputs.new_empty(*inputs.shape[:2], len(program.outputs), inputs.shape[3])
    kernels.run(program, state, inputs.contiguous(), outputs)
    return outputs


def forward(kernels: ModuleType, traced: Traced, X: Tensor, *given: Tensor) -> Sequence[Tensor]:
    """The output, then the state and the settings after the last frame."""
    state = traced.state.pack(given)
    outputs = _run(kernels, traced.program, state, _pack(X))
    return _unpack(outputs, X.shape[1]), *traced.state.unpack(state)


class Checkpointed(Function):
    """`forward`, keeping the state at the start of each segment. `given` must have every bin."""

    @staticmethod
    def forward(
        ctx: Any, kernels: ModuleType, traced: Traced, X: Tensor, *given: Tensor
    ) -> Sequence[Tensor]:
        state, checkpoints, outputs = traced.state.pack(given), [], []
        for inputs in _pack(X).split(segment_length(X), 1):
            checkpoints.append(state.clone())
            outputs.append(_run(kernels, traced.program, state, inputs))
        ctx.kernels, ctx.traced = kernels, traced
        ctx.save_for_backward(X, *checkpoints)
        after = (tensor.clone() for tensor in traced.state.unpack(state))
        return _unpack(torch.cat(outputs, 1), X.shape[1]).clone(), *after

    @staticmethod
    def backward(ctx: Any, dY: Tensor, *d_after: Tensor) -> Gradients:
        first_order_only()
        (X, *checkpoints), (program, layout) = ctx.saved_tensors, ctx.traced
        d_state, d_inputs = layout.pack(d_after), []
        segments = _pack(torch.cat([X, dY], 2)).split(segment_length(X), 1)
        for state, inputs in zip(checkpoints[::-1], segments[::-1], strict=True):
            record = _run(ctx.kernels, program.recording, state.clone(), inputs)
            d_inputs.append(_run(ctx.kernels, program.adjoint, d_state, record))
        dX = _unpack(torch.cat(d_inputs[::-1], 1), X.shape[1])
        return None, None, dX, *layout.unpack(d_state)

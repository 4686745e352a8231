"""Small-matrix work as one kernel: a function of each bin alone is a scan of one frame."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from types import ModuleType
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd import Function
from torch.nn.functional import pad

from ..tuned import Gradients, first_order_only
from .graph import Graph
from .layout import Field, Layout
from .program import Program

GROUP = 96  # The bins of all items are dealt out in groups, so that one kernel serves any size.


class Traced(NamedTuple):
    program: Program
    inputs: Layout
    output: Layout
    both: Layout


@lru_cache(maxsize=256)
def trace(function: Callable, fields: tuple[Field, ...]) -> Traced:
    graph, inputs, output = Graph(), Layout(fields, GROUP), Layout(fields[:1], GROUP)
    values = output.values([function(*inputs.symbols(graph, "input"))])
    program = Program(graph, GROUP, inputs.slots, [], values, [])
    return Traced(program, inputs, output, Layout([*fields, fields[0]], GROUP))


def _run(
    kernels: ModuleType, program: Program, given: Layout, found: Layout, tensors: Sequence[Tensor]
) -> list[Tensor]:
    batch, bins = tensors[0].shape[:2]

    def grouped(tensor: Tensor) -> Tensor:
        padding = (0, 0) * (tensor.ndim - 2) + (0, -batch * bins % GROUP)
        return pad(tensor.flatten(0, 1), padding).unflatten(0, (-1, GROUP))

    inputs = given.pack([*map(grouped, tensors)])
    outputs = inputs.new_empty(len(inputs), found.slots, found.row)
    kernels.run(program, inputs, inputs[:, None], outputs[:, None])  # It reads no state.
    return [
        z.flatten(0, 1)[: batch * bins].unflatten(0, (batch, bins)) for z in found.unpack(outputs)
    ]


def forward(kernels: ModuleType, traced: Traced, *tensors: Tensor) -> Tensor:
    return _run(kernels, traced.program, traced.inputs, traced.output, tensors)[0]


class Differentiable(Function):
    @staticmethod
    def forward(ctx: Any, kernels: ModuleType, traced: Traced, *tensors: Tensor) -> Tensor:
        ctx.kernels, ctx.traced = kernels, traced
        ctx.save_for_backward(*tensors)
        return forward(kernels, traced, *tensors).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        first_order_only()
        program, inputs, _, both = ctx.traced
        found = _run(ctx.kernels, program.adjoint, both, inputs, [*ctx.saved_tensors, grad])
        return None, None, *found

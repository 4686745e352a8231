"""Small-matrix work as one kernel, in place of many torch operations that each do little."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.autograd import Function

from ..._util.eager import tracing, tracked, watched
from .. import backend_for
from ..library import LIBRARY, define, first_order_only, kernels_of
from ..naming import is_ours, name_of
from .graph import Graph
from .layout import Field, Layout
from .plan import Plan, declinable
from .program import Program

FUNCTIONS: dict[str, Callable] = {}  # by the name that the operator knows them by
GROUP = 144  # The bins of all items are dealt out in groups, so that one kernel serves any size.


def each_bin[Traceable: Callable](function: Traceable) -> Traceable:
    """Run as a kernel a function that treats each bin of each item on its own.

    It takes tensors (batch, freq, ...), the first of them complex with a last axis of microphones,
    and returns one or a tuple. The others may have a batch or freq axis of one, or be a float that
    stands for a tensor (1, 1, 1, 1). Its keywords are compiled in. It runs as torch if it cannot be
    traced, and if it has keywords that are from outside torchbss or that an export would need.
    """
    name = f"{function.__module__}.{function.__qualname__}"
    name += f".{id(function)}" * (name in FUNCTIONS)
    FUNCTIONS[name] = function

    @wraps(function)
    def run(*given: Any, **keywords: Any) -> Any:
        first = given[0]
        backend = backend_for(first.device, first.dtype, first.shape[-1], traced=True)
        if backend == "torch" or (
            keywords and (tracing() or not all(map(is_ours, keywords.values())))
        ):
            return function(*given, **keywords)
        tensors = [_as_tensor(value, first) for value in given]
        kernel, training = _prepare(name, _fields(tensors), **keywords), tracked(*tensors)
        if kernel is None or not kernel.plan.fits(backend, first.device, training):
            return function(*given, **keywords)
        if tracing():
            results = operator(name, backend, len(tensors), tensors)
        else:
            results = (partial(Fused.apply, kernel) if training else kernel)(backend, *tensors)
        return results[0] if kernel.single else tuple(results)

    return cast(Traceable, run)


class Kernel(NamedTuple):
    """From inputs to outputs, or from inputs and the outputs' gradients to the inputs'."""

    name: str | None  # for the operator, which takes no keywords
    plan: Plan
    inputs: Sequence[Field]
    outputs: Sequence[Field]
    single: bool  # whether the function returns a bare tensor

    def __call__(self, backend: str, *tensors: Tensor) -> list[Tensor]:
        if not (self.name and watched()):
            return self.launch(backend, tensors)
        with torch._C._AutoDispatchBelowAutograd():
            return operator(self.name, backend, len(self.inputs), tensors)

    def launch(self, backend: str | None, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Without a backend, only the shapes."""
        size, backward = tensors[0].shape[:2], len(tensors) > len(self.inputs)
        plan, fields = (self.plan.adjoint, self.inputs) if backward else (self.plan, self.outputs)
        outputs = [tensors[0].new_empty((*size, *f.shape), dtype=f.dtype) for f in fields]
        if backend:
            full = (
                t if t.shape[:2] in (size, (1, 1)) else t.expand(*size, *t.shape[2:])
                for t in tensors
            )
            inputs = [t.resolve_conj().resolve_neg().contiguous() for t in full]
            kernels_of(backend, __package__).run_bins(plan, size.numel(), inputs, outputs)
        return outputs


def _as_tensor(value: Tensor | float, like: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        return like.new_full((1, 1, 1, 1), value, dtype=torch.float32)
    if not value.ndim:
        value = value.to(like.device).view(1, 1, 1, 1)
    return value.to(torch.complex64 if value.is_complex() else torch.float32)


def _fields(tensors: Sequence[Tensor]) -> tuple[Field, ...]:
    return tuple(Field.of(tensor, 0) for tensor in tensors)


@declinable
def _prepare(name: str, fields: tuple[Field, ...], **keywords: Any) -> Kernel:
    def call(given: Sequence[Any]) -> Sequence[Any]:
        found = FUNCTIONS[name](*given, **keywords)
        return found if isinstance(found, tuple) else [found]

    inputs = Layout(fields, GROUP)
    samples = call(inputs.samples())
    outputs = Layout(_fields(samples), GROUP)

    def trace() -> Program:
        graph = Graph()
        values = outputs.values(call(inputs.symbols(graph, "input", pooling=False)))
        return Program(graph, GROUP, inputs.slots, [], values, [])

    lasting = name_of((FUNCTIONS[name], fields, *keywords.items()))
    plan = Plan(lasting, trace, 0, inputs.slots, outputs.slots)
    return Kernel(None if keywords else name, plan, fields, outputs.fields, type(samples) is list)


class Fused(Function):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, backend: str, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.kernel, ctx.backend = kernel, backend
        ctx.save_for_backward(*tensors)
        return tuple(kernel(backend, *tensors))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only()
        return None, None, *ctx.kernel(ctx.backend, *ctx.saved_tensors, *grads)


def _by_name(run: Callable, name: str, backend: str, inputs: int, tensors: list[Tensor]) -> list:
    return [*run(_prepare(name, _fields(tensors[:inputs])), backend, tensors)]


operator = define(
    "each_bin(str function, str backend, int inputs, Tensor[] tensors) -> Tensor[]",
    partial(_by_name, Kernel.launch),
    partial(_by_name, lambda kernel, _, tensors: kernel.launch(None, tensors)),
)
LIBRARY.impl("each_bin", partial(_by_name, lambda k, b, t: Fused.apply(k, b, *t)), "Autograd")

"""Small-matrix work as one kernel, in place of many torch operations that each do little."""

from collections.abc import Callable, Sequence
from functools import lru_cache, wraps
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import Function

from ...eager import tracing, tracked, watched
from .. import backend_for
from ..library import LIBRARY, define, first_order_only, kernels_of
from .graph import Graph
from .layout import Field, Layout
from .plan import Plan, is_ours, name_of
from .program import Program

FUNCTIONS: dict[str, Callable] = {}  # by the name that an exported program knows them by
GROUP = 144  # The bins of all items are dealt out in groups, so that one kernel serves any size.

Traceable = TypeVar("Traceable", bound=Callable)


def each_bin(function: Traceable) -> Traceable:
    """Run as a kernel a function that treats each bin of each item on its own.

    It takes tensors (batch, freq, ...), the first of them complex with a last axis of microphones,
    and returns one or a tuple. The others may have a batch or freq axis of one, or be a float that
    stands for a tensor (1, 1, 1, 1). It may use what `Symbols` has. Its keywords are compiled in;
    if they hold code from outside torchbss, or under export, it runs as torch. One without keywords
    takes two tensors and returns one, and is exported as an operator.
    """
    if FUNCTIONS.setdefault(function.__name__, function) is not function:
        raise ValueError(f"another function already runs as the kernel {function.__name__!r}")

    @wraps(function)
    def run(*given: Any, **keywords: Any) -> Any:
        first = given[0]
        backend = backend_for(first.device, first.dtype, first.shape[-1])
        if backend == "torch" or (
            keywords and (tracing() or not all(map(is_ours, keywords.values())))
        ):
            return function(*given, **keywords)
        tensors = [_as_tensor(value, first) for value in given]
        kernel, training = _prepare(function, _fields(tensors), **keywords), tracked(*tensors)
        if not kernel.plan.fits(backend, first.device, training):
            return function(*given, **keywords)
        if watched() and not keywords:
            return forward(function.__name__, backend, *tensors)
        if training:
            results = Fused.apply(kernel, backend, *tensors)
        else:
            results = kernel.forward(backend, tensors)
        return results[0] if kernel.single else tuple(results)

    return cast(Traceable, run)


class Kernel(NamedTuple):
    plan: Plan
    inputs: Sequence[Field]
    outputs: Sequence[Field]
    single: bool  # whether the function returns a bare tensor

    def forward(self, backend: str | None, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Without a backend, only the shapes."""
        return _run(backend, self.plan, tensors, self.outputs)

    def adjoint(self, backend: str | None, tensors: Sequence[Tensor]) -> list[Tensor]:
        """From the inputs and then the outputs' gradients, the inputs' gradients in every bin."""
        return _run(backend, self.plan.adjoint, tensors, self.inputs)


def _run(
    backend: str | None, plan: Plan, tensors: Sequence[Tensor], fields: Sequence[Field]
) -> list[Tensor]:
    size = tensors[0].shape[:2]
    outputs = [tensors[0].new_empty((*size, *field.shape), dtype=field.dtype) for field in fields]
    if backend:
        full = (
            t if t.shape[:2] in (size, (1, 1)) else t.expand(*size, *t.shape[2:]) for t in tensors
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


@lru_cache(maxsize=256)
def _prepare(function: Callable, fields: tuple[Field, ...], **keywords: Any) -> Kernel:
    def call(given: Sequence[Any]) -> Sequence[Any]:
        found = function(*given, **keywords)
        return found if isinstance(found, tuple) else [found]

    inputs = Layout(fields, GROUP)
    samples = call(inputs.samples())
    outputs = Layout(_fields(samples), GROUP)

    def trace() -> Program:
        graph = Graph()
        values = outputs.values(call(inputs.symbols(graph, "input")))
        return Program(graph, GROUP, inputs.slots, [], values, [])

    name = name_of((function, fields, *keywords.items()))
    plan = Plan(name, trace, 0, inputs.slots, outputs.slots)
    return Kernel(plan, fields, outputs.fields, isinstance(samples, list))


class Fused(Function):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, backend: str, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.kernel, ctx.backend = kernel, backend
        ctx.save_for_backward(*tensors)
        return tuple(kernel.forward(backend, tensors))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only()
        return None, None, *ctx.kernel.adjoint(ctx.backend, (*ctx.saved_tensors, *grads))


# The same as operators, for exported programs.


def _operator(real: bool) -> Callable:
    def run(name: str, backend: str, *tensors: Tensor) -> Any:
        kernel, chosen = _prepare(FUNCTIONS[name], _fields(tensors[:2])), backend if real else None
        return (
            kernel.adjoint(chosen, tensors) if tensors[2:] else kernel.forward(chosen, tensors)[0]
        )

    return run


ARGUMENTS = "str function, str backend, Tensor W, Tensor V"
forward, adjoint = (
    define(schema, _operator(real=True), _operator(real=False))
    for schema in (
        f"each_bin({ARGUMENTS}) -> Tensor",
        f"each_bin_adjoint({ARGUMENTS}, Tensor grad) -> Tensor[]",
    )
)


def _keep(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.names = inputs[:2]
    ctx.save_for_backward(*inputs[2:])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    first_order_only()
    return None, None, *adjoint(*ctx.names, *ctx.saved_tensors, grad)


torch.library.register_autograd(forward, _backward, setup_context=_keep, lib=LIBRARY)

"""Many small torch operations as one kernel, which loops, and so serves every size.

A function is written once, in torch. It is called on `standins`, which record it as `nodes`. The
`schedule` sorts those into loops, and `cpu` or `gpu` writes the loops as LLVM or as Triton. The
backward pass is another such kernel, which works the forward values out again.
"""

from collections.abc import Callable, Sequence
from functools import update_wrapper
from inspect import signature
from itertools import compress
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd import Function

from ..._util.eager import in_forward_mode, tracing, tracked, without_autocast
from .. import backends
from .standins import Standin
from .trace import Trace, kind_of


def fused[Traceable: Callable](**axes: str) -> Callable[[Traceable], Traceable]:
    """Run as a kernel a function that treats each item of a batch on its own.

    Each keyword names a tensor's axes after the batch, as in `C="freq mic mic"`. Any axis may have
    a size of one. The other arguments are numbers, or else constants that are compiled in, such as
    flags, dtypes and None. All are given by position. It returns a tensor, or a tuple of several.
    Its module's constants are compiled in too.
    """

    def decorate(function: Any) -> Any:
        return update_wrapper(Fused(function, axes), function)

    return decorate


def is_observed() -> bool:
    """Whether something follows torch's operations, and would miss a kernel."""
    return tracing() or torch._C._len_torch_dispatch_stack() > 0 or in_forward_mode()


def holds_values(argument: object) -> bool:
    """Unless it is a tensor that only stands for others, as under `vmap` or in a subclass."""
    if not isinstance(argument, Tensor):
        return True
    return torch._C._has_storage(argument) and not cast(Any, argument)._python_dispatch


class Fused:
    def __init__(self, function: Callable, axes: dict[str, str]) -> None:
        self.function, self.traces = function, dict[tuple, Trace]()
        self.axes = [axes.get(name, "") for name in signature(function).parameters]
        self.latest: tuple[tuple, Any] = (), None  # the arguments' types, and their trace

    def __call__(self, *arguments: Any) -> Any:
        if type(first := arguments[0]) is Standin:
            return self.function(*arguments)
        if is_observed() or (backend := backends.for_loops(first)) == "torch":
            return self.plain(*arguments)
        results = self._as_last_time(backend, arguments) or self._by_kind(backend, arguments)
        if not results:
            return self.plain(*arguments)
        return results[0] if len(results) == 1 else results

    def plain(self, *arguments: Any) -> Any:
        with without_autocast(arguments[0]):
            return self.function(*arguments)

    def _as_last_time(self, backend: str, arguments: tuple) -> tuple | None:
        """A kernel checks its own tensors, which is quicker than looking it up by them."""
        types, trace = self.latest
        if types != (*map(type, arguments),):
            return None
        tensors, numbers, constants = trace.sorted_out(arguments)
        if constants != trace.constants or tracked(*tensors):
            return None
        return trace.forward(backend, tensors, numbers)

    def _by_kind(self, backend: str, arguments: tuple) -> tuple | None:
        if (kinds := (*map(kind_of, arguments),)) not in self.traces:
            self.traces[kinds] = Trace(self.function, self.axes, kinds)
        trace = self.traces[kinds]
        if not trace.is_possible or not all(map(holds_values, arguments)):
            return None
        self.latest = (*map(type, arguments),), trace
        tensors, numbers, _ = trace.sorted_out(arguments)
        tensors = (*map(_resolved, tensors),)
        if tracked(*tensors):
            return _Differentiable.apply(trace, backend, numbers, *tensors)
        return trace.forward(backend, tensors, numbers)


class _Differentiable(Function):
    @staticmethod
    def forward(ctx: Any, trace: Trace, backend: str, numbers: tuple, *tensors: Tensor) -> Any:
        results = trace.forward(backend, tensors, numbers) or ()
        ctx.call, ctx.wanted = (trace, backend, numbers), ctx.needs_input_grad[3:]
        ctx.mark_non_differentiable(*compress(results, trace.constant(ctx.wanted)))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (trace, backend, numbers), tensors = ctx.call, ctx.saved_tensors
        given = tuple(grad is not None for grad in grads)
        seeds, found = [_resolved(grad) for grad in grads if grad is not None], None
        if not torch.is_grad_enabled() and not is_observed() and all(map(holds_values, seeds)):
            found = trace.backward(ctx.wanted, given)(backend, (*tensors, *seeds), numbers)
        each = iter(found or _plain_backward(trace, tensors, numbers, ctx.wanted, given, seeds))
        return None, None, None, *(next(each) if wanted else None for wanted in ctx.wanted)


def _plain_backward(
    trace: Trace, tensors: tuple, numbers: tuple, wanted: tuple, given: tuple, seeds: list
) -> Sequence[Tensor | None]:
    """By torch's operations, which have derivatives of their own."""
    again = torch.is_grad_enabled()
    with torch.enable_grad(), without_autocast(tensors[0]):
        tensors = tuple(tensor.view_as(tensor) for tensor in tensors)  # One may be made of another.
        found = trace.function(*trace.arguments(tensors, numbers))
    ends = [*compress([found] if isinstance(found, Tensor) else found, given)]
    causes = compress(tensors, wanted)
    return torch.autograd.grad(ends, [*causes], seeds, create_graph=again, allow_unused=True)


def _resolved(tensor: Tensor) -> Tensor:
    return tensor.resolve_conj().resolve_neg() if tensor.is_conj() or tensor.is_neg() else tensor

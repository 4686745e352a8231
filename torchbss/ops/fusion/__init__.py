"""Many small torch operations as one kernel, which loops, and so serves every size.

A function is written once, in torch. It is called on `standins`, which record it as `nodes`. The
`schedule` sorts those into loops, and `cpu` or `gpu` writes the loops as LLVM or as Triton. The
backward pass is another such kernel, which works the forward values out again.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cache, lru_cache, update_wrapper
from inspect import signature
from itertools import compress, islice
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad

from ..._util.eager import tracing, tracked, without_autocast
from .. import backends
from . import nodes
from .binding import Field
from .kernel import Kernel
from .standins import Size, Standin, standin

DTYPES = {torch.bool, torch.long, torch.float32, torch.double, torch.cfloat, torch.cdouble}


def fused[Traceable: Callable](**axes: str) -> Callable[[Traceable], Traceable]:
    """Run as a kernel a function that treats each item of a batch on its own.

    Each keyword names a tensor's axes after the batch, as in `C="freq mic mic"`. Any axis may have
    a size of one. The other arguments are numbers, or else constants that are compiled in, such as
    flags, dtypes and None. All are given by position. It returns a tensor or a tuple of them.
    The constants of its module are read once.
    """

    def decorate(function: Any) -> Any:
        return update_wrapper(Fused(function, axes), function)

    return decorate


def is_observed() -> bool:
    """Whether something follows torch's operations, and would miss a kernel."""
    dual = forward_ad._current_level >= 0
    return tracing() or torch._C._len_torch_dispatch_stack() > 0 or dual


class Fused:
    def __init__(self, function: Callable, axes: dict[str, str]) -> None:
        self.function, self.traces = function, dict[Hashable, Trace | None]()
        self.axes = [axes.get(name) for name in signature(function).parameters]
        self.latest: Trace | None = None

    def __call__(self, *arguments: Any) -> Any:
        if type(first := arguments[0]) is Standin:
            return self.function(*arguments)
        if is_observed() or (backend := backends.for_loops(first)) == "torch":
            return self.plain(*arguments)
        # A kernel checks its own tensors, which is quicker than looking it up by them.
        trace, results = self.latest, None
        if trace and trace.types == (*map(type, arguments),):
            tensors, numbers, constants = trace.sorted_out(arguments)
            if constants == trace.constants and not tracked(*tensors):
                results = trace.forward(backend, tensors, numbers)
        if not results and (trace := self._trace_for(arguments)):
            tensors, numbers, _ = trace.sorted_out(arguments)
            tensors, self.latest = (*map(_resolved, tensors),), trace
            if tracked(*tensors):
                results = _Differentiable.apply(trace, backend, numbers, *tensors)
            else:
                results = trace.forward(backend, tensors, numbers)
        if not (trace and results):
            return self.plain(*arguments)
        return results[0] if trace.is_single else results

    def _trace_for(self, arguments: tuple) -> "Trace | None":
        key = (*map(_kind, arguments),)
        if key not in self.traces:
            known = all(about[0] in DTYPES for kind, *about in key if kind is Tensor)
            self.traces[key] = Trace(self, key, (*map(type, arguments),)) if known else None
        return self.traces[key]

    def plain(self, *arguments: Any) -> Any:
        with without_autocast(arguments[0]):
            return self.function(*arguments)


class Trace:
    """A function for one kind of arguments: their dtypes, axes of size one and constants."""

    def __init__(self, owner: Fused, kinds: tuple, types: tuple) -> None:
        self.types, self.constants = types, tuple(about[0] for kind, *about in kinds if not kind)
        self._masks = [[each[0] is kind for each in kinds] for kind in (Tensor, Size, None)]
        self.owner, self.kinds, self.fields = owner, kinds, list[Field]()
        for (kind, *about), axes in zip(kinds, owner.axes, strict=False):
            if kind is Tensor:
                pairs = zip(cast(str, axes).split(), about[1], strict=True)
                shape = "batch", *("1" if is_one else name for name, is_one in pairs)
                self.fields.append(Field(shape, about[0]))
        self.inputs = [standin(k, *field) for k, field in enumerate(self.fields)]
        numbers = [about[0] for kind, *about in kinds if kind is Size]
        sizes = [Size(f"number{k}", kind) for k, kind in enumerate(numbers)]
        found = owner.function(*self.arguments(self.inputs, sizes))
        self.is_single = isinstance(found, Standin)
        self.outputs: list[Standin] = [found] if self.is_single else [*found]
        self.forward = Kernel(self.fields, len(sizes), self.outputs)
        self.backward, self.constant = cache(self._backward), cache(self._constant)

    def sorted_out(self, given: tuple) -> tuple[tuple, tuple, tuple]:
        """The tensors, the numbers and the constants."""
        a, b, c = self._masks
        return (*compress(given, a),), (*compress(given, b),), (*compress(given, c),)

    def arguments(self, tensors: Sequence, numbers: Sequence) -> list:
        given = {Tensor: iter(tensors), Size: iter(numbers)}
        return [next(given[kind]) if kind else about[0] for kind, *about in self.kinds]

    def _causes(self, wanted: tuple[bool, ...]) -> list[nodes.Node]:
        return [part for z in compress(self.inputs, wanted) for part in z.parts]

    def _constant(self, wanted: tuple[bool, ...]) -> list[bool]:
        """For each output, whether it has no derivative by these inputs."""
        varying = {*nodes.varying((x for z in self.outputs for x in z.parts), self._causes(wanted))}
        return [varying.isdisjoint(z.parts) for z in self.outputs]

    def _backward(self, wanted: tuple[bool, ...], given: tuple[bool, ...]) -> Kernel:
        """From the inputs and the gradients that are `given` to those that are `wanted`."""
        ends = [*compress(self.outputs, given)]
        fields = [*self.fields, *(Field(z.re.shape, z.dtype) for z in ends)]
        grads = [standin(k, *field) for k, field in enumerate(fields)][len(self.fields) :]
        pairs = (zip(z.parts, dz.parts, strict=True) for z, dz in zip(ends, grads, strict=True))
        found = iter(nodes.gradients([seed for p in pairs for seed in p], self._causes(wanted)))
        each = (islice(found, len(z.parts)) for z in compress(self.inputs, wanted))
        return Kernel(fields, self.forward.numbers, [Standin(*parts) for parts in each])  # type: ignore[arg-type]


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
        if not torch.is_grad_enabled() and not is_observed():
            found = trace.backward(ctx.wanted, given)(backend, (*tensors, *seeds), numbers)
        each = iter(found or _plain_backward(trace, tensors, numbers, ctx.wanted, given, seeds))
        return None, None, None, *(next(each) if wanted else None for wanted in ctx.wanted)


def _plain_backward(
    trace: Trace, tensors: tuple, numbers: tuple, wanted: tuple, given: tuple, seeds: list
) -> Sequence[Tensor | None]:
    """By torch's operations, which have derivatives of their own."""
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        tensors = tuple(tensor.view_as(tensor) for tensor in tensors)  # One may be made of another.
        found = trace.owner.plain(*trace.arguments(tensors, numbers))
    ends, causes = (
        [*compress([found] if trace.is_single else found, given)],
        compress(tensors, wanted),
    )
    return torch.autograd.grad(ends, [*causes], seeds, create_graph=again, allow_unused=True)


def _resolved(tensor: Tensor) -> Tensor:
    return tensor.resolve_conj().resolve_neg() if tensor.is_conj() or tensor.is_neg() else tensor


def _kind(value: Any) -> tuple:
    if isinstance(value, Tensor):
        return Tensor, value.dtype, _units(value.shape)
    return (Size, type(value)) if type(value) in (int, float) else (None, value)


@lru_cache(maxsize=1024)
def _units(shape: torch.Size) -> tuple[bool, ...]:
    """Which axes after the batch have a size of one."""
    return tuple(size == 1 for size in shape[1:])

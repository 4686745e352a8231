"""What differs between running the code and tracing it for `torch.compile` or `torch.export`."""

import builtins
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import wraps

import torch
from torch import Tensor
from torch.autograd import forward_ad

# From a call's arguments to the last size, or the value, of some results, by their paths.
Sizes = Callable[..., dict[str, int]]

_REPLACED = (builtins, "max", max), (builtins, "min", min), (math, "pow", math.pow)


def eager[**Arguments, Result](
    function: Callable[Arguments, Result], sizes: Sizes | None = None
) -> Callable[Arguments, Result]:
    """Keep a function uncompiled: by a graph break, or if there may be none, by `opaque`."""

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        from .opaque import may_break, opaque  # Its imports take a second.

        if may_break():
            return torch.compiler.disable(function)(*args, **kwargs)
        return opaque(function, sizes, args, kwargs)

    return call


def eager_with[**Arguments, Result](
    sizes: Sizes,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """`eager`, for a function whose output is not as long as its input."""
    return lambda function: eager(function, sizes)


@contextmanager
def real_builtins() -> Iterator[None]:
    """`torch.export` puts functions of its own in their place, with which Numba cannot start."""
    with ExitStack() as stack:
        for module, name, real in _REPLACED:
            stack.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, real)
        yield


def without_autocast(like: Tensor) -> AbstractContextManager:
    kind = like.device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if is_on else nullcontext()


def tracked(*values: object) -> bool:
    """Whether autograd would record an operation on these values."""
    return torch.is_grad_enabled() and any(getattr(v, "requires_grad", False) for v in values)


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents, which a kernel would drop."""
    return forward_ad._current_level >= 0


def tracing() -> bool:
    """Whether only plain operations will do: under export or `torch.func`."""
    transformed = torch._C._are_functorch_transforms_active
    return torch.compiler.is_compiling() or transformed()


def watched() -> bool:
    """Whether a tracer, a dispatch mode or a profiler wants to see the kernels as operators."""
    return (
        tracing() or torch._C._len_torch_dispatch_stack() > 0 or torch.autograd._profiler_enabled()
    )

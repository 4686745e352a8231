"""A call that `torch.compile` sees as one operator, which runs it uncompiled.

This imports the compiler, so it is itself imported only while compiling.

Dynamo traces `opaque`, which takes the arguments apart and puts the results together. The results'
shapes come from a trial on made-up data. The call's own autograd graph lasts as long as a ticket, a
tensor that the compiled program saves for its backward pass.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import compress, count
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import WeakValueDictionary, finalize

import torch
from torch import Tensor, nn
from torch._C import DispatchKey
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import _get_error_on_graph_break
from torch.autograd import Function
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils._python_dispatch import _disable_current_modes

from .eager import Sizes
from .outlines import Outline, assembled, taken_apart

UNSTEADY = "clocks"  # Whether a result has this field depends on the data, so it is left out.
AUTOGRAD = DispatchKey.AutogradFunctionality, DispatchKey.ADInplaceOrView
VIEWS = DispatchKey.Conjugate, DispatchKey.Negative
TAGS = (torch.Tag.cudagraph_unsafe,)
SIGNALS = "wave", "chunk", "X"  # what callers may name the first tensor


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


@dataclass
class Call:
    """What the tensors and whole numbers of a call leave unsaid."""

    function: Callable
    arguments: Outline
    classes: tuple[type, ...]
    modules: tuple[int, ...]  # keys of MODULES
    weights: tuple[tuple[int, str], ...]  # by module and name; they are the last of the tensors
    autocast: dict[str, torch.dtype]
    # Of the results.
    outline: Outline = ()
    numbers: tuple[tuple[str, int], ...] = ()
    made_of: tuple[type, ...] = ()
    results: dict[str, TensorSpec] = field(default_factory=dict)

    def own_weights(self) -> list[Tensor]:
        return [attrgetter(name)(MODULES[module]) for module, name in self.weights]

    @contextmanager
    def holding(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """The modules with these weights, and autograd as it is outside an operator."""
        changed: dict[int, dict[str, Tensor]] = {}
        given = tensors[len(tensors) - len(self.weights) :]
        for (module, name), old, new in zip(self.weights, self.own_weights(), given, strict=True):
            if new is not old:
                changed.setdefault(module, {})[name] = new
        with ExitStack() as stack:
            for key in VIEWS if torch.is_inference_mode_enabled() else VIEWS + AUTOGRAD:
                stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
            for module, values in changed.items():
                stack.enter_context(_reparametrize_module(MODULES[module], values, True))
            yield

    def run(self, tensors: Sequence[Tensor], numbers: Sequence[int], training: bool) -> tuple:
        """The result, taken apart."""
        modules = (MODULES[module] for module in self.modules)
        args, kwargs = assembled(self.arguments, tensors, numbers, modules, self.classes)
        with self.holding(tensors), torch.set_grad_enabled(training), ExitStack() as stack:
            for kind, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(kind, dtype))
            return taken_apart(self.function(*args, **kwargs), without=UNSTEADY)

    def shaped(self, sizes: Sequence[int]) -> dict[str, TensorSpec]:
        """The results, given the sizes of all their axes in a row."""
        each = iter(sizes)
        return {
            name: result._replace(shape=tuple(next(each) for _ in result.shape))
            for name, result in self.results.items()
        }


class Calls:
    """Holds each `Call` as an attribute, where Dynamo finds those added while it traces."""


CALLS = Calls()
MODULES = WeakValueDictionary[int, nn.Module]()
GRAPHS: dict[int, tuple[Call, list[Tensor], list[Tensor]]] = {}  # inputs and results, by ticket
_serial = count()


@torch.compiler.assume_constant_result
def may_break() -> bool:
    """Whether the compiler accepts a graph break. An export could not store the operator."""
    whole = InstructionTranslator.current_tx().one_graph or _get_error_on_graph_break()
    return not whole or torch.compiler.is_exporting()


def opaque(function: Callable, sizes: Sizes | None, args: tuple, kwargs: dict) -> Any:
    """function(*args, **kwargs), whose first tensor is a signal (batch, ..., time).

    Every result starts with the batch axis, and the first ends with the time axis unless there are
    `sizes`. Their other axes must follow from the arguments' other axes.
    """
    signals = {name: kwargs[name] for name in SIGNALS if name in kwargs}
    outline, parts = taken_apart((args, {**signals, **kwargs}), guard_scalar)
    tensors, modules, weights = [*parts["tensor"].values()], [], []
    for module in parts["module"].values():
        modules.append(_remembered(id(module)))  # `id` also ties the program to this module.
        learned = [pair for pair in module.named_buffers() if pair[1].requires_grad]
        for name, tensor in [*module.named_parameters(), *learned]:
            tensors.append(tensor)
            weights.append((modules[-1], name))
    key = _registered(function, outline, (*parts["class"].values(),), (*modules,), (*weights,))
    ends = {} if sizes is None else sizes(*args, **kwargs)
    results = _called(key, tensors, [*parts["number"].values()], (*ends,), [*ends.values()])
    outline, found = _outlined(key)
    numbers = [ends.get(name, number) for name, number in found]
    return assembled(outline, results, numbers, (), getattr(CALLS, key).made_of)


@torch.compiler.assume_constant_result
def _remembered(address: int) -> int:
    """Torch 2.11 cannot pass the module itself. The traced frame keeps it alive."""
    MODULES[address] = ctypes.cast(address, ctypes.py_object).value
    return address


@torch.compiler.assume_constant_result
def _registered(
    function: Callable, arguments: Outline, classes: tuple, modules: tuple, weights: tuple
) -> str:
    kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps"))
    autocast = {kind: torch.get_autocast_dtype(kind) for kind in kinds}
    key = f"call_{next(_serial)}"
    setattr(CALLS, key, Call(function, arguments, classes, modules, weights, autocast))
    for module in modules:
        finalize(MODULES[module], vars(CALLS).pop, key, None)
    return key


@torch.compiler.assume_constant_result
def _outlined(key: str) -> tuple:
    call = getattr(CALLS, key)
    return call.outline, call.numbers


@torch.compiler.allow_in_graph
def _called(key: str, tensors: list, numbers: list, named: tuple, ends: list) -> tuple:
    call, signal = getattr(CALLS, key), tensors[0]
    if not call.results:
        _try_out(call, tensors[: len(tensors) - len(call.weights)], numbers)
    last = dict(zip(named, ends, strict=True)) or {next(iter(call.results)): signal.shape[-1]}
    sizes: list[int] = []
    for name, result in call.results.items():
        sizes += signal.shape[0], *result.shape[1:]
        sizes[-1] = last.get(name, sizes[-1])
    wanted = [torch.is_grad_enabled() and tensor.requires_grad for tensor in tensors]
    return _Opaque.apply(key, numbers, sizes, wanted, *tensors)


def _try_out(call: Call, tensors: list[Tensor], numbers: list) -> None:
    """Note the results for arguments of these sizes, and fix the sizes that they may depend on."""
    signal, *others = tensors
    with _unobserved([MODULES[module] for module in call.modules], signal.device):
        shape = [*map(_hint, signal.shape)]
        made = [torch.randn(shape, dtype=signal.dtype, device=signal.device)]
        for t in others:  # Ones are a valid cue, and whole numbers are lengths.
            value = 1 if t.is_floating_point() or t.is_complex() else shape[-1]
            made.append(torch.full([*map(_hint, t.shape)], value, dtype=t.dtype, device=t.device))
        made += (weight.detach() for weight in call.own_weights())
        call.outline, parts = call.run(made, [*map(_hint, numbers)], torch.is_grad_enabled())
    found = parts["tensor"]
    if any(tensor.requires_grad for tensor in found.values()):
        raise TypeError("with fullgraph=True, what a stage learns must be a parameter or a buffer")
    call.results = {name: TensorSpec((*t.shape,), t.dtype, t.device) for name, t in found.items()}
    call.numbers, call.made_of = (*parts["number"].items(),), (*parts["class"].values(),)

    in_blocks = any(name.endswith(".block") for name in parts["number"])  # of `Filters`
    whole = [in_blocks, *(t.is_complex() for t in others)]  # Steering vectors end with talkers.
    for tensor, to_the_end in zip(tensors, whole, strict=True):
        for size in tensor.shape[1 : None if to_the_end else -1]:
            guard_scalar(size)


def _hint(size: Any) -> Any:
    """Its value in the call that is being compiled, without fixing it."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


@contextmanager
def _unobserved(modules: list[nn.Module], device: torch.device) -> Iterator[None]:
    """Real work in the midst of compiling, which leaves buffers and random numbers as they were."""
    devices = [] if device.type == "cpu" else [device]
    with _disable_current_modes(), ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices, device_type=device.type))
        for module in modules:
            copies = {name: buffer.clone() for name, buffer in module.named_buffers()}
            stack.enter_context(_reparametrize_module(module, copies, True))
        if torch.compiler.is_compiling():
            torch._C._remove_obj_from_tls(torch.compiler._IS_COMPILING)
            stack.callback(torch._C._stash_obj_in_tls, torch.compiler._IS_COMPILING, True)
        yield


@torch.library.custom_op("torchbss::call", mutates_args=(), tags=TAGS)
def _forward(
    key: str, numbers: list[int], sizes: list[int], wanted: list[bool], tensors: list[Tensor]
) -> list[Tensor]:
    """The results and a ticket. What is kept is copied, since the compiler reuses memory."""
    call, training = getattr(CALLS, key), any(wanted)
    if training:
        pairs = zip(tensors, wanted, strict=True)
        tensors = [tensor.detach().clone().requires_grad_(flag) for tensor, flag in pairs]
    found = call.run(tensors, numbers, training)[1]["tensor"]
    shapes = {name: result.shape for name, result in call.shaped(sizes).items()}
    if (got := {name: (*tensor.shape,) for name, tensor in found.items()}) != shapes:
        raise RuntimeError(f"the call was compiled for results of shapes {shapes}, but gave {got}")
    ticket = torch.tensor([number := next(_serial)], device="cpu")
    if training:
        GRAPHS[number] = call, tensors, [*found.values()]
        finalize(ticket.untyped_storage(), GRAPHS.pop, number)
    return [*map(_copied, found.values()), ticket]


@_forward.register_fake
def _(key: str, numbers: list, sizes: list, wanted: list, tensors: list) -> list[Tensor]:
    ticket = TensorSpec((1,), torch.long, torch.device("cpu"))
    results = *getattr(CALLS, key).shaped(sizes).values(), ticket
    return [torch.empty(shape, dtype=dtype, device=device) for shape, dtype, device in results]


@torch.library.custom_op("torchbss::call_back", mutates_args=(), tags=TAGS)
def _backward(
    ticket: Tensor, used: list[bool], grads: list[Tensor], like: list[Tensor]
) -> list[Tensor]:
    """The gradients of the inputs that want one, from those of the results that were `used`."""
    if int(ticket) not in GRAPHS:
        raise RuntimeError("with fullgraph=True, hooks must not replace the tensors that are saved")
    call, tensors, results = GRAPHS[int(ticket)]
    inputs = [tensor for tensor in tensors if tensor.requires_grad]
    pairs = [p for p in zip(compress(results, used), grads, strict=True) if p[0].requires_grad]
    if not pairs:
        return [tensor.new_zeros(tensor.shape) for tensor in inputs]
    ys, dys = zip(*pairs, strict=True)
    with call.holding(tensors):  # Iterations may be run again.
        found = torch.autograd.grad(ys, inputs, dys, retain_graph=True, materialize_grads=True)
    return [*map(_copied, found)]


@_backward.register_fake
def _(ticket: Tensor, used: list, grads: list, like: list) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in like]


def _copied(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape).copy_(tensor.detach())


class _Opaque(Function):
    @staticmethod
    def forward(
        ctx: Any, key: str, numbers: list, sizes: list, wanted: list, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        *results, ticket = _forward(key, numbers, sizes, wanted, [*tensors])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(ticket, *compress(tensors, wanted))
        ctx.wanted = wanted
        return (*results,)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (ticket, *like), used = ctx.saved_tensors, [grad is not None for grad in grads]
        found = iter(_backward(ticket, used, [*compress(grads, used)], like))
        return *[None] * 4, *(next(found) if wanted else None for wanted in ctx.wanted)

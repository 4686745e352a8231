"""A function for one kind of arguments, with its kernel and those of its backward pass."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, lru_cache, partial
from itertools import compress, islice
from typing import Any

import torch
from torch import Tensor

from ..naming import name_of
from . import nodes
from .binding import Field
from .kernel import Kernel, Plan
from .sizes import Size
from .standins import Standin, standin

DTYPES = {torch.bool, torch.long, torch.float32, torch.double, torch.cfloat, torch.cdouble}

type Flags = tuple[bool, ...]


def kind_of(argument: Any) -> tuple:
    """What a trace takes for granted: a tensor's dtype and axes of size one, a number's type, or
    the value of anything else. Each comes after a class or None that tells the three apart.
    """
    if isinstance(argument, Tensor):
        return Tensor, argument.dtype, _units(argument.shape)
    return (Size, type(argument)) if type(argument) in (int, float) else (None, argument)


@lru_cache(maxsize=1024)
def _units(shape: torch.Size) -> Flags:
    return tuple(size == 1 for size in shape[1:])


class Trace:
    """The function is not run until a kernel has to be built."""

    def __init__(self, function: Callable, axes: Sequence[str], kinds: tuple) -> None:
        self.function, self.kinds, self.fields = function, kinds, list[Field]()
        self.constants = tuple(about[0] for kind, *about in kinds if kind is None)
        self._masks = [[each[0] is kind for each in kinds] for kind in (Tensor, Size, None)]
        for (_, dtype, units), names in compress(zip(kinds, axes, strict=False), self._masks[0]):
            pairs = zip(names.split(), units, strict=True)
            self.fields.append(Field(("batch", *("1" if one else n for n, one in pairs)), dtype))
        self.is_possible = DTYPES.issuperset(field.dtype for field in self.fields)
        self.forward = self._plan(lambda: Kernel(self.fields, sum(self._masks[1]), self.outputs))
        self.backward = cache(lambda *flags: self._plan(partial(self._backward, *flags), *flags))
        self.constant = cache(self._constant)

    def sorted_out(self, given: tuple) -> tuple[tuple, tuple, tuple]:
        """The tensors, the numbers and the constants."""
        if len(given) == len(self.fields):
            return given, (), ()
        a, b, c = self._masks
        return (*compress(given, a),), (*compress(given, b),), (*compress(given, c),)

    def arguments(self, tensors: Sequence, numbers: Sequence) -> list:
        """The inverse of `sorted_out`."""
        given = {Tensor: iter(tensors), Size: iter(numbers)}
        return [next(given[kind]) if kind else about[0] for kind, *about in self.kinds]

    @cached_property
    def inputs(self) -> list[Standin]:
        return [standin(k, *field) for k, field in enumerate(self.fields)]

    @cached_property
    def outputs(self) -> list[Standin]:
        types = (type for _, type in compress(self.kinds, self._masks[1]))
        numbers = [Size(f"number{k}", type) for k, type in enumerate(types)]
        found = self.function(*self.arguments(self.inputs, numbers))
        return [found] if isinstance(found, Standin) else [*found]

    def _plan(self, build: Callable[[], Kernel], *flags: Flags) -> Plan:
        return Plan(name_of((self.function, repr((self.kinds, self.fields)), flags)), build)

    def _causes(self, wanted: Flags) -> list[nodes.Node]:
        return [part for z in compress(self.inputs, wanted) for part in z.parts]

    def _constant(self, wanted: Flags) -> list[bool]:
        """For each output, whether it has no derivative by these inputs."""
        varying = {*nodes.varying((x for z in self.outputs for x in z.parts), self._causes(wanted))}
        return [varying.isdisjoint(z.parts) for z in self.outputs]

    def _backward(self, wanted: Flags, given: Flags) -> Kernel:
        """From the inputs and the gradients that are `given` to those that are `wanted`."""
        ends = [*compress(self.outputs, given)]
        fields = [*self.fields, *(Field(z.re.shape, z.dtype) for z in ends)]
        grads = [standin(k, *field) for k, field in enumerate(fields)][len(self.fields) :]
        pairs = (zip(z.parts, dz.parts, strict=True) for z, dz in zip(ends, grads, strict=True))
        found = iter(nodes.gradients([seed for p in pairs for seed in p], self._causes(wanted)))
        each = (islice(found, len(z.parts)) for z in compress(self.inputs, wanted))
        return Kernel(fields, sum(self._masks[1]), [Standin.of(*parts) for parts in each])

"""A stand-in for tensors that writes what is done to it into a `Graph`.

It has the part of torch's interface that steps use. Its axes are (batch, freq, ...), but the first
two have a size of one: an entry stands for every stream and bin.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from .graph import Graph, Value

Values: TypeAlias = NDArray[np.int64]
Operand: TypeAlias = "Symbols | float"


def _each(function: Callable[..., Value], *arrays: Values) -> Values:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), np.int64)


class Symbols:
    def __init__(self, graph: Graph, bins: int, re: Values, im: Values | None = None) -> None:
        self.graph, self.bins = graph, bins
        self.re, self.im = re, np.zeros_like(re) if im is None else im
        self.shape, self.ndim = re.shape, re.ndim

    def _new(self, re: Values, im: Values | None = None) -> "Symbols":
        return Symbols(self.graph, self.bins, re, im)

    def _both(self, function: Callable[..., Values], *others: Operand) -> "Symbols":
        """Apply a function to the real parts, and again to the imaginary parts."""
        every = [self, *map(self.new_tensor, others)]
        return self._new(function(*(z.re for z in every)), function(*(z.im for z in every)))

    def _real(self, kind: str, *others: Operand) -> "Symbols":
        every = [self, *map(self.new_tensor, others)]
        if any(z.im.any() for z in every):
            raise TypeError(f"{kind} takes real numbers")
        return self._new(_each(partial(self.graph.node, kind), *(z.re for z in every)))

    def new_tensor(self, data: Any) -> "Symbols":
        if isinstance(data, Symbols):
            return data
        return self._new(_each(self.graph.constant, np.asarray(data)))

    # Moving entries about

    def __getitem__(self, index: Any) -> "Symbols":
        return self._both(lambda part: part[index])

    @property
    def real(self) -> "Symbols":
        return self._new(self.re)

    @property
    def imag(self) -> "Symbols":
        return self._new(self.im)

    @property
    def mT(self) -> "Symbols":
        return self._both(lambda part: part.swapaxes(-1, -2))

    @property
    def mH(self) -> "Symbols":
        return self.mT.conj()

    def conj(self) -> "Symbols":
        return self._new(self.re, -self.im)

    def tril(self, diagonal: int = 0) -> "Symbols":
        return self._both(partial(np.tril, k=diagonal))

    def triu(self, diagonal: int = 0) -> "Symbols":
        return self._both(partial(np.triu, k=diagonal))

    def diagonal(self, dim1: int, dim2: int) -> "Symbols":
        return self._both(partial(np.diagonal, axis1=dim1, axis2=dim2))

    def diag_embed(self) -> "Symbols":
        return self._both(lambda part: part[..., None] * np.eye(part.shape[-1], dtype=int))

    # Arithmetic

    def __neg__(self) -> "Symbols":
        return self._both(np.negative)

    def __add__(self, other: Operand) -> "Symbols":
        return self._both(partial(_each, self.graph.add), other)

    def __sub__(self, other: Operand) -> "Symbols":
        return self + -other

    def __rsub__(self, other: float) -> "Symbols":
        return -self + other

    def _products(self, other: Operand) -> tuple["Symbols", "Symbols"]:
        """The two terms of a complex product. Added to a sum in turn, each is one instruction."""
        z, times = self.new_tensor(other), partial(_each, self.graph.multiply)
        first = z._both(partial(times, self.re))
        return first, self._new(-z.im, z.re)._both(partial(times, self.im))

    def __mul__(self, other: Operand) -> "Symbols":
        return Symbols.__add__(*self._products(other))

    def __matmul__(self, other: "Symbols") -> "Symbols":
        pairs = ((self[..., k, None], other[..., k, None, :]) for k in range(self.shape[-1]))
        return reduce(Symbols.__add__, (term for a, b in pairs for term in a._products(b)))

    def __truediv__(self, other: Operand) -> "Symbols":
        return self * other**-1

    def __rtruediv__(self, other: float) -> "Symbols":
        return self**-1 * other

    def __pow__(self, exponent: Operand) -> "Symbols":
        if exponent == 2:
            return self * self
        if exponent in (-1, -0.5):
            return self._real("reciprocal" if exponent == -1 else "rsqrt")
        return (self._real("log") * exponent)._real("exp")

    __radd__, __rmul__ = __add__, __mul__

    def abs(self) -> "Symbols":
        square = (self * self.conj()).real
        return square * _where(square > 0, square, 1).rsqrt()

    def rsqrt(self) -> "Symbols":
        return self**-0.5

    def sum(self, dim: int | tuple[int, ...], keepdim: bool = False) -> "Symbols":
        if isinstance(dim, tuple):
            inner_first = sorted((axis % self.ndim for axis in dim), reverse=True)
            return reduce(lambda total, axis: total.sum(axis, keepdim), inner_first, self)
        if dim == 1:
            total = self._both(partial(_each, self.graph.pool))
        else:
            before = (slice(None),) * (dim % self.ndim)
            entries = (self[(*before, slice(k, k + 1))] for k in range(self.shape[dim]))
            total = reduce(Symbols.__add__, entries)
        return total if keepdim else total._both(partial(np.squeeze, axis=dim))

    def mean(self, dim: int, keepdim: bool = False) -> "Symbols":
        return self.sum(dim, keepdim) / (self.bins if dim == 1 else self.shape[dim])

    # Conditions, which are zero or one

    def __gt__(self, other: Operand) -> "Symbols":
        return self._real("greater", other)

    def __lt__(self, other: Operand) -> "Symbols":
        return self.new_tensor(other) > self

    def __invert__(self) -> "Symbols":
        return 1 - self

    __and__ = __mul__

    def clamp_min(self, least: Operand) -> "Symbols":
        return _where(self < least, least, self)

    def clamp_max(self, most: Operand) -> "Symbols":
        return _where(self > most, most, self)

    @classmethod
    def __torch_function__(
        cls, function: Callable, _: Any, args: tuple = (), kwargs: dict | None = None
    ) -> "Symbols":
        return _FUNCTIONS.get(function, lambda *_, **__: NotImplemented)(*args, **kwargs or {})


def _where(condition: Symbols, a: Operand, b: Operand) -> Symbols:
    return condition.new_tensor(a)._both(partial(_each, condition.graph.where, condition.re), b)


def _cat(parts: Sequence[Symbols], dim: int) -> Symbols:
    return parts[0]._both(lambda *arrays: np.concatenate(arrays, dim), *parts[1:])


_FUNCTIONS: dict[Callable, Callable[..., Symbols]] = {
    torch.where: _where,
    torch.cat: _cat,
    torch.ones_like: lambda like: like.new_tensor(np.ones(like.shape)),
    torch.complex: lambda re, im: re._new(re.re, im.re),
}

"""A stand-in for tensors that writes what is done to it into a `Graph`.

It has a part of torch's interface. On finite numbers each operation gives torch's result, or else
raises, so that the function can run as torch instead. One entry stands for every item and bin, so
nothing may tell items or bins apart, and the only link between bins is a sum over them.
"""

from collections.abc import Callable, Sequence
from functools import partial, partialmethod, reduce
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray

from .graph import Graph, Value

type Values = NDArray[np.int64]
type Operand = Symbols | complex

# The sizes of the batch and freq axes. No other axis has them, so they show where those two go.
WHOLE = BATCH, FREQ = 1_000_003, 1_000_033
BOOL, INT, REAL, COMPLEX = range(4)  # in torch's order of promotion


def decline(what: object = "this operation", *_: object, **__: object) -> NoReturn:
    raise NotImplementedError(f"{what} cannot be traced")


class Unknown:
    """The size of an axis that one kernel serves at any size."""

    __eq__ = __bool__ = partial(decline, "the size of the batch or freq axis")


def _each(function: Callable[..., Value], *arrays: Values) -> Values:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), np.int64)


class Symbols:
    """`re` and `im` have the shape `size`, with ones for BATCH and FREQ."""

    def __init__(
        self, graph: Graph, bins: int, size: tuple, kind: int, re: Values, im: Any = None
    ) -> None:
        if re.shape != tuple(1 if n in WHOLE else n for n in size):
            decline("a part of the batch or freq axis")
        if max(map(size.count, WHOLE)) > 1:
            decline("pairing items or bins with each other")
        self._graph, self._bins, self._size, self._kind, self.ndim = (
            graph,
            bins,
            size,
            kind,
            re.ndim,
        )
        self._re, self._im = re, np.zeros_like(re) if im is None else im

    @property
    def shape(self) -> tuple:
        known = {BATCH: Unknown(), FREQ: self._bins}
        return tuple(known.get(n, n) for n in self._size)

    def parts(self, size: tuple, is_complex: bool) -> list[Values]:
        """The real and perhaps the imaginary part of a result, which must be of this form."""
        if (self._size, self._kind) != (size, COMPLEX if is_complex else REAL):
            decline("a result of another shape or type")
        return [self._re, self._im][: 1 + is_complex]

    def _new(self, re: Values, im: Any = None, size: Any = None, kind: Any = None) -> "Symbols":
        size, kind = self._size if size is None else size, self._kind if kind is None else kind
        return Symbols(self._graph, self._bins, size, kind, re, im)

    def _as(self, kind: int) -> "Symbols":
        return self._new(self._re, self._im, kind=kind)

    def _constant(self, data: Any) -> "Symbols":
        if isinstance(data, torch.Tensor) or np.isnan(data := np.asarray(data)).any():
            decline("a tensor from outside, or NaN,")
        re, im = (_each(self._graph.constant, part * 1.0) for part in (data.real, data.imag))
        return self._new(re, im, data.shape, "bifc".index(data.dtype.kind))

    def _operand(self, other: Operand) -> "Symbols":
        return other if isinstance(other, Symbols) else self._constant(other)

    def _both(self, function: Callable[..., Value], *others: Operand) -> "Symbols":
        """Apply a function to the real parts entry by entry, and again to the imaginary parts."""
        every = [self, *map(self._operand, others)]
        re, im = (_each(function, *(getattr(z, part) for z in every)) for part in ("_re", "_im"))
        size = np.broadcast_shapes(*(z._size for z in every))
        return self._new(re, im, size, max(z._kind for z in every))

    def _node(self, name: str, *others: Operand) -> "Symbols":
        every = [self, *map(self._operand, others)]
        if any(z._kind == COMPLEX for z in every):
            decline(f"{name} of a complex number")
        re = _each(partial(self._graph.node, name), *(z._re for z in every))
        size = np.broadcast_shapes(*(z._size for z in every))
        return self._new(re, None, size, BOOL if name == "greater" else REAL)

    def new_tensor(self, data: Any) -> "Symbols":
        return self._constant(data)._as(self._kind if self._kind >= REAL else decline())

    def new_ones(self, size: int | tuple) -> "Symbols":
        return self._constant(np.ones(size))._as(self._kind)

    # Moving entries about

    def _view(self, function: Callable[[Any], Any]) -> "Symbols":
        size = function(np.broadcast_to(False, self._size)).shape
        if any(n in self._size and n not in size for n in WHOLE):
            decline("a part of the batch or freq axis")
        return self._new(np.asarray(function(self._re)), np.asarray(function(self._im)), size)

    def _in_matrices(self, function: Callable[[Values], Values], axes: int = 2) -> "Symbols":
        """Apply a function that reads the last axes only."""
        if {*self._size[-axes:]} & {*WHOLE}:
            decline("a matrix along the batch or freq axis")
        re, im, outer = function(self._re), function(self._im), self._size[:-axes]
        return self._new(re, im, outer + re.shape[len(outer) :])

    def __getitem__(self, index: Any) -> "Symbols":
        parts = index if isinstance(index, tuple) else (index,)
        if not {*map(type, parts)} <= {int, slice, type(None), type(...)}:
            decline("an index other than a number or a slice")
        return self._view(lambda part: part[index])

    @property
    def real(self) -> "Symbols":
        return self._new(self._re, kind=min(self._kind, REAL))

    @property
    def imag(self) -> "Symbols":
        return self._new(self._im, kind=REAL)

    @property
    def mT(self) -> "Symbols":
        return self._view(lambda part: part.swapaxes(-1, -2))

    @property
    def mH(self) -> "Symbols":
        return self.mT.conj()

    def conj(self) -> "Symbols":
        return self._new(self._re, -self._im)

    def tril(self, diagonal: int = 0) -> "Symbols":
        return self._in_matrices(partial(np.tril, k=diagonal))

    def triu(self, diagonal: int = 0) -> "Symbols":
        return self._in_matrices(partial(np.triu, k=diagonal))

    def diagonal(self, offset: int = 0, dim1: int = 0, dim2: int = 1) -> "Symbols":
        return self._view(partial(np.diagonal, offset=offset, axis1=dim1, axis2=dim2))

    def diag_embed(self) -> "Symbols":
        return self._in_matrices(lambda p: p[..., None] * np.eye(p.shape[-1], dtype=int), axes=1)

    # Arithmetic

    def __neg__(self) -> "Symbols":
        return self._new(-self._re, -self._im)

    def __add__(self, other: Operand) -> "Symbols":
        total = self._both(self._graph.add, other)
        return total > 0 if total._kind == BOOL else total

    def __sub__(self, other: Operand) -> "Symbols":
        return self + -other

    def __rsub__(self, other: complex) -> "Symbols":
        return -self + other

    def _products(self, other: Operand) -> tuple["Symbols", "Symbols"]:
        """The two terms of a complex product. Added to a sum in turn, each is one instruction."""
        z, times = self._operand(other), self._graph.multiply
        re, im = self._new(self._re, self._re), self._new(self._im, self._im)
        return re._both(times, z), im._both(times, z._new(-z._im, z._re))

    def __mul__(self, other: Operand) -> "Symbols":
        first, second = self._products(other)
        return first._both(self._graph.add, second)

    def __matmul__(self, other: "Symbols") -> "Symbols":
        if min(self.ndim, other.ndim) < 2 or self._size[-1] != other._size[-2]:
            decline("this matrix product")
        pairs = ((self[..., k, None], other[..., k, None, :]) for k in range(self._size[-1]))
        return reduce(Symbols.__add__, (term for a, b in pairs for term in a._products(b)))

    def __truediv__(self, other: Operand) -> "Symbols":
        return self * (other.reciprocal() if isinstance(other, Symbols) else 1 / other)

    def __rtruediv__(self, other: complex) -> "Symbols":
        return self.reciprocal() * other

    def __pow__(self, exponent: float) -> "Symbols":
        if exponent == -0.5:
            return self.rsqrt()
        if not exponent % 1:
            base = self.reciprocal() if exponent < 0 else self
            one = _ones_like(self * exponent)
            return reduce(Symbols.__mul__, [base] * abs(int(exponent)), one)
        if exponent < 1:
            return (self.log() * exponent).exp()
        return _where(self == 0, 0, (_where(self == 0, 1, self).log() * exponent).exp())

    __radd__, __rmul__, pow = __add__, __mul__, __pow__
    reciprocal, rsqrt = partialmethod(_node, "reciprocal"), partialmethod(_node, "rsqrt")
    exp, log = partialmethod(_node, "exp"), partialmethod(_node, "log")

    def sqrt(self) -> "Symbols":
        return self.rsqrt().reciprocal()

    def square(self) -> "Symbols":
        return self**2

    def abs(self) -> "Symbols":
        if self._kind < COMPLEX:
            return self * _where(self < 0, -1, self > 0)
        size = self.real.abs() + self.imag.abs()  # Its square may be out of range.
        z = self / _where(size > 0, size, 1)
        square = (z * z.conj()).real
        return size * square * _where(square > 0, square, 1).rsqrt()

    def sum(self, dim: int | Sequence[int], keepdim: bool = False) -> "Symbols":
        total = self._as(max(self._kind, INT))
        for axis in self._axes(dim):
            before, after = total._size[:axis], total._size[axis + 1 :]
            if total._size[axis] == FREQ:
                pooled = total._both(self._graph.pool)
                total = total._new(pooled._re, pooled._im, (*before, 1, *after))
            else:
                leading = (slice(None),) * axis
                terms = (total[(*leading, slice(k, k + 1))] for k in range(total._size[axis]))
                total = reduce(Symbols.__add__, terms)
            total = total if keepdim else total[(*(slice(None),) * axis, 0)]
        return total

    def mean(self, dim: int | Sequence[int], keepdim: bool = False) -> "Symbols":
        return self.sum(dim, keepdim) / np.prod([self.shape[axis] for axis in self._axes(dim)])

    def _axes(self, dim: int | Sequence[int]) -> list[int]:
        axes = [range(self.ndim)[axis] for axis in np.atleast_1d(dim)]
        return sorted(axes, reverse=True) or decline("a sum over all axes")

    # Conditions, which are zero or one

    __gt__ = partialmethod(_node, "greater")

    def __lt__(self, other: Operand) -> "Symbols":
        return self._operand(other) > self

    def __ge__(self, other: Operand) -> "Symbols":
        neither_is_nan = [(z > -1) | (z < 1) for z in (self, self._operand(other))]
        return ~(self < other) & neither_is_nan[0] & neither_is_nan[1]

    def __le__(self, other: Operand) -> "Symbols":
        return self._operand(other) >= self

    def __eq__(self, other: Any) -> Any:
        return (self >= other) & (self <= other)

    def __ne__(self, other: Any) -> Any:
        return ~(self == other)

    def __invert__(self) -> "Symbols":
        return (1 - _condition(self))._as(BOOL)

    def __and__(self, other: Operand) -> "Symbols":
        return _condition(self * other)

    def __or__(self, other: Operand) -> "Symbols":
        return _condition(self + other)

    def clamp_min(self, least: Operand) -> "Symbols":
        return _where(self < least, least, self)

    def clamp_max(self, most: Operand) -> "Symbols":
        return _where(self > most, most, self)

    # Python would otherwise make up a meaning for these.
    __bool__ = partial(decline, "a branch on data")
    __iadd__ = __isub__ = __imul__ = __itruediv__ = partial(decline, "a change in place")
    __ipow__ = __iand__ = __ior__ = __imatmul__ = __iadd__
    __iter__, __array_ufunc__ = partial(decline, "a loop over a tensor"), None

    def __getattr__(self, name: str) -> Any:
        decline(f"`{name}`")

    @classmethod
    def __torch_function__(
        cls, function: Callable, _: Any, args: tuple = (), kwargs: dict | None = None
    ) -> "Symbols":
        name = function.__name__
        if function is not getattr(torch, name, None):
            decline(f"`{name}`")
        return (_FUNCTIONS.get(name) or getattr(cls, name))(*args, **kwargs or {})


def _condition(z: Symbols) -> Symbols:
    return z if z._kind == BOOL else decline("logic on numbers")


def _where(condition: Symbols, a: Operand, b: Operand) -> Symbols:
    twice = _condition(condition)._new(condition._re, condition._re)
    return twice._both(condition._graph.where, a, b)


def _ones_like(like: Symbols) -> Symbols:
    return like._new(np.full_like(like._re, like._graph.one))


def _cat(parts: Sequence[Symbols], dim: int = 0) -> Symbols:
    size, kind = [*parts[0]._size], max(z._kind for z in parts)
    size[dim] = sum(z._size[dim] for z in parts)
    if len({(*np.delete(z._size, dim),) for z in parts}) > 1:
        decline("joining tensors of different shapes")
    re, im = (np.concatenate([getattr(z, p) for z in parts], dim) for p in ("_re", "_im"))
    return parts[0]._new(re, im, tuple(size), kind)


_FUNCTIONS: dict[str, Callable[..., Symbols]] = {
    "where": _where,
    "cat": _cat,
    "ones_like": _ones_like,
    "complex": lambda re, im: re + im * 1j,
}

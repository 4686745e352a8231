"""Stand-ins for tensors, which write what is done to them as `Node`s.

They have a part of torch's interface, and raise for the rest.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, partialmethod, reduce
from itertools import chain
from typing import Any

import torch

from ..._util import axes
from . import nodes
from .nodes import Node, Shape, apply, arrange, cast, number
from .sizes import KINDS, Size, number_kind, refuse

type Operand = Standin | Size | float
type Axes = int | Sequence[int]

DEFAULTS = torch.bool, torch.long, torch.float32  # for the `KINDS` of number


def _promoted(*operands: Operand) -> list["Standin"]:
    """All with the dtype that torch would give their sum. A real one gets no imaginary part."""
    dtypes = (z.dtype for z in operands if isinstance(z, Standin))
    dtype = reduce(torch.promote_types, dtypes, torch.bool)
    kind = max(
        (KINDS.index(number_kind(z)) for z in operands if not isinstance(z, Standin)), default=0
    )
    if not (dtype.is_floating_point or dtype.is_complex):
        dtype = torch.promote_types(dtype, DEFAULTS[kind])
    given = (z if isinstance(z, Standin) else Standin(number(z, dtype.to_real())) for z in operands)
    return [z.to(dtype) for z in given]


class Standin:
    """A complex one lacks `im` if that is zero."""

    def __init__(self, re: Node, im: Node | None = None, is_complex: bool = False) -> None:
        shape = nodes.broadcast(re.shape, (im or re).shape)
        self.re, self.im = nodes.expand(re, shape), im and nodes.expand(im, shape)
        self.dtype = re.dtype.to_complex() if im or is_complex else re.dtype
        self.shape: Any = tuple(int(size) if size.isdigit() else Size(size) for size in shape)
        self.ndim = len(shape)
        self.pieces: tuple[int, Sequence[Standin]] = 0, [self]  # an axis, and what was joined on it

    @classmethod
    def of(cls, *parts: Node) -> "Standin":
        return cls(parts[0], parts[1] if len(parts) > 1 else None)

    @property
    def parts(self) -> list[Node]:
        return [self.re, self.imag.re] if self.is_complex() else [self.re]

    def _each(self, function: Callable[..., Node], *arguments: Any) -> "Standin":
        """Do the same to the real and the imaginary part."""
        re, im = (part and function(part, *arguments) for part in (self.re, self.im))
        return Standin(re, im, self.is_complex())  # type: ignore[arg-type]

    def _of_reals(self, kind: str, *others: Operand) -> "Standin":
        every = _promoted(self, *others)
        if every[0].is_complex():
            refuse(f"take the {kind} of complex numbers")
        return Standin(apply(kind, *(z.re for z in every)))

    # Types and constants

    def is_complex(self) -> bool:
        return self.dtype.is_complex

    def to(self, dtype: torch.dtype) -> "Standin":
        im = self.im if dtype.is_complex else None
        return Standin(
            cast(self.re, dtype.to_real()), im and cast(im, dtype.to_real()), dtype.is_complex
        )

    def long(self) -> "Standin":
        return self.to(torch.long)

    def _inexact(self) -> "Standin":
        return _promoted(self, 0.0)[0]

    def detach(self) -> "Standin":
        return self._each(lambda x: nodes.node("detach", (x,), x.shape, x.dtype))

    def new_full(self, size: Any, value: Any) -> "Standin":
        shape = tuple(map(str, size if isinstance(size, tuple) else [size]))
        return Standin(nodes.expand(number(value, self.re.dtype), shape)).to(self.dtype)

    new_zeros, new_ones = partialmethod(new_full, value=0), partialmethod(new_full, value=1)

    @property
    def real(self) -> "Standin":
        return Standin(self.re)

    @property
    def imag(self) -> "Standin":
        return Standin(self.im) if self.im else self.real.new_zeros(self.shape)

    def conj(self) -> "Standin":
        return Standin(self.re, self.im and apply("negate", self.im), self.is_complex())

    # Moving entries about

    def _axis(self, dim: int) -> int:
        return range(self.ndim)[dim]

    def _taking(self, sources: Sequence[int | None]) -> "Standin":
        """With these of its axes, and a new one for each None. The others must have one entry."""
        shape = tuple("1" if k is None else self.re.shape[k] for k in sources)
        moves = [sources.index(k) if k in sources else None for k in range(self.ndim)]
        return self._each(arrange, moves, shape)

    def transpose(self, first: int, second: int) -> "Standin":
        order = [*range(self.ndim)]
        order[first], order[second] = order[second], order[first]
        return self._taking(order)

    @property
    def mT(self) -> "Standin":
        return self.transpose(-1, -2)

    @property
    def mH(self) -> "Standin":
        return self.mT.conj()

    def narrow(self, dim: int, start: Any, size: Any, step: int = 1) -> "Standin":
        return self._each(nodes.sliced, self._axis(dim), str(start), str(size), step)

    def __getitem__(self, index: Any) -> "Standin":
        """By None, `...`, a whole number, `:` or `::step`. A range needs `narrow`."""
        parts = [*index] if isinstance(index, tuple) else [index]
        parts += [] if any(part is ... for part in parts) else [...]
        rest = [slice(None)] * (self.ndim + 1 - sum(part is not None for part in parts))
        z, sources, count = self, list[int | None](), iter(range(self.ndim))
        for part in chain.from_iterable(rest if each is ... else [each] for each in parts):
            if part is None:
                sources.append(None)
            elif not isinstance(part, slice):
                k = next(count)
                z = z.narrow(
                    k, part if isinstance(part, Size) or part >= 0 else z.shape[k] + part, 1
                )
            elif part.start is None and part.stop is None:
                sources.append(k := next(count))
                if step := part.step:
                    z = z.narrow(k, 0, (z.shape[k] + (step - 1)) // step, step)
            else:
                refuse("take a range but by `narrow`")
        return z._taking(sources)

    def expand_as(self, other: "Standin") -> "Standin":
        return self._each(nodes.expand, other.re.shape)

    def diagonal(self, dim1: int, dim2: int) -> "Standin":
        pair = self._axis(dim1), self._axis(dim2)
        order = [*(k for k in range(self.ndim) if k not in pair), pair[0]]
        moves = [order.index(pair[0] if k in pair else k) for k in range(self.ndim)]
        return self._each(arrange, moves, tuple(self.re.shape[k] for k in order))

    def diag_embed(self) -> "Standin":
        return where((at := axes.positions(self, -1))[:, None] == at, self[..., None], 0)

    def tril(self, diagonal: int = 0) -> "Standin":
        return where(axes.positions(self, -1) <= axes.positions(self, -2) + diagonal, self, 0)

    def triu(self, diagonal: int = 0) -> "Standin":
        return self.mT.tril(-diagonal).mT

    def gather(self, dim: int, index: "Standin") -> "Standin":
        """As a sum with one term that is not zero, so no address depends on data."""
        own, axis = [*range(self.ndim)], self._axis(dim)
        choices = self._taking([*own[:axis], None, *own[axis + 1 :], axis])
        return where(index[..., None] == axes.positions(choices, -1), choices, 0).sum(-1)

    # Arithmetic

    def __neg__(self) -> "Standin":
        return self._each(partial(apply, "negate"))

    def _sum(self, kind: str, other: Operand) -> "Standin":
        a, b = _promoted(self, other)
        im = apply(kind, a.imag.re, b.im) if b.im else a.im
        return Standin(apply(kind, a.re, b.re), im, a.is_complex())

    __add__ = __radd__ = partialmethod(_sum, "add")
    __sub__ = partialmethod(_sum, "subtract")

    def __rsub__(self, other: Operand) -> "Standin":
        return _promoted(other, self)[0] - self

    def __mul__(self, other: Operand) -> "Standin":
        a, b = _promoted(self, other)
        if a.im and b.im:
            re, im = a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real
            return Standin(re.re, im.re)
        a, b = (b, a) if b.im else (a, b)
        return a._each(partial(apply, "and" if a.dtype == torch.bool else "multiply", b.re))

    __rmul__ = __mul__

    def __truediv__(self, other: Operand) -> "Standin":
        a, b = (z._inexact() for z in _promoted(self, other))
        if b.im:
            refuse("divide by a complex number")
        return a._each(lambda part: apply("divide", part, b.re))

    def __rtruediv__(self, other: Operand) -> "Standin":
        return _promoted(other, self)[0] / self

    def __floordiv__(self, other: Operand) -> "Standin":
        return (self.to(torch.double) / other)._of_reals("floor").to(self.dtype)

    def __pow__(self, exponent: Operand) -> "Standin":
        """Unless the exponent is 2, the base must be positive."""
        is_square = isinstance(exponent, int) and exponent == 2
        return self.square() if is_square else (self.log() * exponent).exp()

    def __matmul__(self, other: "Standin") -> "Standin":
        return (self[..., None, :] * other.mT[..., None, :, :]).sum(-1)

    def _function(self, kind: str) -> "Standin":
        return self._inexact()._of_reals(kind)

    sqrt, exp = partialmethod(_function, "sqrt"), partialmethod(_function, "exp")
    log = partialmethod(_function, "log")

    def square(self) -> "Standin":
        return self * self

    def reciprocal(self) -> "Standin":
        return 1 / self

    def rsqrt(self) -> "Standin":
        return 1 / self.sqrt()

    def log10(self) -> "Standin":
        return self.log() * (1 / math.log(10))

    def sigmoid(self) -> "Standin":
        """An infinite term would make the derivative NaN."""
        return 1 / (1 + (-self).clamp_max(math.log(torch.finfo(self.dtype).max) - 1).exp())

    def tanh(self) -> "Standin":
        return 2 * (2 * self).sigmoid() - 1

    def abs(self) -> "Standin":
        if self.is_complex():
            size = self.real.abs() + self.imag.abs()  # Its square may be out of range.
            z = self / where(size > 0, size, 1)
            return size * where(size > 0, (z * z.conj()).real, 1).sqrt()
        return where(self < 0, -self, where(self == 0, 0, self))

    # Conditions

    __lt__, __le__ = partialmethod(_of_reals, "less"), partialmethod(_of_reals, "at_most")
    __and__ = __rand__ = partialmethod(_of_reals, "and")
    __or__ = __ror__ = partialmethod(_of_reals, "or")
    __xor__ = __rxor__ = partialmethod(_of_reals, "xor")
    __invert__ = partialmethod(_of_reals, "not")

    def __gt__(self, other: Operand) -> "Standin":
        return operator.lt(*_promoted(other, self))

    def __ge__(self, other: Operand) -> "Standin":
        return operator.le(*_promoted(other, self))

    def __eq__(self, other: Any) -> Any:
        a, b = _promoted(self, other)
        same = a.real._of_reals("equal", b.real)
        return same & (a.imag == b.imag) if a.im or b.im else same

    def __ne__(self, other: Any) -> Any:
        return ~(self == other)

    def isnan(self) -> "Standin":
        return self != self

    def isfinite(self) -> "Standin":
        return self - self == 0

    def masked_fill(self, mask: "Standin", value: Operand) -> "Standin":
        return where(mask, value, self)

    def clamp_min(self, least: Operand) -> "Standin":
        return where(self < least, least, self)

    def clamp_max(self, most: Operand) -> "Standin":
        return where(self > most, most, self)

    def clamp(self, least: Operand, most: Operand) -> "Standin":
        return self.clamp_min(least).clamp_max(most)

    # Reductions

    def _axes(self, dim: Axes) -> list[int]:
        """Short ones first, so that every step has a long one for its vectors."""
        found = map(self._axis, [dim] if isinstance(dim, int) else dim)
        return sorted(found, key=lambda axis: nodes.length_rank(self.re.shape[axis]))

    def _reduced(self, kind: str, dim: Axes, keepdim: bool = False) -> "Standin":
        z, gone = _promoted(self, 0)[0], self._axes(dim)
        for axis in gone:
            z = z._each(partial(nodes.reduced, kind), axis)
        return z if keepdim else z._taking([k for k in range(self.ndim) if k not in gone])

    sum, amax = partialmethod(_reduced, "sum"), partialmethod(_reduced, "max")

    def amin(self, dim: Axes, keepdim: bool = False) -> "Standin":
        return -(-self).amax(dim, keepdim)

    def mean(self, dim: Axes, keepdim: bool = False) -> "Standin":
        return self.sum(dim, keepdim) / math.prod(self.shape[axis] for axis in self._axes(dim))

    def any(self, dim: Axes, keepdim: bool = False) -> "Standin":
        return self.to(torch.bool).to(torch.float32).sum(dim, keepdim) > 0

    def all(self, dim: Axes, keepdim: bool = False) -> "Standin":
        return ~(~self.to(torch.bool)).any(dim, keepdim)

    def argmax(self, dim: int, keepdim: bool = False) -> "Standin":
        last = self.shape[dim] - 1
        return where(self == self.amax(dim, True), axes.positions(self, dim), last).amin(
            dim, keepdim
        )

    # Python would otherwise make up a meaning for these.
    __bool__ = partial(refuse, "branch on data")
    __iter__ = partial(refuse, "loop over a tensor")
    __iadd__ = __isub__ = __imul__ = __itruediv__ = partial(refuse, "change a tensor in place")
    __iand__ = __ior__ = __ixor__ = __iadd__

    @classmethod
    def __torch_function__(
        cls, function: Callable, _: Any, args: tuple = (), kwargs: dict | None = None
    ) -> "Standin":
        if function not in FUNCTIONS:
            refuse(f"call {function.__name__}")
        return FUNCTIONS[function](*args, **kwargs or {})


def where(condition: Standin, first: Operand, second: Operand) -> Standin:
    a, b = _promoted(first, second)
    im = apply("where", condition.re, a.imag.re, b.imag.re) if a.im or b.im else None
    return Standin(apply("where", condition.re, a.re, b.re), im, a.is_complex())


def _cat(parts: Sequence[Standin], dim: int) -> Standin:
    def both(a: Standin, b: Standin) -> Standin:
        size = a.shape[dim] + b.shape[dim]
        start, end = a.narrow(dim, 0, size), b.narrow(dim, -a.shape[dim], size)
        return where(axes.positions(start, dim) < a.shape[dim], start, end)

    whole = reduce(both, parts)
    whole.pieces = whole._axis(dim), [part.to(whole.dtype) for part in parts]
    return whole


def _stack(parts: Sequence[Standin], dim: int) -> Standin:
    return _cat([part[(*[slice(None)] * (dim % (part.ndim + 1)), None)] for part in parts], dim)


FUNCTIONS: dict[Callable, Callable] = {
    torch.where: where,
    torch.cat: _cat,
    torch.stack: _stack,
    torch.complex: lambda re, im: Standin(re.re, im.re),
    torch.minimum: lambda a, b: where((a < b) | a.isnan(), a, b),
    torch.maximum: lambda a, b: where((a > b) | a.isnan(), a, b),
    torch.addcmul: lambda a, b, c, value=1: a + value * b * c,
    torch.zeros_like: lambda z: z.new_zeros(z.shape),
    torch.ones_like: lambda z: z.new_ones(z.shape),
}


def standin(tensor: int, shape: Shape, dtype: torch.dtype) -> Standin:
    """For an input of a kernel."""
    each = ((tensor, part) for part in range(1 + dtype.is_complex))
    return Standin.of(*(nodes.node("input", (), shape, dtype.to_real(), detail) for detail in each))


@axes.indices.register
def _(like: Standin, size: Any) -> Standin:
    return Standin(nodes.position((str(size),), 0))


@axes.window.register
def _(values: Standin, dim: int, start: Any, size: Any) -> Standin:
    return values._each(nodes.window, values._axis(dim), str(start), str(size))


@axes.perceptron.register
def _(values: Standin, *layers: tuple[Standin, Standin]) -> Standin:
    """Spelt out, so that what lies between the layers stays in registers."""
    x, spread = values.pieces[1], [None] * (values.ndim - 1)
    for k, (weight, bias) in enumerate(layers):
        x = [part.clamp_min(0) for part in x] if k else x
        x = [
            sum(
                (weight[:, row, n, *spread] * part for n, part in enumerate(x)),
                bias[:, row, *spread],
            )
            for row in range(weight.shape[1])
        ]
    return _cat(x, 1)


@axes.ranked.register
def _(values: Standin, dim: int, rank: Any) -> Standin:
    """A long axis is searched. On a short one, each value is compared with all."""
    values, axis = where(values.isnan(), math.inf, values), values._axis(dim)
    lengths = [nodes.length_rank(size) for size in values.re.shape]
    if lengths[axis] == sum(lengths) > 0:
        rank = rank.re if isinstance(rank, Standin) else number(rank, torch.long)
        return Standin(nodes.reduced("ranked", nodes.stored(values.re), axis, rank))
    under = (values[..., None].transpose(axis, -1) <= values[..., None]).sum(-1)
    return where(under > rank, values, math.inf).amin(axis, keepdim=True)

"""Tensors as slots: rows of real numbers with one entry per bin."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, compress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .graph import Graph, Value
from .symbols import BATCH, COMPLEX, FREQ, REAL, Symbols

ALIGNMENT = 16  # floats in a cache line


def row_length(bins: int, backend: str = "numba") -> int:
    """On a CPU an odd number of cache lines, so that rows do not compete for the same sets."""
    return (-(-bins // ALIGNMENT) | 1) * ALIGNMENT if backend == "numba" else bins


class Field(NamedTuple):
    shape: tuple[int, ...]  # after (batch, freq)
    is_complex: bool
    shared: bool = False  # whether one value serves all bins

    @classmethod
    def of(cls, tensor: Tensor, bins: int) -> "Field":
        return cls(tuple(map(int, tensor.shape[2:])), tensor.is_complex(), tensor.shape[1] < bins)

    @property
    def dtype(self) -> torch.dtype:
        return torch.complex64 if self.is_complex else torch.float32

    @property
    def width(self) -> int:
        """The number of slots."""
        return math.prod(self.real_shape)

    @property
    def real_shape(self) -> tuple[int, ...]:
        return (*self.shape, 2) if self.is_complex else self.shape


class Layout:
    """Tensors (batch, freq, ...) one after the other in a float32 buffer (batch, slot, bin)."""

    def __init__(self, fields: Sequence[Field], bins: int, backend: str = "numba") -> None:
        self.fields, self.bins, self.row = fields, bins, row_length(bins, backend)
        shapes = [field.real_shape for field in fields]
        *self._firsts, self.slots = accumulate(map(math.prod, shapes), initial=0)
        self._views = [
            (
                (bins, *shape),
                (1, *(self.row * math.prod(shape[k + 1 :]) for k in range(len(shape)))),
                first * self.row,
            )
            for shape, first in zip(shapes, self._firsts, strict=True)
        ]

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        """The tensors may have batch and freq axes of one, except the first."""
        batch = len(tensors[0])
        reals = (torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in tensors)
        if self.row == self.bins:  # It takes one launch on a GPU.
            return torch.cat([t.flatten(2).expand(batch, self.bins, -1).mT for t in reals], 1)
        buffer = tensors[0].new_empty(batch, self.slots, self.row, dtype=torch.float32)
        buffer[..., self.bins :] = 0
        for view, values in zip(self._split(buffer), reals, strict=True):
            view.copy_(values)
        return buffer

    def unpack(self, buffer: Tensor) -> Iterator[Tensor]:
        for values, field in zip(self._split(buffer), self.fields, strict=True):
            if not field.is_complex:
                yield values
            elif self.row == self.bins:  # Contiguous, so that `pack` can flatten it as it is.
                out = values.new_empty(values.shape[:-1], dtype=field.dtype)
                yield torch.complex(*values.unbind(-1), out=out)
            else:
                yield torch.complex(*values.unbind(-1))

    def samples(self) -> list[Tensor]:
        """One bin of each tensor, from which a function can tell the shapes of its results."""
        return [torch.ones(1, 1, *f.shape, dtype=f.dtype, device="cpu") for f in self.fields]

    def symbols(self, graph: Graph, kind: str) -> list[Symbols]:
        """Stand-ins for the tensors, to be read from the "state" or the "input"."""
        found = []
        for field, first in zip(self.fields, self._firsts, strict=True):
            values = graph.arguments(kind, field.width, first)
            parts = np.moveaxis(np.reshape(values, (1, 1, *field.shape, -1)), -1, 0)
            numbers = COMPLEX if field.is_complex else REAL
            found.append(Symbols(graph, self.bins, self._size(field), numbers, *parts))
        return found

    def values(self, symbols: Sequence[Symbols]) -> list[Value]:
        """The content of each slot."""
        pairs = zip(self.fields, symbols, strict=True)
        parts = (np.stack(z.parts(self._size(f), f.is_complex), -1) for f, z in pairs)
        return [value for part in parts for value in part.ravel().tolist()]

    def _size(self, field: Field) -> tuple[int, ...]:
        return BATCH, 1 if field.shared or self.bins == 1 else FREQ, *field.shape

    def shared(self, graph: Graph, kind: str) -> list[Value]:
        """The arguments that are the same in every bin."""
        flags = (field.shared for field in self.fields for _ in range(field.width))
        return [*compress(graph.arguments(kind, self.slots), flags)]

    def _split(self, buffer: Tensor) -> list[Tensor]:
        batch, step = len(buffer), self.slots * self.row
        return [
            buffer.as_strided((batch, *size), (step, *strides), offset)
            for size, strides, offset in self._views
        ]

"""Moving averages. They take tensors or the stand-ins of `ops.fusion`."""

from functools import reduce
from operator import add

from torch import Tensor

from .axes import window
from .linear import linear

DIRECT = 9  # terms that are added one by one


def moving_mean(values: Tensor, dim: int, width: int) -> Tensor:
    """Over an odd number of entries, with zeros outside."""

    def mean(values: Tensor) -> Tensor:
        size = values.shape[dim]
        padded = window(values, dim, -(width // 2), size + (width - 1))
        return _moving_sum(padded, dim, width, size) * (1 / width)

    return linear(mean, mean, values) if width > 1 else values


def smooth(values: Tensor, bins: int, frames: int) -> Tensor:
    """The same for (batch, freq, source, frame), over both bins and frames."""
    return moving_mean(moving_mean(values, 3, frames), 1, bins)


def _moving_sum(values: Tensor, dim: int, width: int, size: int) -> Tensor:
    """`size` sums of `width` neighbours. Unlike a cumsum, it loses nothing."""
    if width <= DIRECT:
        return reduce(add, (values.narrow(dim, k, size) for k in range(width)))
    half = _moving_sum(values, dim, width // 2, size + width // 2)
    total = half.narrow(dim, 0, size) + half.narrow(dim, width // 2, size)
    return total + values.narrow(dim, width - 1, size) if width % 2 else total

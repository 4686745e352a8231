"""Moving averages over bins and frames."""

from functools import singledispatch

from torch import Tensor
from torch.nn.functional import pad

from .linear import linear


@singledispatch
def smooth(values: Tensor, bins: int, frames: int) -> Tensor:
    """The mean of (batch, freq, source, frame) over an odd number of each, with zeros outside."""

    def mean(values: Tensor) -> Tensor:
        # Bins are innermost in memory, and padding keeps only the order of its own axes.
        total = pad(values.permute(0, 2, 3, 1), (bins // 2, bins // 2, frames // 2, frames // 2))
        total = _moving_sum(_moving_sum(total, frames, 2), bins, 3)
        return total.div_(bins * frames).permute(0, 3, 1, 2)

    return linear(mean, mean, values)


def _moving_sum(values: Tensor, width: int, dim: int) -> Tensor:
    """Sums of `width` neighbours, from those of half as many. Unlike a cumsum, it loses nothing."""
    if width == 1:
        return values
    half, size = _moving_sum(values, width // 2, dim), values.shape[dim] - width + 1
    total = half.narrow(dim, 0, size) + half.narrow(dim, width // 2, size)
    return total.add_(values.narrow(dim, width - 1, size)) if width % 2 else total

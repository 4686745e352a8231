"""Work along one axis. `ops.fusion` gives each of these a form for its stand-ins."""

from functools import singledispatch
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad


@singledispatch
def indices(like: Any, size: int) -> Any:
    """0, 1, ... below `size`, on a tensor's device."""
    return torch.arange(size, device=like.device)


def positions(values: Any, dim: int) -> Any:
    """Each entry's index along an axis, in a shape that broadcasts."""
    return indices(values, values.shape[dim])[(..., *[None] * (~dim % values.ndim))]


@singledispatch
def window(values: Any, dim: int, start: int, size: int) -> Any:
    """Like `narrow`, with zeros where it reaches past either end."""
    after = [0, 0] * (~dim % values.ndim)
    return pad(values, [*after, -start, start + size - values.shape[dim]])


@singledispatch
def perceptron(values: Any, *layers: tuple[Any, Any]) -> Any:
    """Small layers with ReLU between them, along axis 1.

    Each has a weight (1, output, input) and a bias (1, output). In a fused function, the values
    must come straight from `torch.stack`.
    """
    x = values.flatten(2)
    for k, (weight, bias) in enumerate(layers):
        x = torch.baddbmm(bias[..., None], weight.expand(x.shape[0], -1, -1), x.relu_() if k else x)
    return x.unflatten(2, values.shape[2:])


@singledispatch
def ranked(values: Any, dim: int, rank: Tensor | int) -> Any:
    """The value that has `rank` others under it, keeping the axis. NaN counts as infinity."""
    order = torch.where(values.isnan(), torch.inf, values).sort(dim).values
    if not isinstance(rank, Tensor):
        return order.narrow(dim, rank, 1)
    return order.gather(dim, rank.expand_as(order.narrow(dim, 0, 1)))

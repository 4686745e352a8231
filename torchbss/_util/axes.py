"""Work along one axis. `ops.fusion` gives each of these a form for its stand-ins."""

from collections.abc import Sequence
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
def dense(weight: Any, parts: Sequence[Any]) -> Sequence[Any]:
    """For each row of a small `weight`, (batch, row, part), its weighted sum of the parts."""
    values = torch.stack([*parts], 1)
    found = weight.expand(values.shape[0], -1, -1) @ values.flatten(2)
    return found.unflatten(2, values.shape[2:]).unbind(1)


@singledispatch
def ranked(values: Any, dim: int, rank: Tensor | int) -> Any:
    """The value that has `rank` others under it, keeping the axis. NaN counts as infinity."""
    order = torch.where(values.isnan(), torch.inf, values).sort(dim).values
    if not isinstance(rank, Tensor):
        return order.narrow(dim, rank, 1)
    return order.gather(dim, rank.expand_as(order.narrow(dim, 0, 1)))

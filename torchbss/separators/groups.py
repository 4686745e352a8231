"""On a CPU, finishing a few items while they are in cache beats sweeping the whole batch."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .fit import Fit

CACHE_BYTES_PER_THREAD = 8 << 20


def in_groups(
    fit: Callable[..., Fit],
    entry_bytes: int,
    first: Tensor,
    lengths: Tensor,
    *others: Tensor | None,
) -> Fit:
    """fit(first, lengths, *others), on as many items at a time as the cache holds.

    Each entry of `first` takes `entry_bytes` as part of a spectrum. Its last axis is time, as is
    that of the output, and a group gets no more of it than its longest item fills.
    """
    if not first.is_cpu or torch.compiler.is_compiling():
        return fit(first, lengths, *others)
    counts, size = lengths.tolist(), first.shape[-1]
    room = (
        CACHE_BYTES_PER_THREAD * torch.get_num_threads() // entry_bytes // first.shape[1:-1].numel()
    )
    if len(counts) == 1 or len(counts) * size <= room:
        return fit(first, lengths, *others)
    items, longest = zip(*_groups(counts, room), strict=True)
    parts = ([None] * len(items) if t is None else t.split(items) for t in (lengths, *others))
    groups = zip(first.split(items), longest, *parts, strict=True)
    fits = (fit(part[..., :length], *rest) for part, length, *rest in groups)
    return _join([f._replace(output=_padded(f.output, size)) for f in fits])


def _groups(counts: list[int], room: int) -> Iterator[tuple[int, int]]:
    """Runs of items whose number times their longest length fits the room: those two numbers."""
    items, longest = 0, 1  # Even an empty item is given a frame.
    for count in counts:
        if items and (items + 1) * max(longest, count) > room:
            yield items, longest
            items, longest = 0, 1
        items, longest = items + 1, max(longest, count)
    yield items, longest


def _padded(output: Tensor, size: int) -> Tensor:
    return pad(output, (0, size - output.shape[-1])) if output.shape[-1] < size else output


def _join(parts: list[Any]) -> Any:
    """Concatenate tensors, or named tuples of them, along the batch."""
    if isinstance(parts[0], tuple):
        return type(parts[0])(*(_join([*field]) for field in zip(*parts, strict=True)))
    return None if parts[0] is None else torch.cat(parts)

"""Batches and their cues padded to a few sizes, so that few graphs serve all."""

from typing import Any

import torch
from torch import Tensor

from .._util.trees import map_tensors
from ..cues import Activity, Cue, Direction, Mask

BITS = 3  # Sizes are rounded up to so many significant bits.


def rounded(size: int) -> int:
    return size + -size % (1 << max(size.bit_length() - BITS, 0))


def filled(values: Tensor) -> Tensor:
    """The last item is repeated, since an empty one would take other branches."""
    more = rounded(len(values)) - len(values)
    return torch.cat([values, values[-1:].expand(more, *values.shape[1:])]) if more else values


def packed(cue: Cue | None, signal: Tensor, frames: int, room: int) -> Any:
    """A cue as a tuple, on the device and padded like the signal. Raises if it does not fit."""

    def padded(values: Tensor, unbatched: int, timed: bool = False) -> Tensor:
        values = values.to(signal.device)
        if timed and (given := values.shape[-1]) != 1:
            if given not in (frames - 1, frames):
                raise LookupError
            values = torch.cat(
                [values, values[..., -1:].expand(*values.shape[:-1], room - given)], -1
            )
        if values.ndim <= unbatched:
            return values
        if len(values) not in (1, len(signal)):
            raise LookupError
        return filled(values)

    if cue is None or isinstance(cue, Tensor):
        return None if cue is None else padded(cue, 2)
    if type(cue) is Direction:
        return Direction, ("mics", padded(cue.mics, 2)), ("towards", padded(cue.towards, 1))
    if type(cue) not in (Activity, Mask):
        raise LookupError
    return type(cue), *map_tensors(lambda values: padded(values, 1, True), (*vars(cue).items(),))


def unpacked(parts: Any) -> Cue | None:
    if not isinstance(parts, tuple):
        return parts
    cue = object.__new__(parts[0])  # It has been checked.
    vars(cue).update(parts[1:])
    return cue

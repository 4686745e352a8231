"""What `estimate` returns, and how a batch is fitted a few items at a time."""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._util.cache import fitting, groups
from ..functional import Filters
from ..stages.clocks import Clocks, flags_of
from ..stages.status import Status


class History(NamedTuple):
    """The path to a fit. An item that stopped early repeats its last entries."""

    demix: Tensor  # (batch, n_iter + 1, freq, source, mic): the start, then after each iteration
    residual: Tensor  # (batch, n_iter): the quantity that `tol` bounds


class Fit(NamedTuple):
    output: Tensor  # spectra (batch, freq, source, frame), or waveforms (batch, source, sample)
    # (batch, freq, source, mic); without a post-filter the output is demix @ X. It is `Filters` if
    # the separator gave those, and None if a module gave only its output.
    demix: Any
    mixing: Tensor  # (batch, freq, mic, source); one at the reference microphone
    status: Tensor  # (batch,) flags of `Status`
    reference: Tensor  # (batch,) the microphone that the output is scaled to
    iterations: Tensor  # (batch,)
    history: History | None
    dropped: Tensor  # (batch, mic) the dead, broken and processed channels
    references: Tensor | None = None  # (batch, source) of each output; the first is `reference`
    clocks: Clocks | None = None  # (batch, mic) each, if a front end found several

    def aligned_by(self, clocks: Clocks | None) -> "Fit":
        """Of a recording that was put on one clock first."""
        if clocks is None:
            return self
        clocks = Clocks(
            *(field.to(self.dropped.device).expand_as(self.dropped) for field in clocks)
        )
        # Unaligned channels were made silent, which must not pass for a fault of theirs.
        only_those = clocks.unaligned.any(1) & (self.dropped <= clocks.unaligned).all(1)
        status = self.status & ~Status.DEAD_CHANNEL.where(only_those) | flags_of(clocks)
        dropped = self.dropped | clocks.unaligned
        return self._replace(status=status, dropped=dropped, clocks=clocks)


def in_groups(
    fit: Callable[..., Fit],
    entry_bytes: int,
    frames: int,
    first: Tensor,
    lengths: Tensor,
    *others: Tensor | None,
) -> Fit:
    """fit(items, first, lengths, *others), for as many `items` at a time as a CPU's cache holds.

    Each entry of `first` takes `entry_bytes` in spectra of so many `frames`. Its last axis
    is time, as is the output's, and a group gets no more of it than its longest item fills.
    """
    size = first.shape[-1]
    if not first.is_cpu or torch.compiler.is_compiling() or len(first) == 1:
        return fit(slice(None), first, lengths, *others)
    room = fitting(first, entry_bytes * first.shape[1:-1].numel(), shared=True)
    if len(first) * size <= room:
        return fit(slice(None), first, lengths, *others)
    counts, longest = groups(lengths.tolist(), room)
    parts = (
        [None] * len(counts) if t is None else t.split(counts) for t in (first, lengths, *others)
    )
    each = zip(pairwise(accumulate(counts, initial=0)), longest, *parts, strict=True)
    fits = (fit(slice(*ends), part[..., :length], *rest) for ends, length, part, *rest in each)
    return _join([f._replace(output=_padded(f.output, size)) for f in fits], frames)


def _padded(values: Tensor, size: int) -> Tensor:
    return pad(values, (0, size - values.shape[-1])) if values.shape[-1] < size else values


def _join(parts: list[Any], frames: int) -> Any:
    """Concatenate tensors, filters, or named tuples of them, along the batch."""
    if isinstance(parts[0], tuple):
        return type(parts[0])(*(_join([*field], frames) for field in zip(*parts, strict=True)))
    if isinstance(parts[0], Filters):
        if len({(part.lags, part.block) for part in parts}) > 1:
            raise ValueError("a separator must give every item the same lags and block")
        weights, block = [part.weights.movedim(1, -1) for part in parts], parts[0].block
        weights = [_padded(w, -(-frames // block)) for w in weights] if block else weights
        return replace(parts[0], weights=torch.cat(weights).movedim(-1, 1))
    return None if parts[0] is None else torch.cat(parts)

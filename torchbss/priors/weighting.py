"""A prior at work on one batch: from filters to weights, and to what they weigh."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .._util.branches import unreadable, violated
from ..ops.frames import Frames, pooled_power_law
from . import coefficient_tensor, is_pooled, weigh

State = tuple[dict[int, list[Tensor]], Tensor]


class Weighting:
    """Holds the prior's state for the length of one fit.

    `absence`, (batch, freq or 1, talker, frame), is large where a cue says a talker is silent.
    """

    def __init__(
        self,
        prior: nn.Module,
        frames: Frames,
        absence: Tensor | None = None,
        sample_rate: float | None = None,
    ) -> None:
        self._rate = {"sample_rate": sample_rate} if getattr(prior, "needs_rate", False) else {}
        self.prior, self.frames, self.absence = prior, frames, absence
        self.law = coefficient_tensor(prior, frames)  # if it is a power law
        # If these are given, one kernel can both find and use the weights.
        self.coefficients = self.law if absence is None else None
        self.pooled = self.law is not None or is_pooled(prior)
        self._states: dict[int, list[Tensor]] = {}

    def weights(self, W: Tensor) -> Tensor:
        """For the outputs of W, (batch, freq or 1, source, frame)."""
        return self.weigh(self.frames.power(W, self.pooled))

    def weigh(self, power: Tensor) -> Tensor:
        """The same from their power, which is summed over bins if `pooled`."""
        weight = self._from_prior(power) if self.law is None else pooled_power_law(power, self.law)
        return with_absence(weight, self.absence)

    def moment(self, W: Tensor) -> Tensor:
        """mean(g y xᴴ), with y = W x and g the weight."""
        if self.coefficients is not None:
            return self.frames.power_law_moment(W, self.coefficients)
        return self.frames.moment(W, self.weights(W))

    def covariances(self, W: Tensor) -> Tensor:
        """mean(g x xᴴ) for each source, packed."""
        return self.frames.covariances(self.weights(W))

    @property
    def state(self) -> State:
        """All that iterations change here: the prior's state, and the data's place in autograd."""
        return dict(self._states), self.frames.data

    @state.setter
    def state(self, value: State) -> None:
        self._states, self.frames.data = dict(value[0]), value[1]

    def _from_prior(self, power: Tensor) -> Tensor:
        """Items of different lengths go to the prior separately, unless it is `ragged`."""
        size, lengths = power.shape[-1], self.frames.lengths
        if getattr(self.prior, "ragged", False):
            return self._call(0, power, lengths=lengths)
        if unreadable(lengths):
            violated((lengths > 0) & (lengths < size), "this prior was recorded for one length")
            return self._call(0, power)
        if set(counts := self.frames.counts) == {size}:
            return self._call(0, power)
        found = {
            index: pad(self._call(index, item[..., :count]), (0, size - count))
            for index, (item, count) in enumerate(zip(power.split(1), counts, strict=True))
            if count
        }
        nothing = torch.zeros_like(next(iter(found.values()), power[:1]))
        return torch.cat([found.get(index, nothing) for index in range(len(power))])

    def _call(self, item: int, power: Tensor, **keywords: Tensor) -> Tensor:
        state = self._states.get(item, ())
        weight, *self._states[item] = weigh(self.prior, power, *state, **keywords, **self._rate)
        return weight


def paired(first: Tensor, second: Tensor) -> Tensor:
    """Two weights along the source axis, with bins innermost, as the kernels read them."""
    pair = first.transpose(1, 3), second.expand_as(first).transpose(1, 3)
    return torch.cat(pair, 2).transpose(1, 3)


def with_absence(weight: Tensor, absence: Tensor | None) -> Tensor:
    """Multiply the first sources' weights by their talkers' absence, in a batch or a stream."""
    if absence is None:
        return weight
    talkers = min(absence.shape[2], weight.shape[2])
    cued, others = weight[:, :, :talkers] * absence[:, :, :talkers], weight[:, :, talkers:]
    return (
        torch.cat([cued, others * torch.ones_like(cued[:, :, :1])], 2) if others.shape[2] else cued
    )

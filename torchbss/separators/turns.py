"""Several talkers with known activity: masks for all of them at once, then a filter for each turn.

This is guided source separation (Boeddeker and others, 2018), but the turns share one fit of the
mixture model, and any separator that takes a mask may make the filters.
"""

import math
from collections.abc import Iterator
from copy import copy
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d, pad

from .._util.cache import fitting, groups
from .._util.checks import Lengths, check_lengths, check_reference, check_spectra
from .._util.eager import eager
from ..cues import Activity, Cue, Mask
from ..functional import cacgmm
from ..ops import cleared, empty
from ..stages.guidance import aim_of
from ..stages.selection import MOST_CHANNELS, in_turn, ranked_channels
from ..stages.status import QUIET, Status, joined
from .base import Separator, marked
from .fit import Fit

# In seconds.
SHORTEST, LONGEST = 2.0, 20.0  # of the audio that one filter is fitted on
PAUSE = 1.0  # A talker's turns that are closer than this share a filter.
LEAD = 0.2  # before a turn, whose echoes reach into it
SPILL = 2  # frames on either side of a turn whose windows cover some of it


NOISE_SHARE = 0.5  # With more, a talker whose turn is not listed would pass for the target.
PAIR_TRUST = 0.1  # in the masks of an overlap, which two microphones often get wrong


class Excerpt(NamedTuple):
    """Frames that one filter is fitted on, and those among them that get its output."""

    item: int
    talker: int
    heard: range
    kept: range


class TurnByTurn(Separator):
    """A separator of one talker that gives each talker of a `cues.Activity` an output.

    An output is zero while its talker is silent. The filters change with the turn, so `Fit.demix`
    is None.
    """

    em_iterations, em_stride = 3, 6  # of `functional.cacgmm`
    knows_speech = True  # so that its masks need only say whose speech is wanted

    def takes_turns(self, cue: Cue | None) -> bool:
        """Whether it has a talker axis."""
        return isinstance(cue, Activity) and cue.values.ndim == 3

    def dereverberated(self, X: Tensor, lengths: Tensor) -> Tensor:
        """What the masks and the filters are fitted on."""
        return X

    @eager
    def estimate(
        self,
        X: Tensor,
        lengths: Lengths = None,
        cue: Cue | None = None,
        start: Tensor | None = None,
        history: bool = False,
        **keywords: Any,
    ) -> Fit:
        if not self.takes_turns(cue):
            return super().estimate(X, lengths, cue, start, history, **keywords)
        if start is not None or history:
            raise ValueError("filters that change with the turn take no start and keep no history")
        X, lengths = check_spectra(X), check_lengths(lengths, X, "frame")
        check_reference(self.reference or 0, X.shape[2])
        presence: Any = aim_of(X, cue, None, None).presence
        activity = cleared(presence[:, 0], lengths)
        channels = ranked_channels(X, lengths, activity, self.reference or 0)
        X = self.dereverberated(X, lengths)
        speaking = activity.detach().any(2).any(0).nonzero()[:, 0].tolist() or [0]
        shared = X if channels is None else _picked(X, in_turn(channels[:, speaking]))
        masks = cacgmm(
            shared, activity[:, speaking], lengths, n_iter=self.em_iterations, stride=self.em_stride
        )

        # Without a sample rate, or with an unusual hop, the durations are only roughly kept.
        frame_rate = (keywords.get("sample_rate") or 16000) / max((X.shape[1] - 1) / 2, 1)
        gate = cleared(max_pool1d(activity.detach(), 2 * SPILL + 1, 1, SPILL) > 0, lengths)
        excerpts = [*_excerpts(gate.cpu(), lengths.tolist(), frame_rate)]
        excerpts.sort(key=lambda excerpt: -len(excerpt.heard))
        shares, one = self._shares(activity, gate, lengths, X.shape[2]), copy(self)
        one.reference = self.reference if channels is None or self.reference is None else 0
        found = _Collected(X, gate, channels, self.reference or 0)
        room = fitting(X, X.shape[1] * min(X.shape[2], MOST_CHANNELS) * X.itemsize, shared=True)
        for count in groups([len(e.heard) for e in excerpts], room)[0] if excerpts else ():
            batch, excerpts = excerpts[:count], excerpts[count:]
            spectra = [_cut(X, e, ... if channels is None else channels[e[:2]]) for e in batch]
            own = [_mask(masks, speaking.index(e.talker), shares[e[:2]], e) for e in batch]
            mask = Mask(_stacked(own)[:, :, 0].nan_to_num().clamp(0, 1))
            counts = [len(e.heard) for e in batch]
            found.add(batch, Separator.estimate(one, _stacked(spectra), counts, mask, **keywords))
        return marked(found.fit(~masks.detach().sum((1, 2, 3)).isfinite()), lengths)

    def _shares(self, activity: Tensor, gate: Tensor, lengths: Tensor, mics: int) -> Tensor:
        """How much of their own class and of the noise's each talker's mask takes.

        The result is (batch, talker, 2, frame).
        """
        if not self.knows_speech:
            return torch.stack([torch.ones_like(activity), torch.zeros_like(activity)], 2)
        # Only a talker's silence tells them from the noise class, so they keep a share of that.
        busy = gate.sum(2, keepdim=True) / lengths.clamp_min(1)[:, None, None]
        shares = torch.stack([torch.ones_like(activity), activity * busy.clamp_min(NOISE_SHARE)], 2)
        overlap = (activity > 0).sum(1)[:, None, None] > 1
        return torch.where(overlap & (mics == 2), PAIR_TRUST * shares, shares)


class _Collected:
    """The fits of excerpts, put together as that of the whole."""

    def __init__(self, X: Tensor, gate: Tensor, channels: Tensor | None, reference: int) -> None:
        (batch, bins, mics, frames), talkers = X.shape, gate.shape[1]
        self.gate, every = gate, torch.arange(mics, device=X.device).expand(batch, talkers, -1)
        self.channels = every if channels is None else channels
        self.output = empty((batch, bins, talkers, frames), X.dtype, X.device, (0, 2, 3, 1)).zero_()
        self.mixing = X.new_zeros(batch, bins, mics, talkers)
        self.references = every.new_full((batch, talkers), reference)
        self.status, self.iterations = every.new_full((batch,), QUIET), every.new_zeros(batch)
        self.dropped = torch.zeros_like(every[:, 0], dtype=torch.bool)
        self.seen = set[tuple[int, int]]()

    def add(self, excerpts: list[Excerpt], fit: Fit) -> None:
        """The longest come first, and give their talker's mixing vector and reference."""
        for n, (b, k, heard, kept) in enumerate(excerpts):
            own, channels = slice(kept.start, kept.stop), self.channels[b, k]
            y = fit.output[n, :, 0, kept.start - heard.start : kept.stop - heard.start]
            self.output[b, :, k, own] = y * self.gate[b, k, own]
            self.status[b] = joined(self.status[b], fit.status[n])
            self.dropped[b, channels] |= fit.dropped[n]
            if (b, k) not in self.seen:
                self.seen.add((b, k))
                self.mixing[b, :, channels, k] = fit.mixing[n, :, :, 0]
                self.references[b, k] = channels[fit.reference[n]]
                self.iterations[b] = fit.iterations[n]

    def fit(self, broken: Tensor) -> Fit:
        status = torch.where(self.gate.any(2).any(1), self.status, Status.NO_SPEECH)
        status = status | Status.NONFINITE.where(broken)
        first, rest = self.references[:, 0], (self.iterations, None, self.dropped, self.references)
        return Fit(self.output, None, self.mixing, status, first, *rest)


def _excerpts(gate: Tensor, lengths: list[int], frame_rate: float) -> Iterator[Excerpt]:
    shortest, longest, pause, lead = (
        math.ceil(seconds * frame_rate) for seconds in (SHORTEST, LONGEST, PAUSE, LEAD)
    )
    spans: list[list[int]] = []  # item, talker, start, stop
    edges = pad(gate.byte(), (1, 1)).diff().nonzero().tolist()
    for (b, k, start), (*_, stop) in zip(edges[::2], edges[1::2], strict=True):
        if spans and spans[-1][:2] == [b, k] and start - spans[-1][3] < pause:
            spans[-1][3] = stop
        else:
            spans.append([b, k, start, stop])
    for b, k, start, stop in spans:
        parts = -((start - stop) // longest)
        for first, end in pairwise(start + (stop - start) * n // parts for n in range(parts + 1)):
            size = max(end - first + lead, shortest)
            last = min(max(end + (size - lead - end + first) // 2, size), lengths[b])
            yield Excerpt(b, k, range(max(last - size, 0), last), range(first, end))


def _cut(values: Tensor, excerpt: Excerpt, rows: Any) -> Tensor:
    part = values[excerpt.item, :, :, excerpt.heard.start : excerpt.heard.stop]
    return part if rows is ... else part.permute(1, 2, 0)[rows].permute(2, 0, 1)


def _mask(masks: Tensor, row: int, shares: Tensor, excerpt: Excerpt) -> Tensor:
    own = shares[:, excerpt.heard.start : excerpt.heard.stop]
    talker, noise = _cut(masks, excerpt, [row, -1]).split(1, 1)
    return torch.addcmul(talker * own[0], noise, own[1])


def _stacked(parts: list[Tensor]) -> Tensor:
    """Each (freq, row, frame), padded to the first."""
    if len(parts) == 1:
        return parts[0][None]
    size = parts[0].shape[2]
    padded = [pad(part.permute(1, 2, 0), (0, 0, 0, size - part.shape[2])) for part in parts]
    return torch.stack(padded).permute(0, 3, 1, 2)


def _picked(X: Tensor, channels: Tensor) -> Tensor:
    items = torch.arange(len(X), device=X.device)[:, None]
    return X.permute(0, 2, 3, 1)[items, channels].permute(0, 3, 1, 2)

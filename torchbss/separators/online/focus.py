"""Whose speech `OnlineSpeechExtractor` takes for the talker's.

A frame's fit says how well its speech agrees with the talker's direction, where the noise is white.
Without a cue, speech that fits badly means that the talker has changed or moved, and the past is
forgotten. After a wake word it is somebody else's, and counts as noise.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d

from ...linalg import TINY, abs2, inverse, norm2
from ...stages.guidance import agreement

REMEMBERED = 12  # blocks in which a wake word may lie when its times are given
FIT_MEMORY = 24.0, 125.0  # blocks of speech, for the usual fit to the filter and to a direction
# Shares of the usual fit.
MOVED = 0.2, 0.6  # under which speech is surely, and perhaps, from another place
OURS = 0.3, 0.8  # over which it is perhaps, and surely, that of whoever said the wake word
AIMED = 0.6, 1.4  # the same for the direction of a cue
SPREAD = 5  # frames that a fit is averaged over


class Aim(NamedTuple):
    """The last cue. One of the two is all zeros."""

    activity: Tensor  # (batch, block), from the start of the stream
    steering: Tensor  # unit vectors, (batch, freq, mic)


class Focus(NamedTuple):
    fits: Tensor  # (batch, 2, 2): as in `FIT_MEMORY`, the sum of the fits and that of their weights
    blocks: Tensor  # (batch,) how many have passed
    counted: Tensor  # (batch, REMEMBERED): the part of each one that is in `anchor`
    speech: Tensor  # (batch, REMEMBERED, freq, mic, mic): the packed covariance of its speech
    evidence: Tensor  # (batch, REMEMBERED, freq): how much speech that was
    anchor: Tensor  # (batch, freq, mic, mic): that covariance for the last wake word
    locked: Tensor  # (batch,) one if there has been a wake word


class Attention(NamedTuple):
    gate: Tensor  # (batch, frame), from zero to one: how surely a frame's speech is the talker's
    moved: Tensor  # (batch,), likewise, that the filter is for another place
    fits: Tensor


class Waking(NamedTuple):
    """What a wake word does to the talker's sums, which are zero for other items."""

    begins: Tensor  # (batch,), one or zero
    speech: Tensor  # its part of `Focus.speech` that is new
    evidence: Tensor


def fresh(like: Tensor, bins: int, mics: int) -> Focus:
    square = bins, mics, mics
    shapes = (2, 2), (), (REMEMBERED,), (REMEMBERED, *square), (REMEMBERED, bins), square, ()
    focus = Focus(*(like.new_zeros(len(like), *shape) for shape in shapes))
    return focus._replace(blocks=focus.blocks.long())


def recent(activity: Tensor, blocks: Tensor, count: int = REMEMBERED) -> Tensor:
    """The activity of the last so many of these `blocks`."""
    places = blocks[:, None] + torch.arange(-count, 0, device=blocks.device)
    inside = (places >= 0) & (places < activity.shape[1])
    return activity.gather(1, places * inside) * inside


def attend(
    focus: Focus, aim: Aim, X: Tensor, alignment: Tensor, share: Tensor, speaks: Tensor
) -> Attention:
    """For a block X, (batch, freq, mic, frame).

    Args:
        alignment: From 0 by chance to 1, each bin's agreement with the filter; (batch, frame, freq).
        share: How far each of those holds speech.
        speaks: How far the block does, (batch,).
    """
    aimed = aim.steering.flatten(1).any(1).to(share.dtype)
    weight = share.sum(2)
    along = abs2((aim.steering.conj()[..., None] * X).sum(2, keepdim=True))
    total = abs2(X).sum(2, keepdim=True)
    emphasis = (total.mean(3, keepdim=True) + TINY).sqrt()
    towards = agreement(along, total, emphasis).flatten(1)
    sums = torch.stack([(share * alignment).sum(2), towards * weight, weight], 1)
    near = avg_pool1d(sums, SPREAD, 1, SPREAD // 2)
    usual = focus.fits[:, :, :1] * inverse(focus.fits[:, :, 1:])
    fits = near[:, :2] / (near[:, 2:] + TINY)
    whole = sums[:, :2].sum(2) / (weight.sum(1, keepdim=True) + TINY)
    # Until a block of speech has been fitted, all speech is taken to be the talker's.
    known = (focus.fits[:, :, 1:] > 1) & (usual > 0)
    relative = torch.where(known, fits / (usual + TINY), 2)

    said = recent(aim.activity, focus.blocks + 1, 1)
    ours = torch.maximum(_ramp(relative[:, 0], OURS), said).lerp(1 + 0 * said, 1 - focus.locked[:, None])
    gate = ours.lerp(_ramp(relative[:, 1], AIMED), aimed[:, None])
    elsewhere = 1 - _ramp(whole[:, 0] / (usual[:, 0, 0] + TINY), MOVED)
    moved = elsewhere * speaks * known[:, 0, 0] * (1 - focus.locked) * (1 - aimed)

    own = (sums[:, 0] * gate).sum(1) / ((weight * gate).sum(1) + TINY)
    rates = speaks[:, None] * torch.stack([share_of(gate, weight), aimed], 1)
    keep = 1 - torch.stack([r / m for r, m in zip(rates.unbind(1), FIT_MEMORY, strict=True)], 1)
    new = torch.stack([rates * torch.stack([own, whole[:, 1]], 1), rates], 2)
    return Attention(gate, moved, keep[..., None] * focus.fits + new)


def share_of(gate: Tensor, weight: Tensor) -> Tensor:
    """The weighted mean of a gate over a block."""
    return (gate * weight).sum(1) / (weight.sum(1) + TINY)


def wake(focus: Focus, activity: Tensor, speech: Tensor, evidence: Tensor) -> tuple[Waking, Focus]:
    """Remember a block's speech, and find what is new of a wake word in the blocks remembered."""
    blocks = focus.blocks + 1
    counted, speech, evidence = (
        torch.cat([old[:, 1:], new[:, None]], 1)
        for old, new in zip(focus[2:5], (0 * focus.counted[:, 0], speech, evidence), strict=True)
    )
    new = (recent(activity, blocks) - counted).clamp_min(0)
    goes_on = ((new[:, 1:] > 0) & (counted[:, :-1] + counted[:, 1:] > 0)).any(1)
    begins = (new.any(1) & ~goes_on).to(new.dtype)
    found = ((new[:, None] @ part.flatten(2)).view_as(part[:, 0]) for part in (speech, evidence))
    waking = Waking(begins, *found)
    locked = torch.maximum(focus.locked, begins)
    anchor = waking.speech.addcmul(focus.anchor, (1 - begins).view(-1, 1, 1, 1))
    fits = focus.fits * (1 - begins).view(-1, 1, 1)
    return waking, Focus(fits, blocks, counted + new, speech, evidence, anchor, locked)


def _ramp(value: Tensor, edges: tuple[float, float]) -> Tensor:
    return ((value - edges[0]) / (edges[1] - edges[0])).clamp(0, 1)

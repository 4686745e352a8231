"""Whose speech `OnlineSpeechExtractor` takes for the talker's.

A frame's fit says how well its speech agrees with the talker's direction, where the noise is white:
0 by chance, and 1 at best. Without a cue, speech that fits badly means that the talker has changed
or moved, and the past is forgotten. With a cue it is somebody else's, and counts as noise.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d

from ...linalg import TINY, ramp

REMEMBERED = 12  # blocks in which a wake word may lie when its times are given
FIT_MEMORY = 24.0  # blocks of speech
FIRST_FIT = 0.25  # what a cued talker's is taken to be at first
SPREAD = 5  # frames that a fit is averaged over
SURE = 0.06  # A block that holds this much speech, by `attend`'s measure, tells where it is from.
# Shares of the usual fit.
MOVED = 0.1, 0.5  # under which speech is surely, and perhaps, from another place
OURS = 0.3, 0.8  # over which it is perhaps, and surely, the cued talker's
# The usual fit itself, from that of a talker who walks to that of one who stays put.
STILL = 0.15, 0.35


class Aim(NamedTuple):
    """The last cue. One of the two is all zeros."""

    activity: Tensor  # (batch, block), from the start of the stream
    steering: Tensor  # unit vectors, (batch, freq, mic)


class Focus(NamedTuple):
    """Each is (batch,)."""

    fits: Tensor  # their weighted sum
    weight: Tensor
    doubt: Tensor  # from zero to one, that the filter suits the latest speech
    moved: Tensor  # likewise, that the last block held speech from another place
    locked: Tensor  # one if a cue has said who the talker is


class Lately(NamedTuple):
    """The last blocks, for a wake word that is found after it has been said."""

    blocks: Tensor  # (batch,) how many have passed
    counted: Tensor  # (batch, REMEMBERED): the part of each that is in `word`
    speech: Tensor  # (batch, REMEMBERED, freq, mic, mic): the packed covariance of its speech
    evidence: Tensor  # (batch, REMEMBERED, freq): how many frames of speech that was
    word: Tensor  # (batch, freq, mic, mic): that covariance for the last wake word


class Waking(NamedTuple):
    begins: Tensor  # (batch,), one if a wake word has been found
    evidence: Tensor  # its part of that in `Lately`
    before: Tensor  # the covariance of the speech before it


def fresh(like: Tensor, bins: int, mics: int) -> tuple[Focus, Lately]:
    batch, square = len(like), (bins, mics, mics)
    shapes = (REMEMBERED,), (REMEMBERED, *square), (REMEMBERED, bins), square
    kept = (like.new_zeros(batch, *shape) for shape in shapes)
    focus = Focus(*(like.new_zeros(batch) for _ in Focus._fields))
    return focus, Lately(like.new_zeros(batch, dtype=torch.long), *kept)


def recent(activity: Tensor, blocks: Tensor, count: int) -> Tensor:
    """The activity in the last so many of these `blocks`, (batch, count)."""
    places = blocks[:, None] + torch.arange(-count, 0, device=blocks.device)
    inside = (places >= 0) & (places < activity.shape[1])
    return activity.gather(1, places * inside) * inside


def attend(
    focus: Focus, fit: Tensor, weight: Tensor, speaks: Tensor, sure: Tensor, said: Tensor
) -> tuple[Tensor, Tensor, Focus]:
    """From zero to one, how surely speech is the talker's: in each frame, and in the block.

    Args:
        fit: Of each frame, (batch, frame), times the `weight` of the speech in it.
        speaks: From zero to one, how far the block holds speech, (batch,).
        sure: The same, where it can be relied on to show a movement.
        said: The part of it that is a wake word.
    """
    near = avg_pool1d(torch.stack([fit, weight], 1), SPREAD, 1, SPREAD // 2)
    usual = (focus.fits + FIRST_FIT * focus.locked) / (focus.weight + focus.locked + TINY)
    usual = usual.maximum(FIRST_FIT * focus.locked / 2).clamp_min(TINY)
    gate = ramp(near[:, 0] / (near[:, 1] + TINY) / usual[:, None], *OURS)
    gate = gate.maximum(torch.maximum(said, 1 - focus.locked)[:, None])
    passed = (gate * weight).sum(1)
    whole, ours = (gate * fit).sum(1) / (passed + TINY), speaks * passed / (weight.sum(1) + TINY)

    is_known = (focus.weight > 1) & (focus.fits > 0)
    elsewhere = (1 - ramp(whole / usual, *MOVED)) * is_known * (1 - focus.locked)
    sure, keep = (sure / SURE).clamp_max(1), 1 - ours / FIT_MEMORY
    sums = keep * focus.fits + ours * whole, keep * focus.weight + ours
    doubt = focus.doubt.lerp(elsewhere, sure)
    return gate, ours, Focus(*sums, doubt, sure * elsewhere, focus.locked)


def unrest(focus: Focus) -> Tensor:
    """From zero to one, how far the filter lags behind the talker, (batch,)."""
    walks = 1 - ramp(focus.fits / (focus.weight + TINY), *STILL)
    return focus.doubt.maximum(walks * focus.weight.clamp_max(1) * (1 - focus.locked))


def wake(
    lately: Lately, activity: Tensor, speech: Tensor, evidence: Tensor
) -> tuple[Waking, Lately]:
    """Remember a block's speech, and find what is new of a wake word in the blocks remembered."""
    blocks, newest = lately.blocks + 1, (0 * lately.counted[:, 0], speech, evidence)
    pairs = zip(lately[1:4], newest, strict=True)
    counted, speech, evidence = (torch.cat([old[:, 1:], new[:, None]], 1) for old, new in pairs)
    new = (recent(activity, blocks, REMEMBERED) - counted).clamp_min(0)
    goes_on = ((new[:, 1:] > 0) & (counted[:, :-1] + counted[:, 1:] > 0)).any(1)
    begins = (new.any(1) & ~goes_on).to(new.dtype)

    def total(shares: Tensor, values: Tensor) -> Tensor:
        return (shares[:, None] @ values.flatten(2)).view_as(values[:, 0])

    word = total(new, speech).addcmul(lately.word, (1 - begins).view(-1, 1, 1, 1))
    waking = Waking(begins, total(new, evidence), total(1 - new.cumsum(1).sign(), speech))
    return waking, Lately(blocks, counted + new, speech, evidence, word)


def locked_on(focus: Focus, items: Tensor) -> Focus:
    """For a new talker, in the `items` that are one."""
    cleared = Focus(*(value * (1 - items) for value in focus))
    return cleared._replace(locked=cleared.locked + items)

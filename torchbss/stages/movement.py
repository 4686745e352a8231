"""Where the speech does not come from its usual place: a talker moves, or another takes a turn.

Time is cut into blocks. A block's signature is the covariance of its speech, after whitening by
that of the noise. Signatures from one place are as alike a minute apart as side by side. So a block
has moved if it agrees much less with the whole recording than with its neighbours.
"""

import torch
from torch import Tensor

from .._util.axes import window
from .._util.smoothing import moving_mean
from ..functional.filters import (
    block_lengths,
    cut_into_blocks,
    in_blocks,
    joined_blocks,
    split_blocks,
)
from ..linalg import TINY, diagonal, identity_like, inverse, unfold
from ..ops import Frames, cleared, fused, lay_out, valid
from ..ops.matrices import cholesky
from ..priors.speech.bands import CORE
from ..priors.speech.verdict import Verdict
from .mixture import Mixture

BLOCK = 16  # frames, a quarter of a second
NEIGHBOURS = 5  # blocks that are compared
REACH = 33  # blocks around a movement that get filters of their own
LEAST_BINS, MOST_BINS = 24, 80  # of the `CORE` band that are looked at
FAINT = 0.3  # A block counts for less once it has under this share of a bin's mean speech power.
LOADING = 1e-4
LEVEL_FRAMES, QUIETEST = 81, 0.03  # the span of a talker's level, and its least share of the mean

AGREEMENT = 0.6  # the share of its agreement with its neighbours, under which a block has moved
CROWDED_AGREEMENT = 0.35  # Of talkers who speak at once, each is the louder now and then.
MARGIN = 0.02  # the least loss of agreement, which is one for a point source without noise
SPEAKING = 0.03  # the least mean of the talker's share, so that a pause is no movement


@torch.no_grad()
def moving_blocks(mixture: Mixture, verdict: Verdict, noise: Tensor, target: Tensor) -> Tensor:
    """A mask, (batch, block), from the prior's verdict on the reference and two of its weights."""
    noise, target, gain = (part.mT[:, :, None] for part in (noise, target, verdict.gain()))
    lengths, bins = mixture.lengths, mixture.frames.bins
    inside = block_lengths(lengths, gain.shape[3], BLOCK) > 0
    first, end = (int(2 * hertz / (mixture.sample_rate or 16000) * (bins - 1)) for hertz in CORE)
    if (end := min(end, bins)) - first < LEAST_BINS:
        return torch.zeros_like(inside)
    band = slice(first, end, -((first - end) // MOST_BINS))
    white = lay_out(mixture.spectra[:, band], lengths).project(mixture.whiten[:, band])
    C, floor, mics = _loaded(white.covariances(noise[:, band]), mixture.colour.dtype)
    Z = white.project(cholesky(C, floor)[1]).spectra()
    V = in_blocks(Z, lengths, BLOCK).covariances(split_blocks(target[:, band], BLOCK))
    speech = split_blocks(cleared(gain[:, band].mean(1, keepdim=True), lengths), BLOCK).mean(3)
    V = V[:, :, 0].unflatten(0, inside.shape)
    return _moved(V, speech.view_as(inside), inside, mics, verdict.crowded())


@fused(packed="freq 1 mic mic")
def _loaded(packed: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The noise's covariance, a floor of zero for its pivots, and the number of its channels."""
    C = unfold(packed[:, :, 0]).to(dtype)
    own = diagonal(C)
    mics = (own > 0).sum(2).amax(1).clamp_min(1)[:, None]
    return C + LOADING * own.mean(2)[..., None, None] * identity_like(own), 0 * own, mics


@fused(V="block freq mic mic", speech="block", inside="block", mics="1", crowded="")
def _moved(V: Tensor, speech: Tensor, inside: Tensor, mics: Tensor, crowded: Tensor) -> Tensor:
    """From each block's packed covariance, and its mean of the talker's share."""
    trace = diagonal(V).sum(3)
    scale = inverse(trace + FAINT * trace.sum(1, keepdim=True) / inside.sum(1)[:, None, None])
    # Entries off the diagonal stand for two, so sums of products are traces of products.
    signatures = V * scale[..., None, None] * (2 - identity_like(V)).sqrt()
    pairs = zip(_products(signatures), _products(trace * scale), strict=True)
    near, far = (alike / (most + TINY) - 1 / mics for alike, most in pairs)
    speaks = nearby(speech) > SPEAKING
    least = torch.where(crowded[:, None], CROWDED_AGREEMENT, AGREEMENT)
    moved = (far < least * near) & (near - far > MARGIN) & speaks & inside & (mics > 1)
    return (nearby(moved.to(V.dtype), REACH) > 0) & inside


def levelling(power: Tensor, lengths: Tensor, moving: Tensor) -> Tensor:
    """Gains that even out powers (batch, frame, freq) over time, in the items with movement.

    The prior takes a talker who is much quieter than another for background.
    """
    inside = valid(lengths, power.shape[1]).to(power.dtype)
    level = (power + TINY).sqrt().mean(2).square() * inside
    local = nearby(level, LEVEL_FRAMES) * inverse(nearby(inside, LEVEL_FRAMES))
    usual = level.sum(1, keepdim=True) / lengths.clamp_min(1)[:, None] + TINY
    gains = usual / (local + QUIETEST * usual)
    return torch.where(moving.any(1, keepdim=True), gains, 1)[..., None]


def _products(values: Tensor) -> tuple[Tensor, Tensor]:
    """Of each block's values with those of its neighbours, and with all others; summed nearby."""
    others = NEIGHBOURS * nearby(values), values.sum(1, keepdim=True)
    axes = range(2, values.ndim)
    near, far = (nearby((values * (other - values)).sum([*axes])) for other in others)
    return near, far


def nearby(values: Tensor, blocks: int = NEIGHBOURS) -> Tensor:
    """The moving mean of real (batch, block, ...) over blocks, with zeros outside."""
    return moving_mean(values, 1, blocks)


@fused(sums="block sample")
def _triangle(sums: Tensor) -> Tensor:
    """A mean per frame, in which the blocks around each count 1, 2, 3, 2 and 1 times."""
    near = [(3 - abs(k)) * window(sums, 1, k, sums.shape[1]) for k in range(-2, 3)]
    return sum(near[1:], near[0]) * (1 / (9 * BLOCK))


class InBlocks:
    """`Frames` whose filters change with the block: (batch · block, freq, source, mic)."""

    def __init__(self, frames: Frames) -> None:
        self.lengths, self.energy = frames.lengths, frames.energy
        self._blocks = cut_into_blocks(frames, BLOCK)
        self._like = frames.data.new_empty(frames.lengths.shape[0], 0, 0, frames.launcher.frames)

    def covariances(self, weight: Tensor) -> Tensor:
        """Packed, over each block and two on either side, for weights on the whole."""
        sums = self._blocks.scatter(split_blocks(weight, BLOCK))
        return _triangle(sums.flatten(1).unflatten(0, (weight.shape[0], -1))).reshape(sums.shape)

    def output(self, W: Tensor) -> Tensor:
        return joined_blocks(self._blocks.project(W).spectra(), self._like)

    def power(self, W: Tensor, pooled: bool) -> Tensor:
        return joined_blocks(self._blocks.power(W, pooled), self._like)

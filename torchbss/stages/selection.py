"""The channels that hear each talker best, where there are more than a filter can use."""

import torch
from torch import Tensor

from ..linalg import TINY, inverse
from ..ops import valid

MOST_CHANNELS = 8  # More would leave dereverberation too few taps.
FLOOR = 0.1  # the quantile of a channel's level that is taken for its noise


@torch.no_grad()
def ranked_channels(X: Tensor, lengths: Tensor, activity: Tensor, first: int) -> Tensor | None:
    """The best channels, (batch, talker, rank), or None if all can be used.

    A channel scores by its level while the talker speaks, over its noise and over its usual level.
    That does not depend on its gain. The reference comes `first`. `activity` is (batch, talker,
    frame).
    """
    if X.shape[2] <= MOST_CHANNELS:
        return None
    inside = valid(lengths, X.shape[3])[:, None]
    power = torch.view_as_real(X[:, 1::4].resolve_conj()).square().sum((1, 4)).nan_to_num() * inside
    levels = (power * inverse(power.amax((1, 2), keepdim=True)) + TINY).log()
    heard = power > 0
    usual = (levels * heard).sum(2) / heard.sum(2).clamp_min(1)
    rank = (FLOOR * heard.sum(2, keepdim=True)).long()
    floor = levels.masked_fill(~heard, 0).sort(2).values.gather(2, rank)[..., 0]
    alone = activity / activity.sum(1, keepdim=True).clamp_min(1) ** 4  # Overlaps count little.
    own = (alone * inverse(alone.sum(2, keepdim=True))) @ levels.mT
    scores = own - (usual + floor)[:, None] / 2
    scores[..., first] = torch.inf
    return scores.topk(MOST_CHANNELS).indices


def in_turn(ranked: Tensor) -> Tensor:
    """Channels for all talkers at once, (batch, rank): each one's best, then each one's second."""
    wishes = ranked.mT.flatten(1).tolist()
    return ranked.new_tensor([[*dict.fromkeys(row)][:MOST_CHANNELS] for row in wishes])

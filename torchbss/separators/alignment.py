"""Mending outputs that hold one talker below some frequency and another above it.

A prior that pools all bins is content with that, and no single bin gains by changing sides. But
neighbouring bins hear a talker at the same times, so such a seam shows as bands that disagree.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..linalg import inverse, norm2, unit
from ..ops import Frames

BANDS = 64  # at least, if there are so many bins
REACH = 32  # A cut is judged by this fraction of the spectrum on either side.
QUIET = 1e-3  # of an output's mean power; below it nobody has a share


def aligned(W: Tensor, frames: Frames, level: Tensor) -> Tensor:
    """Swap two rows of W on one side of the cut where that most raises the agreement, if any.

    W is (batch, freq, source, mic), and `frames` holds white data at the amplitudes `level`.
    """
    (_, bins, sources, _), rows = W.shape, unit(W.detach())
    power = replace(frames, data=frames.data.detach()).power(rows * inverse(level.detach()), False)
    power, width = _bands(power)
    S = _agreement(power, frames)
    kept = S.diagonal(dim1=2, dim2=3)
    gain = (S + S.mT) - (kept[..., None] + kept[..., None, :])  # zero for a row with itself
    best = gain.flatten(1).argmax(1).view(-1, 1, 1, 1)
    cut, first, second = best // sources**2 * width, best // sources % sources, best % sources
    own = torch.arange(sources, device=W.device)[:, None]
    order = torch.where(own == first, second, torch.where(own == second, first, own))
    swapped = W.gather(2, order.expand_as(W))
    smaller_side = (torch.arange(bins, device=W.device)[:, None, None] < cut) == (2 * cut < bins)
    both_live = ((norm2(rows) > 0) == (norm2(swapped.detach()) > 0)).all(2, keepdim=True)
    return torch.where(smaller_side & both_live, swapped, W)


def _bands(power: Tensor) -> tuple[Tensor, int]:
    """The mean power of bands of equal width, and that width. Left-over top bins are dropped."""
    width = 1
    while power.shape[1] >= 2 * BANDS:  # On a CPU, a sum over a short inner axis is far slower.
        power, width = power[:, :-1:2] + power[:, 1::2], 2 * width
    return power.contiguous() / width, width


def _agreement(power: Tensor, frames: Frames) -> Tensor:
    """The covariance of each output's share below each band with each one's from that band up.

    It is summed over frames, and is (batch, band, source, source).
    """
    bands, share = power.shape[1], power / (power.sum(2, keepdim=True) + QUIET)
    reach = max(bands // REACH, 1)
    sides = pad(share, (0, 0, 0, 0, reach, reach - 1)).unfold(1, reach, 1).sum(4)
    below, above = sides[:, :bands], sides[:, reach:]
    means = below.sum(3, keepdim=True) * above.sum(3)[:, :, None]
    return below @ above.mT - means * frames.inverse_length.real

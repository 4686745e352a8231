"""The constant separating vector (CSV) model, for a talker who moves.

J. Janský, Z. Koldovský, J. Málek, T. Kounovský and J. Čmejla, "Auxiliary function-based algorithm
for blind extraction of a moving speaker", 2022. The mixing vector differs in each block b of
frames, and one filter w serves all blocks. For the prior's weight g, the contrast of a bin is

    Σ_b log(wᴴV_b w / wᴴC_b w)        V_b = mean_b(g x xᴴ)        C_b = mean_b(x xᴴ)

Its gradient is that of the static model with V = Σ_b V_b / wᴴV_b w and C = Σ_b C_b / wᴴC_b w.
So the model only changes the weights of the frames.
"""

import torch
from torch import Tensor

from ..functional.filters import block_lengths, joined_blocks, split_blocks
from ..linalg import inverse
from ..ops import fused
from ..priors.weighting import Weighting, paired

SHRINKAGE = 0.1  # of each block's wᴴV_b w towards the mean, so that a pause cannot outweigh speech


def by_block(weighting: Weighting, v: Tensor, block: int, *static: Tensor) -> Tensor:
    """The weights of V and of C for a filter v on the white data, (batch, freq, 2, frame).

    `static` are those of the static model, if they are not the prior's and one.
    """
    frames = weighting.frames
    power = frames.power(v, pooled=False)
    if not static:
        weight = weighting.weigh(power.sum(1, keepdim=True) if weighting.pooled else power)
        static = weight, torch.ones_like(weight)
    counts = block_lengths(frames.lengths, power.shape[3], block)
    both = power, paired(*static)
    own, rows = (split_blocks(x, block).unflatten(0, counts.shape) for x in both)
    weights = _rescaled(own, rows, counts, frames.inverse_length, SHRINKAGE)
    return joined_blocks(weights.flatten(0, 1), power)


@fused(
    power="block freq 1 frame", weights="block freq 2 frame", counts="block", inverse_length="1 1 1"
)
def _rescaled(
    power: Tensor, weights: Tensor, counts: Tensor, inverse_length: Tensor, shrinkage: float
) -> Tensor:
    """Each block's weights over its weighted power, relative to that of the whole."""
    sums = (power * weights).sum(4, keepdim=True)
    usual = sums.sum(1, keepdim=True) * inverse_length.real[:, None]
    relative = sums / counts.clamp_min(1)[..., None, None, None] * inverse(usual)
    return (1 + shrinkage) / (relative + shrinkage) * weights

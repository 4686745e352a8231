"""Finding channels that crackle, click or drop out.

Such a fault is the least steady thing in a recording, so blind extraction would return it. A healthy
microphone may be quiet, far off or turned away, but what happens at it also happens at the others.
"""

import torch
from torch import Tensor

from ..linalg import diagonal, identity_like, inverse_root, unit
from ..ops import Frames, valid

LEAST_FRAMES, LEAST_BINS = 32, 32  # With fewer, chance alone looks like a fault.
QUIET = 1e-3  # Powers this far under their mean are not told apart.

# A burst is a rise in what the other channels cannot predict of a channel.
RISE = 3.0  # dB over their own such rise
BURSTS = 0.1  # the mean excess over that, in dB, from which a channel is suspect
SHARED = 0.5  # its correlation with the loudness at some other channel, if the source is real

# A dropout is a dip that neither the other channels nor the channel's usual spread explain.
DIP = 6.0  # dB
SPREADS = 5.0
RARE = 0.01  # the share of frames that must dip


@torch.no_grad()
def broken_channels(frames: Frames, C: Tensor, D: Tensor, live: Tensor, least: int) -> Tensor:
    """A mask (batch, mic), given covariances C, whitening matrices D and the `live` channels.

    Items with fewer than `least` live channels are left as they are.
    """
    if frames.bins < LEAST_BINS or live.shape[1] < least:
        return torch.zeros_like(live)
    unpredicted, heard = _envelopes(frames, C, D).split(live.shape[1], 1)
    counted = valid(frames.lengths, heard.shape[2])[:, None] & live[..., None]
    counted &= (heard * counted).sum(1, keepdim=True) > 0  # Digital silence says nothing.
    unpredicted, heard = (
        torch.where(counted, 10 * (power + QUIET).log10(), torch.nan)
        for power in (unpredicted, heard)
    )
    count, bursting = live.sum(1, keepdim=True), _bursts(unpredicted, heard)
    # It takes a majority to call a channel broken. Of a pair, blame the less steady.
    spread = _centred(unpredicted).square().sum(2)
    bursting &= torch.where(
        count > 2, 2 * bursting.sum(1, keepdim=True) < count, spread == spread.amax(1, keepdim=True)
    )
    broken = bursting | _dropouts(heard)
    enough = (counted.sum(2) >= LEAST_FRAMES) & (count >= least)
    return broken & enough & (broken.sum(1, keepdim=True) < count)


def _envelopes(frames: Frames, C: Tensor, D: Tensor) -> Tensor:
    """Per channel the power that the others cannot predict, then its whole power. Each averages one."""
    power = diagonal(C)[..., None]
    emphasis = (power * inverse_root(power.sum(1, keepdim=True)) ** 2).mean(2, keepdim=True).sqrt()
    emphasis = emphasis * inverse_root(emphasis.sum(1, keepdim=True)) ** 2
    rows = torch.cat([unit(D.mH) @ D, identity_like(C) * inverse_root(power)], 2)
    return frames.power((rows * emphasis.sqrt()).to(frames.dtype), pooled=True)[:, 0]


def _against_the_others(levels: Tensor) -> Tensor:
    """Levels (batch, mic, frame) less the median of the other channels, and less the usual gap."""
    mics = levels.shape[1]
    others = (torch.arange(mics)[:, None] + torch.arange(1, mics)) % mics
    gap = levels - levels[:, others.to(levels.device)].nanmedian(2).values
    return gap - _median(gap)


def _bursts(unpredicted: Tensor, heard: Tensor) -> Tensor:
    excess = (_against_the_others(unpredicted) - RISE).clamp_min(0).nanmean(2)
    correlation = (unit(_centred(unpredicted))[:, :, None] * unit(_centred(heard))[:, None]).sum(3)
    shared = (correlation * (1 - identity_like(correlation))).amax(2)
    return (excess > BURSTS) & (shared < SHARED)


def _dropouts(heard: Tensor) -> Tensor:
    gap = _against_the_others(heard)
    depth = torch.minimum(-gap, _median(heard) - heard)
    dips = (depth > DIP + SPREADS * _median(gap.abs())).sum(2)
    return dips >= (RARE * heard.isfinite().sum(2)).clamp_min(2)


def _median(levels: Tensor) -> Tensor:
    return levels.nanmedian(2, keepdim=True).values


def _centred(levels: Tensor) -> Tensor:
    return (levels - levels.nanmean(2, keepdim=True)).nan_to_num()

"""Finding channels that crackle, click or drop out.

Such a fault is the least steady thing in a recording, so blind extraction would return it. A
healthy microphone may be quiet, far off or turned away, but what happens there reaches the others.
"""

import torch
from torch import Tensor

from ..linalg import diagonal, identity_like, inverse_root, unit
from ..ops import Frames, valid

LEAST_FRAMES, LEAST_BINS = 16, 32  # With fewer, chance alone looks like a fault.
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
    # Neighbouring frames overlap, so every second one tells as much.
    powers = _envelopes(frames, C, D)[..., ::2].unflatten(1, (2, -1)).transpose(0, 1).contiguous()
    counted = valid((frames.lengths + 1) // 2, powers.shape[3])[:, None] & live[..., None]
    counted &= (powers[1] * counted).sum(1, keepdim=True) > 0  # Digital silence says nothing.
    levels = torch.where(counted, 10 * (powers + QUIET).log10(), torch.nan)
    gaps, centred = (
        _against_the_others(levels),
        (levels - levels.nanmean(3, keepdim=True)).nan_to_num(),
    )

    count, bursting = live.sum(1, keepdim=True), _bursts(gaps[0], *unit(centred))
    # It takes a majority to call a channel broken. Of a pair, blame the less steady.
    spread = centred[0].square().sum(2)
    bursting &= torch.where(
        count > 2, 2 * bursting.sum(1, keepdim=True) < count, spread == spread.amax(1, keepdim=True)
    )
    broken = bursting | _dropouts(gaps[1], levels[1])
    enough = (counted.sum(2) >= LEAST_FRAMES) & (count >= least)
    return broken & enough & (broken.sum(1, keepdim=True) < count)


def _envelopes(frames: Frames, C: Tensor, D: Tensor) -> Tensor:
    """Per channel what the others cannot predict, then all of it, as powers with a mean of one."""
    power = diagonal(C)[..., None]
    emphasis = (power * inverse_root(power.sum(1, keepdim=True)) ** 2).mean(2, keepdim=True).sqrt()
    emphasis = emphasis * inverse_root(emphasis.sum(1, keepdim=True)) ** 2
    rows = torch.cat([unit(D.mH) @ D, identity_like(C) * inverse_root(power)], 2)
    return frames.power((rows * emphasis.sqrt()).to(frames.dtype), pooled=True)[:, 0]


def _against_the_others(levels: Tensor) -> Tensor:
    """Levels (..., mic, frame) less the median of the other channels, and less the usual gap."""
    mics = torch.arange(levels.shape[-2], device=levels.device)
    others = (mics[:, None] + mics[1:]) % len(mics)
    gap = levels - levels.mT[..., others].nanmedian(-1).values.mT
    return gap - _median(gap)


def _bursts(gap: Tensor, unpredicted: Tensor, heard: Tensor) -> Tensor:
    """The last two have a mean of zero and a norm of one."""
    correlation = (unpredicted[:, :, None] * heard[:, None]).sum(3)
    shared = (correlation * (1 - identity_like(correlation))).amax(2)
    return ((gap - RISE).clamp_min(0).nanmean(2) > BURSTS) & (shared < SHARED)


def _dropouts(gap: Tensor, heard: Tensor) -> Tensor:
    depth = torch.minimum(-gap, _median(heard) - heard)
    dips = (depth > DIP + SPREADS * _median(gap.abs())).sum(2)
    return dips >= RARE * heard.isfinite().sum(2)


def _median(levels: Tensor) -> Tensor:
    return levels.nanmedian(-1, keepdim=True).values

"""Finding channels that crackle, click or drop out.

Such a fault is the least steady thing in a recording, so blind extraction would return it. A
healthy microphone may be quiet, far off or turned away, but what happens there reaches the others.
"""

import torch
from torch import Tensor

from .._util.axes import indices, positions, ranked
from .._util.branches import maybe
from .._util.checks import Lengths, check_count, check_lengths, check_spectra
from ..linalg import dot, inverse, norm2, off_diagonal, unit
from ..ops import Frames, fused
from .base import Stage
from .channels import Channels

STRIDE = 2  # Neighbouring frames overlap, so every second one tells as much.
LEAST_FRAMES, LEAST_BINS = 24, 32  # With fewer, chance alone looks like a fault.
QUIET = 1e-3  # Powers this far under their mean are not told apart.
AGREE = 2.0  # dB between two other channels, for them to bear witness

# A burst is a rise in what the other channels cannot predict of a channel.
RISE = 3.0  # dB over their own such rise
BURSTS = 0.1  # the mean excess over that, in dB, from which a channel is suspect
SHARED = 0.5  # A real source correlates more with the loudness at some other channel,
COHERENT = 2.5, 1.6  # and with their waveforms, in multiples of chance (the second for a pair),
SMOOTH = 0.3  # and with its own past, which counts where there are no witnesses.

# A dropout is a dip that neither the other channels nor the channel's usual spread explain.
DIP = 6.0  # dB
SPREADS = 5.0
RARE = 0.01  # the share of frames that must dip


class FaultDetector(Stage):
    """From spectra (batch, freq, mic, frame) to a mask of the broken channels, (batch, mic).

    Args:
        least_channels: An item with fewer live channels than this keeps them all.
    """

    def __init__(self, least_channels: int = 2) -> None:
        super().__init__()
        self.least_channels = check_count(least_channels, "least_channels", least=2)

    @torch.no_grad()
    def forward(self, X: Tensor, lengths: Lengths = None, found: Channels | None = None) -> Tensor:
        """A separator passes what it has `found` already."""
        found = found or Channels(check_spectra(X), check_lengths(lengths, X, "frame"))
        return _broken(found, self.least_channels)


def _broken(found: Channels, least: int) -> Tensor:
    live, frames = found.live, found.frames
    if frames.bins < LEAST_BINS or live.shape[1] < least:
        return torch.zeros_like(live)
    unpredicted, heard, _, emphasis = found.probes
    powers = unpredicted[..., ::STRIDE], heard[..., ::STRIDE]
    suspect, bursting, dipping, counted, excess, *centred = _suspects(*powers, frames.lengths, live)
    if not maybe(suspect):
        return suspect

    hot, count = excess[..., indices(heard, heard.shape[2]) // STRIDE], live.sum(1, keepdim=True)
    coherence = _coherence(frames, found.whiten, emphasis, hot, unpredicted, count)
    bursting &= coherence < torch.where(count > 2, *COHERENT)
    trusted = counted & ~(bursting | dipping)[..., None]
    witnesses = [_agree(part, trusted) for part in centred]
    bursting &= torch.where(count > 2, witnesses[0], _smoothness(unit(centred[0])) < SMOOTH)
    broken = bursting | (dipping & (witnesses[1] | (count == 2)))
    enough = (counted.sum(2) >= LEAST_FRAMES) & (count >= least)
    return broken & live & enough & (broken.sum(1, keepdim=True) < count)


@fused(unpredicted="mic frame", heard="mic frame", lengths="", live="mic")
def _suspects(unpredicted: Tensor, heard: Tensor, lengths: Tensor, live: Tensor) -> tuple:
    """The channels that burst or dip, and each kind alone. Then for each of their frames: whether
    it counts, by how many dB it bursts, and both its levels less their means.
    """
    counted = (STRIDE * positions(heard, 2) < lengths[:, None, None]) & live[..., None]
    counted = counted & ((heard * counted).sum(1, keepdim=True) > 0)  # Silence says nothing.
    levels = [
        torch.where(counted, 10 * (p + QUIET).log10(), torch.nan) for p in (unpredicted, heard)
    ]
    rise, gap = map(_against_the_others, levels)
    excess, dipping = (rise - RISE).clamp_min(0), _dropouts(gap, levels[1])
    centred = [_known(level - _mean(level)) for level in levels]
    bursting = (_mean(excess)[..., 0] > BURSTS) & (_shared(*map(unit, centred)) < SHARED)
    return bursting | dipping, bursting, dipping, counted, _known(excess), *centred


# In levels (batch, mic, frame), NaN stands for a frame that does not count.


def _known(levels: Tensor) -> Tensor:
    return levels.masked_fill(levels.isnan(), 0)


def _mean(levels: Tensor) -> Tensor:
    return _known(levels).sum(2, keepdim=True) / (~levels.isnan()).sum(2, keepdim=True)


def _median(levels: Tensor) -> Tensor:
    """The lower one."""
    return ranked(levels, 2, ((~levels.isnan()).sum(2, keepdim=True) - 1).clamp_min(0) // 2)


def _against_the_others(levels: Tensor) -> Tensor:
    """Less the median of the other channels, and less the usual gap."""
    count = (~levels.isnan()).sum(1, keepdim=True)
    middle = (count - 2).clamp_min(0) // 2
    lower, upper = ranked(levels, 1, middle), ranked(levels, 1, middle + 1)
    gap = torch.where(count > 1, levels - torch.where(levels > lower, lower, upper), torch.nan)
    return gap - _median(gap)


def _shared(unpredicted: Tensor, heard: Tensor) -> Tensor:
    """The best correlation with another channel, for levels of mean zero and norm one."""
    return off_diagonal(unpredicted @ heard.mT).amax(2)


def _dropouts(gap: Tensor, heard: Tensor) -> Tensor:
    fall = _median(heard) - heard
    deep = torch.minimum(-gap, fall) > DIP + SPREADS * _median(gap.abs())
    alone = fall + gap < DIP  # In a pause, any faint source can set the channels apart.
    return (deep & alone).sum(2) >= (RARE * (~heard.isnan()).sum(2)).clamp_min(1)


def _coherence(
    frames: Frames, D: Tensor, emphasis: Tensor, hot: Tensor, unpredicted: Tensor, count: Tensor
) -> Tensor:
    """How much of the other channels a channel's bursts explain, over what chance would."""
    own = unit(D.mH)
    moment = frames.moment(own @ D, hot[:, None]).to(D.dtype) @ D.mH
    along = dot(moment, own).real
    explained = (emphasis * (norm2(moment) * inverse(along) - along)).sum(1)[..., 0]
    chance = (hot**2 * unpredicted).sum(2) / (hot * unpredicted).sum(2)
    return explained * frames.lengths[:, None] / ((count - 1) * chance)


def _agree(levels: Tensor, counted: Tensor) -> Tensor:
    """Whether most of these channels go together, as they do not in a dry mix of many talkers."""
    eye = torch.eye(levels.shape[1], dtype=torch.bool, device=levels.device)
    frames, there = counted.sum(2).amax(1).view(-1, 1, 1), counted.any(2)
    pairs = there[:, :, None] & there[:, None] & ~eye
    close = pairs & ((levels[:, :, None] - levels[:, None]).square().sum(3) < AGREE**2 * frames)
    return (2 * close.sum((1, 2)) > pairs.sum((1, 2)))[:, None]


def _smoothness(levels: Tensor) -> Tensor:
    """The correlation of levels of norm one with themselves a frame's length earlier."""
    return (levels[..., 2:] * levels[..., :-2]).sum(2)

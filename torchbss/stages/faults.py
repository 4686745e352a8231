"""Finding channels that crackle, click or drop out.

Such a fault is the least steady thing in a recording, so blind extraction would return it. A
healthy microphone may be quiet, far off or turned away, but what happens there reaches the others.
"""

import torch
from torch import Tensor

from .._util.branches import maybe, worth_doing
from .._util.checks import Lengths, check_count, check_lengths, check_spectra
from ..linalg import diagonal, dot, identity_like, inverse, inverse_root, norm2, off_diagonal, unit
from ..ops import Frames, valid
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
        return _broken(
            found.frames, found.covariance, found.whiten, found.live, self.least_channels
        )


def _broken(frames: Frames, C: Tensor, D: Tensor, live: Tensor, least: int) -> Tensor:
    if frames.bins < LEAST_BINS or live.shape[1] < least:
        return torch.zeros_like(live)
    power = diagonal(C)[..., None]
    emphasis = (power * inverse(power.sum(1, keepdim=True))).mean(2, keepdim=True).sqrt()
    emphasis = emphasis * inverse(emphasis.sum(1, keepdim=True))
    # Per channel, what the others cannot predict and then all of it, as powers with a mean of one.
    rows = torch.cat([unit(D.mH) @ D, identity_like(C) * inverse_root(power)], 2)
    both = frames.power(rows * emphasis.sqrt(), pooled=True)[:, 0]
    powers = torch.stack(both[..., ::STRIDE].chunk(2, 1))

    counted = valid(frames.lengths, both.shape[2])[:, None, ::STRIDE] & live[..., None]
    counted &= (powers[1] * counted).sum(1, keepdim=True) > 0  # Digital silence says nothing.
    levels = torch.where(counted, 10 * (powers + QUIET).log10(), torch.nan)
    gaps = _against_the_others(levels)
    excess, dipping = (gaps[0] - RISE).clamp_min(0), _dropouts(gaps[1], levels[1])
    bursting = excess.nanmean(2) > BURSTS
    if not worth_doing(bursting | dipping):
        return bursting
    centred, count = (levels - levels.nanmean(3, keepdim=True)).nan_to_num(), live.sum(1, True)
    bursting &= _shared(*unit(centred)) < SHARED
    if not maybe(bursting | dipping):
        return bursting

    hot = excess.nan_to_num()[..., torch.arange(both.shape[2], device=C.device) // STRIDE]
    coherence = _coherence(frames, D, emphasis, hot, both.chunk(2, 1)[0], count)
    bursting &= coherence < torch.where(count > 2, *COHERENT)
    trusted = counted & ~(bursting | dipping)[..., None]
    witnesses = [_agree(part, trusted) for part in centred]
    bursting &= torch.where(count > 2, witnesses[0], _smoothness(unit(centred[0])) < SMOOTH)
    broken = bursting | (dipping & (witnesses[1] | (count == 2)))
    enough = (counted.sum(2) >= LEAST_FRAMES) & (count >= least)
    return broken & live & enough & (broken.sum(1, keepdim=True) < count)


def _median(levels: Tensor) -> Tensor:
    """The lower median of what is not NaN. CUDA's `nanmedian` has no deterministic form."""
    if not torch.are_deterministic_algorithms_enabled():
        return levels.nanmedian(-1, keepdim=True).values
    middle = ((~levels.isnan()).sum(-1, keepdim=True) - 1).clamp_min(0) // 2
    return levels.sort(-1).values.gather(-1, middle)


def _against_the_others(levels: Tensor) -> Tensor:
    """Levels (..., mic, frame) less the median of the other channels, and less the usual gap."""
    ranked = levels.sort(-2).values  # NaN comes last.
    middle = ((levels.isfinite().sum(-2, keepdim=True) - 2) // 2).clamp_min(0)
    lower, upper = ranked.gather(-2, middle), ranked.gather(-2, middle + 1)
    gap = levels - torch.where(levels > lower, lower, upper)
    return gap - _median(gap)


def _shared(unpredicted: Tensor, heard: Tensor) -> Tensor:
    """The best correlation with another channel, for levels of mean zero and norm one."""
    correlation = (unpredicted[:, :, None] * heard[:, None]).sum(3)
    return off_diagonal(correlation).amax(2)


def _dropouts(gap: Tensor, heard: Tensor) -> Tensor:
    usual, spread = _median(torch.stack([heard, gap.abs()]))
    fall = usual - heard
    deep = torch.minimum(-gap, fall) > DIP + SPREADS * spread
    alone = fall + gap < DIP  # In a pause, any faint source can set the channels apart.
    return (deep & alone).sum(2) >= (RARE * heard.isfinite().sum(2)).clamp_min(1)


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

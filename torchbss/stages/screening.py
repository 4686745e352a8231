"""Which channels to leave out, and which of the others hear the talker."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from .._util.axes import positions, ranked
from .._util.branches import maybe
from ..linalg import abs2, inverse
from ..ops import cleared, fused
from .base import call
from .channels import Channels
from .faults import FaultDetector
from .loudness import Loudness
from .processed import processed_channels

# From powers (item, frame, freq) and lengths to how clearly each item holds speech, in dB.
Clarity = Callable[[Tensor, Tensor], Tensor]

# Loudness varies by about 4.3 dB over the number of bins in steady noise. In multiples of that:
STEADY, LIVELY = 4.0, 10.0  # A channel under the first hears nothing, if one is over the second.
QUANTILES = 0.15, 0.85  # The range between them ignores rare knocks.
WIDER = 9.0  # dB more of that range marks a microphone at the talker's mouth
UNLIKE = 1.0  # dB between two channels' loudness, from which the speech prior hears both
CLEARER = 8.0  # dB by which the second must then be clearer
AUDIBLE, CLOSE = -17.0, 12.0  # the least dB of clarity for that; the second if it looks broken


def screen_channels(
    found: Channels, screen: nn.Module, X: Tensor, lengths: Tensor, clarity: Clarity | None
) -> Tensor:
    """Leave out the channels that would do harm. Returns those that hear the talker badly.

    Those stay in use, since they tell of the noise, but none of them becomes the reference.
    """
    processed, deaf = _sorted_out(found, screen, X, lengths, clarity)
    found.leave_out(processed)  # The new whitening must have its gradient.
    return deaf


@torch.no_grad()
def _sorted_out(
    found: Channels, screen: nn.Module, X: Tensor, lengths: Tensor, clarity: Clarity | None
) -> tuple[Tensor, Tensor]:
    """Mark the broken channels, and return the processed and the deaf ones."""
    is_ours, loudness = isinstance(screen, FaultDetector), Loudness.of(found)
    found.mark_broken(call(screen, X, lengths, *[found] * is_ours))
    processed = processed_channels(X, found, loudness) if is_ours else found.processed
    masks = found.live, found.broken, processed
    good, deaf = _deaf(*loudness[:4], *masks, X.shape[1], clarity is None)
    if clarity is None or X.shape[2] == 1:
        return processed, deaf
    asked, pair, least, nearer = _unlike(loudness.distances, good, *masks, is_ours)
    if maybe(asked):
        wins = asked & _second_is_clearer(X, found.frames.lengths, pair, least, clarity)
        clearer = wins & (positions(deaf, 1) == pair[:, 1:])
        found.broken = found.broken & ~clearer
        deaf = (deaf | (wins & nearer)) & ~clearer
    return processed, deaf


@fused(
    levels="mic frame",
    counted="1 frame",
    total="1 1",
    means="mic 1",
    live="mic",
    broken="mic",
    processed="mic",
)
def _deaf(
    levels: Tensor,
    counted: Tensor,
    total: Tensor,
    means: Tensor,
    live: Tensor,
    broken: Tensor,
    processed: Tensor,
    bins: int,
    by_range: bool,
) -> tuple[Tensor, Tensor]:
    """From the fields of `Loudness`: the channels in use that hear well, and those that do not."""
    used = live & ~broken & ~processed
    # Some give only hiss or hum, while another hears something.
    swing = -means[..., 0] * used * (bins / 4.3)
    deaf = (swing < STEADY) & (swing.amax(1, keepdim=True) > LIVELY)
    if by_range:  # The pauses of some are far less deep than another's.
        levels = levels.masked_fill(~counted, 1e3)
        low, high = (ranked(levels, 2, (share * total).long()) for share in QUANTILES)
        span = (high - low)[..., 0] * used
        deaf = deaf | (span < span.amax(1, keepdim=True) - WIDER)
    deaf = deaf & used & (used & ~deaf).any(1, keepdim=True)
    return used & ~deaf, deaf


@fused(distances="mic mic", good="mic", live="mic", broken="mic", processed="mic")
def _unlike(
    distances: Tensor, good: Tensor, live: Tensor, broken: Tensor, processed: Tensor, doubt: bool
) -> tuple[Tensor, ...]:
    """Whether the prior is to compare the first good channel and the one that is least like it.

    Then those two, the least clarity that the second needs, and the channels that are more like
    the first. With `doubt` the second may be broken, as a headset's pauses and bursts can look.
    """

    def from_channel(channel: Tensor) -> Tensor:
        return (distances * (positions(good, 1) == channel)[..., None]).sum(1)

    first = good.long().argmax(1, keepdim=True)
    gaps = from_channel(first) * (live & ~processed & (~broken | doubt))
    second = gaps.argmax(1, keepdim=True)
    least = torch.where(broken, CLOSE, AUDIBLE).gather(1, second)
    nearer = from_channel(first) < from_channel(second)
    return gaps.amax(1, keepdim=True) > UNLIKE, torch.cat([first, second], 1), least, nearer


def _second_is_clearer(
    X: Tensor, lengths: Tensor, pair: Tensor, least: Tensor, clarity: Clarity
) -> Tensor:
    channels = pair[:, None, :, None].expand(-1, X.shape[1], -1, X.shape[3])
    both = cleared(X.gather(2, channels), lengths)
    power = abs2(both * inverse(both.abs().amax((1, 3), keepdim=True))).permute(0, 2, 3, 1)
    each = clarity(power.flatten(0, 1), lengths[:, None].expand(-1, 2).flatten()).view(-1, 2)
    return each[:, 1:] > torch.maximum(each[:, :1] + CLEARER, least)

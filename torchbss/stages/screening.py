"""Which channels to leave out, and which of the others hear the talker."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from .._util.branches import maybe
from ..linalg import abs2, inverse
from ..ops import cleared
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
    live, lengths = found.live & ~found.broken, found.frames.lengths
    processed = processed_channels(X, lengths, loudness, live) if is_ours else found.processed
    live = live & ~processed
    deaf = _steady(loudness, live, X.shape[1])
    deaf = deaf | _distant(loudness, live) if clarity is None else deaf
    deaf = deaf & live & (live & ~deaf).any(1, keepdim=True)
    if clarity is not None and X.shape[2] > 1:
        # A headset's pauses and bursts can look like faults.
        candidates = (found.live if is_ours else live) & ~processed
        least = torch.where(found.broken, CLOSE, AUDIBLE).masked_fill(~candidates, torch.inf)
        clearer, others = _clearer(X, lengths, loudness, live & ~deaf, least, clarity)
        found.broken = found.broken & ~clearer
        deaf = (deaf | others) & ~clearer
    return processed, deaf


def _steady(loudness: Loudness, live: Tensor, bins: int) -> Tensor:
    """Channels that give only hiss or hum, while another hears something."""
    swing = -loudness.means[..., 0] * live * (bins / 4.3)
    return (swing < STEADY) & (swing.amax(1, keepdim=True) > LIVELY)


def _distant(loudness: Loudness, live: Tensor) -> Tensor:
    """Channels whose pauses are far less deep than another's."""
    ranks = torch.cat([(share * loudness.total).long() for share in QUANTILES], 2)
    ranked = loudness.levels.masked_fill(~loudness.counted, 1e3).sort(2).values
    span = ranked.gather(2, ranks.expand(-1, live.shape[1], -1))
    span = (span[..., 1] - span[..., 0]) * live
    return span < span.amax(1, keepdim=True) - WIDER


def _clearer(
    X: Tensor, lengths: Tensor, loudness: Loudness, good: Tensor, least: Tensor, clarity: Clarity
) -> tuple[Tensor, Tensor]:
    """Ask the prior about the first `good` channel and the one that is least like it.

    Where the second is clearer, and has its `least` clarity, returns masks of it and of the
    channels that are more like the first.
    """
    first = good.byte().argmax(1, keepdim=True)

    def from_channel(channel: Tensor) -> Tensor:
        return loudness.distances.gather(1, channel[..., None].expand(-1, -1, X.shape[2]))[:, 0]

    most, second = (from_channel(first) * least.isfinite()).max(1, keepdim=True)
    if not maybe(asked := most > UNLIKE):
        return torch.zeros_like(good), torch.zeros_like(good)
    both = torch.cat([first, second], 1)[:, None, :, None].expand(-1, X.shape[1], -1, X.shape[3])
    pair = cleared(X.gather(2, both), lengths)
    power = abs2(pair * inverse(pair.abs().amax((1, 3), keepdim=True))).permute(0, 2, 3, 1)
    each = clarity(power.flatten(0, 1), lengths[:, None].expand(-1, 2).flatten()).view(-1, 2)
    wins = asked & (each[:, 1:] > torch.maximum(each[:, :1] + CLEARER, least.gather(1, second)))
    is_second = torch.arange(X.shape[2], device=X.device) == second
    return wins & is_second, wins & (from_channel(first) < from_channel(second))

"""A source prior that is learned."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.nn.functional import conv2d, pad, silu

from .._util.checks import check_count, check_range
from .._util.eager import tracked, without_autocast
from ..ops import valid
from ..ops.fusion import is_observed

BAND = 4  # bins that the network takes together
QUIET = 1e-3  # Powers this far under their bin's mean are not told apart.
REACH = 6.0  # The network changes a weight by at most e to this power.


class Neural(nn.Module):
    """`Gauss`, corrected in each bin and frame by a small convolutional network.

    It looks at one output at a time, so it serves any number of microphones and sources. Its state
    is that output at the start, since what the filter has taken out since then was noise.
    Untrained, it changes nothing.

    Args:
        channels: The network's width.
        layers: Its depth. Each layer looks twice as far as the last, in time and in frequency.
        floor: As for `Gauss`.
    """

    ragged = True

    def __init__(self, channels: int = 16, layers: int = 6, floor: float = 0.05) -> None:
        super().__init__()
        self.channels = check_count(channels, "channels", least=1)
        self.layers, self.floor = check_count(layers, "layers"), check_range(floor, "floor")
        self.into_bands = nn.Conv2d(3, channels, (3, 2 * BAND), (1, BAND), (1, BAND // 2))
        self.blocks = nn.ModuleList(DilatedBlock(channels, 2 ** (k % 6)) for k in range(layers))
        self.out_of_bands = nn.Linear(channels, 2 * BAND)
        nn.init.zeros_(self.out_of_bands.weight)
        nn.init.zeros_(self.out_of_bands.bias)

    def forward(
        self, power: Tensor, first: Tensor | None = None, *, lengths: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        batch, bins, sources, frames = power.shape
        lengths = torch.full((batch,), frames, device=power.device) if lengths is None else lengths
        P = (
            power.permute(0, 2, 3, 1)
            .flatten(0, 1)
            .to(torch.promote_types(power.dtype, torch.float))
        )
        time = Time(lengths[:, None].expand(-1, sources).flatten(), frames, P.dtype)

        pooled = P.mean(2, keepdim=True)
        loudness = (pooled + self.floor).log()
        level = (P / (time.mean(P) + QUIET**4) + QUIET).log()
        first = level if first is None else first
        clues = torch.broadcast_tensors(level / 2 + 0.7, (level - first) / 2, loudness)
        offset, slope = (
            self._network(torch.stack(clues, 3), time)[:, :, :bins].to(P.dtype).unbind(3)
        )

        change = offset + 0.3 * slope * (level + 1)
        change = change - time.mean(change)  # A bin's scale is free, and would drift to the limit.
        weight = (REACH * (change / REACH).tanh() - loudness).exp()
        return weight.unflatten(0, (batch, sources)).permute(0, 3, 1, 2), first

    def _network(self, clues: Tensor, time: "Time") -> Tensor:
        """From (item, frame, bin, clue) to (item, frame, at least as many bins, 2)."""
        clues = pad(time.masked(clues), (0, 0, 0, -clues.shape[2] % BAND))
        with torch.autocast("cpu", enabled=False):  # It gains nothing, and some widths crash.
            h = _convolve(self.into_bands, clues.to(self.into_bands.weight.dtype))
            for block in self.blocks:
                h = h + block(time.masked(silu(h)), time)
            found = self.out_of_bands(silu(h))
        return found.unflatten(3, (BAND, 2)).flatten(2, 3)


class Time:
    """The valid frames of tensors (item, frame, ...)."""

    def __init__(self, lengths: Tensor, frames: int, dtype: torch.dtype) -> None:
        self.inside = valid(lengths, frames)
        self.share = self.inside / lengths.clamp_min(1)[:, None].to(dtype)

    def masked(self, values: Tensor) -> Tensor:
        return values * self.inside[..., None, None]

    def mean(self, values: Tensor) -> Tensor:
        with without_autocast(values):  # A sum of powers would overflow half precision.
            found = self.share[:, None].to(values.dtype) @ values.flatten(2)
        return found.unflatten(2, values.shape[2:])


class DilatedBlock(nn.Module):
    """What the neighbours, the frame and the band say; on (item, frame, band, channel)."""

    def __init__(self, channels: int, spacing: int) -> None:
        super().__init__()
        self.near = nn.Conv2d(channels, channels, 3, padding=spacing, dilation=spacing)
        self.frame = nn.Linear(channels, channels, bias=False)
        self.band = nn.Linear(channels, channels, bias=False)

    def forward(self, h: Tensor, time: Time) -> Tensor:
        return (
            _convolve(self.near, h) + self.frame(h.mean(2, keepdim=True)) + self.band(time.mean(h))
        )


def _convolve(layer: nn.Conv2d, h: Tensor) -> Tensor:
    if h.is_cpu and layer.dilation[0] > 1 and tracked(layer.weight) and not is_observed():
        return _Dilated.apply(h, layer.weight, layer.dilation[0]) + layer.bias
    return layer(h.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class _Dilated(Function):
    """A 3 by 3 convolution. torch's own gradient of its weight is up to 15 times slower."""

    @staticmethod
    def forward(ctx: Any, h: Tensor, weight: Tensor, spacing: int) -> Tensor:
        ctx.save_for_backward(h, weight)
        ctx.spacing = spacing
        return _near(h, weight, spacing)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        (h, weight), d = ctx.saved_tensors, ctx.spacing
        # With zeros after each row and each item, a neighbour is a fixed number of entries away.
        x, dy = (pad(part, (0, 0, 0, d, 0, d)).flatten(0, 2) for part in (h, grad))
        shifts = (d * (t * (h.shape[2] + d) + f) for t in (-1, 0, 1) for f in (-1, 0, 1))
        taps = [dy[-n:].T @ x[:n] if n < 0 else dy[: len(x) - n].T @ x[n:] for n in shifts]
        dh = _near(grad, weight.flip(2, 3).transpose(0, 1), d)
        return dh, torch.stack(taps, 2).view_as(weight), None


def _near(h: Tensor, weight: Tensor, spacing: int) -> Tensor:
    return conv2d(h.permute(0, 3, 1, 2), weight, None, 1, spacing, spacing).permute(0, 2, 3, 1)

"""The network that knows speech. It sees powers only, so no array or polarity is new to it.

A trunk reads whole spectra, two frames at a time, and looks a second to either side. A very small
network, shared by all bands, then joins what the trunk says to the detail of each band and frame.
"""

from collections.abc import Callable
from inspect import unwrap
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, layer_norm, silu

from ..._util.axes import perceptron, window
from ..._util.eager import tracked
from ...linalg import inverse
from ...ops import fused, valid
from ...ops.backends import for_loops
from .bands import BANDS

WIDTH, GATED, TAPS = 192, 256, 5
DILATIONS = 1, 2, 4, 8, 1, 2
CONTEXT, HIDDEN = 4, 16  # values per band from the trunk, and the width of the shared network
# What that network sees: (signal, frames later, bands higher).
NEIGHBOURS = (
    *((0, lag, 0) for lag in (-4, -2, -1, 0, 1, 2)),
    *((signal, 0, band) for signal in (0, 1) for band in (-1, 1)),
    *((signal, lag, 0) for signal in (1, 2) for lag in (-1, 0, 1)),
)
MOST_MICS, MOST_FRAMES = 8, 400  # It has seen no more, so it is not told of more.
QUIET = 1e-7, 1e-4, 1e-2  # Each signal's powers under this share of its scale are not told apart.


class Logits(NamedTuple):
    gain: Tensor  # (batch, frame, band): of the talker's share of the output's amplitude
    filters: Tensor  # (batch, 4, frame, band): blend, and prediction, noise and target weights
    loading: Tensor  # (batch, 3, band): of the prediction's first tap, its others, and the filter
    facts: Tensor  # (batch, 2): that there is speech, and that several talk at once
    quick: Tensor | None = None  # (batch, 2, frame, band): a causal network's earlier gains


class Layers(nn.Module):
    """Those of the batch network and of the causal one.

    Args:
        block: Makes a block of the trunk from its dilation.
        context: The values per band that the trunk gives.
        shared: The inputs, the width and the gains of the shared network.
    """

    def __init__(
        self, block: Callable[[int], nn.Module], context: int, shared: tuple[int, int, int]
    ) -> None:
        super().__init__()
        inputs, hidden, gains = shared
        self.frames, self.means = nn.Linear(3 * BANDS, WIDTH), nn.Linear(2 * BANDS + 2, WIDTH)
        self.blocks = nn.ModuleList(map(block, DILATIONS))
        self.context = nn.Linear(WIDTH, context * BANDS)
        self.shared = nn.Linear(inputs, hidden)
        self.gain, self.filters = nn.Linear(hidden, gains), nn.Linear(hidden, 4)
        self.loading, self.facts = nn.Linear(WIDTH, 3 * BANDS), nn.Linear(WIDTH, 2)


class SpeechNetwork(Layers):
    def __init__(self) -> None:
        super().__init__(GatedBlock, CONTEXT, (len(NEIGHBOURS) + CONTEXT, HIDDEN, 1))
        for parameter in (*self.filters.parameters(), *self.loading.parameters()):
            nn.init.zeros_(parameter)

    def forward(self, power: Tensor, lengths: Tensor, mics: Tensor) -> Logits:
        """From `power`, (batch, 3, frame, band), with zero padding, of three signals:

        a filter's output; what the filter rejects, on white data; and what it took out of the
        reference microphone. `mics`, (batch,), counts the channels that the filter had.
        """
        batch, _, frames, _ = power.shape
        padded, known, inside, share = _inputs(power, lengths, mics)
        pairs = padded[:, :, 4 : frames + 4 : 2, 1:-1] + padded[:, :, 5 : frames + 5 : 2, 1:-1]
        h = self.frames(pairs.transpose(1, 2).flatten(2)) + self.means(known)[:, None]
        for block in self.blocks:
            h = h + block(layer_norm(h, [WIDTH]) * inside, share)
        h = layer_norm(h, [WIDTH])

        context = self.context(h).unflatten(2, (CONTEXT, BANDS)).transpose(1, 2)
        context = context.index_select(2, torch.arange(frames, device=h.device) // 2)
        first, last = (self.shared.weight, self.shared.bias), joined(self.gain, self.filters)
        # A GPU has too few registers for so many weights, and their gradients are matrix products.
        as_kernel = for_loops(h) == "numba" and not tracked(*first, *last)
        run = _each_band if as_kernel else unwrap(_each_band)
        found, whole = run(padded, context, *(p[None] for p in (*first, *last))), (share @ h)[:, 0]
        loading = self.loading(whole).view(batch, 3, BANDS)
        return Logits(found[:, 0] + context[:, 0], found[:, 1:], loading, self.facts(whole))


class GatedBlock(nn.Module):
    """A dilated mix over time, the mean over time, and a gated linear layer."""

    def __init__(self, dilation: int) -> None:
        super().__init__()
        self.dilation = dilation
        self.taps, self.mean = (nn.Parameter(torch.empty(WIDTH, *n)) for n in ([TAPS], []))
        if not self.taps.is_meta:  # Arithmetic there would import the compiler, which is slow.
            nn.init.normal_(self.taps, std=0.3).detach()[:, TAPS // 2] += 1
            nn.init.normal_(self.mean, std=0.3)
        self.into, self.out_of = nn.Linear(WIDTH, 2 * GATED), nn.Linear(GATED, WIDTH)

    def forward(self, h: Tensor, share: Tensor) -> Tensor:
        """h is (batch, step, width), and `share`, (batch, 1, step), takes its mean."""
        image, reach = h[:, None].permute(0, 3, 1, 2), (0, self.dilation * (TAPS // 2))
        near = conv2d(image, self.taps[:, None, None], None, 1, reach, (1, self.dilation), WIDTH)
        gate, value = self.into(near[:, :, 0].mT.addcmul(self.mean, share @ h)).chunk(2, 2)
        return self.out_of(silu(gate) * value)


def joined(*layers: nn.Linear) -> tuple[Tensor, Tensor]:
    """The weight and bias of one layer that has the outputs of all."""
    return torch.cat([k.weight for k in layers]), torch.cat([k.bias for k in layers])


@fused(
    padded="3 padded_frame padded_freq",
    context=f"{CONTEXT} frame freq",
    first=f"{HIDDEN} {len(NEIGHBOURS) + CONTEXT}",
    first_bias=f"{HIDDEN}",
    last=f"5 {HIDDEN}",
    last_bias="5",
)
def _each_band(
    padded: Tensor,
    context: Tensor,
    first: Tensor,
    first_bias: Tensor,
    last: Tensor,
    last_bias: Tensor,
) -> Tensor:
    """The shared network: its part in the logit of the gain, and then the filters' logits."""
    frames, bands = context.shape[2:]
    near = [padded[:, s].narrow(1, 4 + t, frames).narrow(2, 1 + f, bands) for s, t, f in NEIGHBOURS]
    inputs = torch.stack([*near, *(context[:, k] for k in range(CONTEXT))], 1)
    return perceptron(inputs, (first, first_bias), (last, last_bias))


@fused(power="3 frame freq", lengths="", mics="")
def _inputs(power: Tensor, lengths: Tensor, mics: Tensor) -> tuple[Tensor, ...]:
    """The padded `_levels`; what is known of the whole; and the trunk's steps, as a mask and as
    shares of a mean.
    """
    (_, _, frames, bands), (levels, means) = power.shape, _levels(power)
    padded = [window(window(part, 1, -4, frames + 7), 2, -1, bands + 2) for part in levels]
    sizes = mics.clamp(1, MOST_MICS), lengths.clamp(1, MOST_FRAMES)
    known = [*means, *(size.to(power.dtype).log()[:, None] - 1 for size in sizes)]
    inside = valid((lengths + 1) // 2, (frames + 1) // 2)[..., None].to(power.dtype)
    share = inside * inverse(inside.sum(1, keepdim=True))
    return torch.stack(padded, 1), torch.cat(known, 1), inside, share.mT


def _levels(power: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Logarithms that no gain or equaliser changes, and the mean spectra that they leave out."""
    output, rejected, removed = (power[:, signal] for signal in range(3))
    sounding = (output.sum(2, keepdim=True) > 0).to(power.dtype)  # Digital silence says nothing.
    share = (sounding * inverse(sounding.sum(1, keepdim=True))).mT
    scale = inverse((share @ output).mean(2, keepdim=True))
    output, rejected = (output * scale + QUIET[0]).log(), (rejected + QUIET[1]).log()
    usual, usually_rejected = share @ output, share @ rejected
    removed = (removed * (scale * (-usual).exp() / QUIET[2]) + 1).log()
    levels = output - usual, rejected - usually_rejected, removed / 2
    means = [(mean[:, 0] + 5) / 4 for mean in (usual, usually_rejected)]
    return [level * (sounding / 3) for level in levels], means

"""The causal form of the network that knows speech, for streams.

Its layers are those of `SpeechNetwork`. Its means run over the last two seconds and not over the
recording, so nothing louder or older than that can hold it back. Each frame settles the verdict on
the frame `SETTLED` before it, and gives quicker gains for the filters that cannot wait so long.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, pad, silu

from ..._util.axes import perceptron
from ..._util.constants import kept
from ...linalg import inverse
from ...ops.direct import arrays, launch, may_launch
from .bands import BANDS
from .network import (
    CONTEXT,
    DILATIONS,
    GATED,
    HIDDEN,
    MOST_MICS,
    NEIGHBOURS,
    QUIET,
    WIDTH,
    Layers,
    Logits,
    SpeechNetwork,
    joined,
)

SETTLED, AHEAD = 2, 2  # frames before and after the newest one, for which gains are given
SPAN = 128  # frames in a mean
HEADS = 7  # as `CausalNetwork.forward` lists them
WIDER = 24  # the width of the shared network
# What that network sees: (signal, frames after the settled one, bands higher).
NEAR = *NEIGHBOURS, (0, 2, -1), (0, 2, 1), (1, 2, 0), (2, 2, 0)
REACH = 6  # the frames before the newest one among those


class Past(NamedTuple):
    """What the network keeps of a stream, which starts from zeros."""

    logs: Tensor  # (batch, SPAN, 2 · band + 2): log powers, log level, and whether there was sound
    levels: Tensor  # (batch, REACH, 3, band + 2): the shared network's inputs
    steps: Tensor  # (batch, block + 1, SPAN / 2, width): each block's input, and the trunk's output
    context: Tensor  # (batch, 1, CONTEXT + 2, band): what the trunk last said

    @classmethod
    def fresh(cls, like: Tensor) -> "Past":
        logs, levels = (SPAN, 2 * BANDS + 2), (REACH, 3, BANDS + 2)
        steps, context = (len(DILATIONS) + 1, SPAN // 2, WIDTH), (1, CONTEXT + 2, BANDS)
        return cls(*(like.new_zeros(len(like), *size) for size in (logs, levels, steps, context)))


class CausalNetwork(Layers):
    def __init__(self) -> None:
        super().__init__(CausalBlock, CONTEXT + 2, (len(NEAR) + CONTEXT + 1, WIDER, 3))
        self.frozen: list | None = None

    def freeze(self) -> None:
        """Let the CPU's kernel take over, with a copy of the weights as they are now."""
        stacked = map(torch.stack, zip(*(block.parameters() for block in self.blocks), strict=True))
        blocks = torch.tensor(DILATIONS), *stacked
        ends = joined(self.context), joined(self.shared), joined(self.gain, self.filters)
        inputs = (
            torch.cat([self.frames.weight, self.means.weight], 1),
            self.frames.bias + self.means.bias,
        )
        near = torch.tensor([(s, REACH - SETTLED + t, 1 + f) for s, t, f in NEAR])
        self.frozen = [
            *arrays((torch.tensor(QUIET, dtype=torch.float32), near, inputs, blocks, *ends))
        ]

    @torch.no_grad()
    def start_from(self, batch: SpeechNetwork) -> None:
        """Take the batch network's weights, with the present in the place of the future."""
        own, theirs = self.state_dict(), batch.state_dict()
        for name, weight in theirs.items():
            if name.endswith("taps"):
                weight = torch.cat([weight[:, :2], weight[:, 2:].sum(1, keepdim=True)], 1).T
            elif name.startswith("context"):
                weight = torch.cat([weight, weight[:BANDS], weight[:BANDS]])
            elif name == "shared.weight":
                seen, said = weight.split(len(NEIGHBOURS), 1)
                weight = torch.cat([pad(seen, (0, len(NEAR) - len(NEIGHBOURS))), said], 1)
                weight = pad(weight, (0, 1))
            elif name in ("gain.weight", "filters.weight"):
                weight = pad(weight, (0, WIDER - HIDDEN))
            own[name][: HIDDEN if name.startswith("shared") else None] = weight

    def whole(self, power: Tensor, mics: Tensor) -> Logits:
        """A recording with no padding, as `SpeechNetwork` takes it."""
        power = pad(power.transpose(1, 2), (0, 0, 0, 0, 0, SETTLED))
        found, past = self(power, mics, Past.fresh(power), 0)
        settled = found[:, SETTLED:].transpose(1, 2)
        quick = found[:, :-SETTLED, 1:3].transpose(1, 2)
        return Logits(settled[:, 0], settled[:, 3:], *self.lately(past), quick)

    def lately(self, past: Past) -> tuple[Tensor, Tensor]:
        """The logits of the loadings and the facts."""
        sounding = past.logs[:, None, ::2, -1]
        mean = (sounding * inverse(sounding.sum(2, keepdim=True)) @ past.steps[:, -1])[:, 0]
        return self.loading(mean).view(-1, 3, BANDS), self.facts(mean)

    def forward(self, power: Tensor, mics: Tensor, past: Past, odd: int) -> tuple[Tensor, Past]:
        """From powers (batch, frame, 3, band) to logits (batch, frame, 7, band).

        Those are the settled gain, the gains for this frame and for the one `AHEAD`, and the
        settled `Logits.filters`. The trunk steps after every second frame; `odd` says whether it
        already has the first of a pair.
        """
        batch, frames = power.shape[:2]
        if self.frozen is not None and may_launch(power, *past):
            found = power.new_empty(batch, frames, HEADS, BANDS)
            changing = len(past) if frames + odd > 1 else 2
            after = Past(*(v.new_empty(v.shape) for v in past[:changing]), *past[changing:])
            given = power, mics.clamp(1, MOST_MICS).to(power.dtype), odd, found
            launch("causal.advance", self.frozen, given, past, after)
            return found, after
        levels, means, share, logs = _levels(power, past.logs)
        levels = torch.cat([past.levels, levels], 1)
        context, steps = past.context, past.steps
        if frames + odd > 1:
            ends = slice(1 - odd, None, 2)
            pairs = (levels[:, REACH - 1 : -1][:, ends] + levels[:, REACH:][:, ends])[..., 1:-1]
            share = share[:, ends]
            said, steps = self._trunk(pairs.flatten(2), means[:, ends], share, mics, steps, odd)
            context = torch.cat([context, said], 1)
        last, (near, step, parity) = context[:, -1:], _places(frames, odd, power.device)
        context = context.index_select(1, step)
        window = levels.flatten(1).unfold(1, *(n * 3 * (BANDS + 2) for n in (REACH + 1, 1)))
        near = window.index_select(2, near).view(batch, frames, -1, BANDS)
        parity = parity.to(near.dtype).expand(batch, -1, 1, BANDS)
        seen = torch.cat([near, context[:, :, :CONTEXT], parity], 2).flatten(0, 1)
        layers = (self.shared.weight, self.shared.bias), joined(self.gain, self.filters)
        found = perceptron(seen, *((weight[None], bias[None]) for weight, bias in layers))
        found = found.view(batch, frames, -1, BANDS)
        found[:, :, 0] += context[:, :, 0]
        found[:, :, 1:3] += context[:, :, CONTEXT:]
        return found, Past(logs, levels[:, -REACH:], steps, last)

    def _trunk(
        self, pairs: Tensor, means: Tensor, share: Tensor, mics: Tensor, past: Tensor, odd: int
    ) -> tuple[Tensor, Tensor]:
        """The context for each step, and `Past.steps`."""
        counts = inverse(share.amax(2)).clamp_min(1)
        sizes = torch.stack([mics.clamp(1, MOST_MICS)[:, None].expand_as(counts), counts], 2)
        h = self.frames(pairs) + self.means(torch.cat([means, sizes.log() - 1], 2))
        share = share[:, :, 1 - odd :: 2]
        share, kept = share * inverse(share.sum(2, keepdim=True)), []
        for block, earlier in zip(self.blocks, past.unbind(1), strict=False):
            kept.append(torch.cat([earlier, layer_norm(h, [WIDTH])], 1))
            h = h + block(kept[-1], share)
        h = layer_norm(h, [WIDTH])
        kept.append(torch.cat([past[:, -1], h], 1))
        steps = torch.stack([part[:, h.shape[1] :] for part in kept], 1)
        return self.context(h).unflatten(2, (-1, BANDS)), steps


class CausalBlock(nn.Module):
    """A dilated mix of three steps, the mean over time, and a gated linear layer."""

    def __init__(self, dilation: int) -> None:
        super().__init__()
        self.dilation = dilation
        self.taps, self.mean = nn.Parameter(torch.empty(3, WIDTH)), nn.Parameter(torch.empty(WIDTH))
        self.into, self.out_of = nn.Linear(WIDTH, 2 * GATED), nn.Linear(GATED, WIDTH)

    def forward(self, h: Tensor, share: Tensor) -> Tensor:
        """h, (batch, step, width), starts in the past. `share` takes each new step's mean."""
        mixed, count = self.mean * (share @ h), share.shape[1]
        for k, tap in enumerate(self.taps.unbind()):
            mixed = mixed.addcmul(tap, h.narrow(1, SPAN // 2 + (k - 2) * self.dilation, count))
        gate, value = self.into(mixed).chunk(2, 2)
        return self.out_of(silu(gate) * value)


def _levels(power: Tensor, earlier: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Logarithms that no gain changes, their means, each frame's part in those, and `Past.logs`."""
    frames, own = power.shape[1], power[:, :, 0].mean(2, keepdim=True)
    sounding = own.sign()  # Digital silence says nothing.
    own = own + (1 - sounding)
    floored = (power[:, :, k].add(own, alpha=QUIET[k]) for k in range(2))
    new = torch.cat([*floored, own], 2).log()
    logs = torch.cat([earlier, torch.cat([new, sounding.detach()], 2)], 1)
    share = _spans(frames, power.dtype, power.device) * logs[:, None, :, -1].detach()
    share = share / share.sum(2, keepdim=True).clamp_min(1)
    means = share @ logs
    usual, level = means[..., :-2], means[..., -2:-1]
    removed = (power[:, :, 2] * (-usual[..., :BANDS]).exp()).div(QUIET[2]).log1p()
    levels = torch.cat([new[..., :-1] - usual, removed / 2], 2) * (sounding.detach() / 3)
    padded = pad(levels.unflatten(2, (3, BANDS)), (1, 1))
    return padded, (usual - level + 4) / 4, share, logs[:, frames:]


@kept
def _spans(frames: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """For each new frame, ones at the frames in its mean."""
    return torch.ones(frames, SPAN + frames, dtype=dtype, device=device).triu(1).tril(SPAN)


@kept
def _places(frames: int, odd: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Of `NEAR` among the last levels; and each frame's latest step, and whether that is new."""
    firsts = [((REACH - SETTLED + t) * 3 + s) * (BANDS + 2) + 1 + f for s, t, f in NEAR]
    near = torch.cat([torch.arange(first, first + BANDS, device=device) for first in firsts])
    counted = torch.arange(1 + odd, 1 + odd + frames, device=device)
    return near, counted // 2, (counted % 2).view(-1, 1, 1)

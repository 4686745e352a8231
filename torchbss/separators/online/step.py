"""One frame of any online separator: screening, the cue, the algorithm's update, and scaling.

This runs as torch, or is traced into a kernel by `ops.scan`. So it has no branch on data, and every
tensor is (batch, freq or 1, rows, columns). A frame is a column.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...linalg import TINY, abs2, norm2
from ...ops import fused
from ...priors import weigh
from ...priors.weighting import with_absence
from ...stages.channels import reference_row
from ...stages.guidance import agreement, gate
from ...stages.start import fourier_start
from ...stages.status import Status
from ...stages.tracking import Heard, Levels, blend, track, without_knocks
from .state import Memory

# In frames.
SPECTRUM_MEMORY = 50
AGREEMENT_MEMORY = 2000  # long, so that a rival does not pass for the talker during a pause
FRONT_FRAMES = 50  # for so long, a lone source without a cue is sought in front

LATE_MASKING = 2 / 3  # of the masking, where a frame's mask is used on what follows the frame

# Each flag goes with an event that a frame can show. SILENT is set until its event is seen.
SEEN = Status.NONFINITE, Status.SILENT, Status.DEAD_CHANNEL, Status.DEAD_REFERENCE


class Frame(NamedTuple):
    """A frame made ready for an algorithm."""

    heard: Heard
    sources: int
    reference: Tensor  # a row that selects that microphone
    present: Tensor  # one per filter row: there are no more of them than live microphones
    emphasis: Tensor  # each bin's usual amplitude
    cued: Tensor
    gate: Tensor  # how much better than usual the frame fits the cue; one without a cue
    prior: Callable[[Tensor, Tensor], Tensor]

    def weights(self, power: Tensor, usual: Tensor) -> Tensor:
        """The prior's weight for each source, which is one where its power averages `usual`.

        The first source is to null the frames that miss the cue.
        """
        return with_absence(self.prior(power, usual), 1 / self.gate)


class Adapted(NamedTuple):
    filters: Tensor
    moments: Tensor
    gains: Tensor  # from each row's output to its image at the reference microphone


@dataclass(frozen=True)
class OnlineStep:
    update: Callable[..., Adapted]  # of a `Frame`, the filters, the moments and the options
    own_level: float  # the frame's own part in the level that it is divided by
    sources: int
    reference: int
    prior: float | nn.Module  # a power law's exponent, or any other prior
    gives_filters: bool = False  # in the place of the outputs, as one column

    def __call__(
        self, state: Sequence[Tensor], x: Tensor, steering: Tensor, settings: Tensor
    ) -> tuple[Sequence[Tensor], Tensor]:
        """The state is a `Memory` and what was `SEEN`. The first setting is a power law's floor."""
        old, seen = Memory(*state[:-1]), state[-1]
        floor, masking, *options = (settings[:, :, k, None, None] for k in range(settings.shape[2]))
        heard, levels = track(x, Levels(*(getattr(old, f) for f in Levels._fields)), self.own_level)
        heard = without_knocks(heard, old.level, old.spectrum)
        u, live = heard.u, heard.live

        spectrum = blend(old.spectrum, abs2(u).mean(2, keepdim=True), heard.rate(SPECTRUM_MEMORY))
        emphasis = spectrum * (spectrum + TINY).rsqrt()
        cued = norm2(steering.mT).sum(1, keepdim=True) > 0
        steering = torch.where(cued, steering, x.shape[2] ** -0.5)
        aim = steering * live
        fit = agreement(abs2(aim.mH @ u), norm2(aim.mT) * norm2(u.mT), emphasis)
        usual_fit = blend(old.agreement, fit, heard.rate(AGREEMENT_MEMORY))
        trust = 1 / (1 + (heard.number / FRONT_FRAMES) ** 2) if self.sources == 1 else 0
        opening = 1 + torch.where(cued, 1, trust) * (gate(fit, usual_fit) - 1)

        def prior(power: Tensor, usual: Tensor) -> Tensor:
            if isinstance(self.prior, nn.Module):
                g, *state = weigh(self.prior, power / usual)
                if state:
                    raise TypeError("a prior with a state needs a batch separator")
                return g / weigh(self.prior, torch.ones_like(power))[0]
            return (floor + (1 - floor) * power.mean(1, keepdim=True) / usual) ** -self.prior

        rows = old.filters.shape[2]
        W = torch.where(
            norm2(old.filters) > TINY, old.filters, fourier_start(steering.mH)[:, :, :rows]
        )
        present = live.new_tensor([[k] for k in range(rows)]) < live.sum(2, keepdim=True)
        reference = reference_row(self.reference, live.mT, live.mT)
        frame = Frame(heard, self.sources, reference, present, emphasis, cued, opening, prior)
        W, moments, gains = self.update(frame, W, old.moments, *options)
        if (W.shape[2:], moments.shape[2:]) != (old.filters.shape[2:], old.moments.shape[2:]):
            raise ValueError("`update` must return filters and moments of the sizes in `shapes`")
        y = (gains * (W @ heard.x))[:, :, : self.sources]
        if self.gives_filters:
            own = (gains * W * live.mT)[:, :, : self.sources]
            y = as_column(_masked(own, y * heard.gain, LATE_MASKING * masking))
        else:
            y = _masked(y, y * heard.gain, masking)

        filters = torch.where((heard.pace > 0) & present, W, old.filters)
        new = Memory(filters, moments, spectrum, agreement=usual_fit, **levels._asdict())
        dead = new.dead.sum(2, keepdim=True) > 0, new.dead[:, :, self.reference, None] > 0
        return (*new, noted(seen, heard.broken, ~heard.silent, *dead)), y


def as_column(W: Tensor) -> Tensor:
    return torch.cat([W[:, :, k, :, None] for k in range(W.shape[2])], 2)


def noted(seen: Tensor, *events: Tensor) -> Tensor:
    """What was `SEEN` so far, with this frame's events."""
    return torch.where(torch.cat(events, 2), 1, seen)


@fused(seen="1 event 1")
def status_of(seen: Tensor) -> Tensor:
    """Of what was `SEEN`."""
    first, *others = (flag.where(seen[:, 0, k, 0] > 0) for k, flag in enumerate(SEEN))
    return sum(others, first) ^ Status.SILENT


def _masked(y: Tensor, levelled: Tensor, amount: Tensor) -> Tensor:
    """Move outputs, or their filters, part of the way to sharing out their sum by their power."""
    power = abs2(levelled)
    total = power.sum(2, keepdim=True)
    mask = power / (total + TINY)
    return y + amount * (mask * y.sum(2, keepdim=True) - total / (total + TINY) * y)

"""Putting the channels of several devices on one clock."""

from itertools import compress

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._util.axes import positions
from ..._util.branches import capturing
from ..._util.checks import Lengths, check_count, check_lengths, check_range, check_wave
from ..._util.eager import tracing
from ...ops import fused
from ..base import Stage
from ..status import Status
from .devices import Clocks, find_clocks
from .pairs import in_step
from .warping import Read, on_one_clock

__all__ = ["AlignClocks", "Clocks", "Read", "aligned", "aligned_reading", "doubtful", "flags_of"]

SHORTEST = 1.5  # seconds; less tells too little
LEAST_RATE = 2000  # Hz
FRAMES = 24  # of each half, for the first look
EXCERPT = 60  # seconds of a long recording that its clocks are measured on
PLACES = 0.5, 0.15, 0.85  # where such excerpts are tried, until every group is aligned


class AlignClocks(Stage):
    """Undo start offsets up to 5 s and drift up to 200 ppm, for waves (batch, mic, sample).

    Channels that share a clock are moved together, and a single array is returned as it is.

    Args:
        reference: The channel that keeps its clock. By default the first.
    """

    def __init__(self, sample_rate: float = 16000, reference: int | None = None) -> None:
        super().__init__()
        self.sample_rate = check_range(sample_rate, "sample_rate")
        self.reference = None if reference is None else check_count(reference, "reference")

    def forward(self, wave: Tensor, lengths: Lengths = None) -> Tensor:
        return self.estimate(wave, lengths)[0]

    def estimate(self, wave: Tensor, lengths: Lengths = None) -> tuple[Tensor, Clocks]:
        """The aligned waves, and the clocks that were found."""
        wave = check_wave(wave)
        samples = check_lengths(lengths, wave, "sample")
        wave, clocks = aligned(wave, samples, self.sample_rate, self.reference)
        return wave, clocks or Clocks.shared(*wave.shape[:2], device=wave.device)


def aligned(
    wave: Tensor,
    lengths: Tensor,
    rate: float,
    reference: int | None,
    keep_all: bool = False,
    suspects: Tensor | None = None,
) -> tuple[Tensor, Clocks | None]:
    """The clocks are None if each item has only one, as a traced or captured call assumes.

    `suspects` is the result of `doubtful`, if that is known.
    """
    if tracing() or capturing(wave):
        return wave, None
    found: dict[int, Clocks] = {}
    suspects = doubtful(wave, lengths, rate) if suspects is None else suspects
    for k in compress(range(len(wave)), suspects.tolist()):
        clocks = find_clocks(wave[k, :, : lengths[k]], rate, reference)
        clocks = clocks._replace(unaligned=clocks.unaligned & (not keep_all))
        found |= {k: clocks} if flags_of(clocks) else {}
    if not found:
        return wave, None
    items, shared = [*wave], Clocks.shared(wave.shape[1])
    for k, clocks in found.items():
        samples = int(lengths[k])
        read = on_one_clock(lambda a, b, x=wave[k]: x[:, a:b], samples, rate, clocks)  # type: ignore
        items[k] = pad(read(0, samples), (0, wave.shape[2] - samples))
    fields = zip(*(found.get(k, shared) for k in range(len(items))), strict=True)
    return torch.stack(items), Clocks(*(torch.stack(field).to(wave.device) for field in fields))


def aligned_reading(
    read: Read, samples: int, rate: float, reference: int | None, keep_all: bool = False
) -> tuple[Read, Clocks | None]:
    """`aligned` for a recording that is read in parts."""
    size, tried = min(round(EXCERPT * rate), samples), []
    for start in dict.fromkeys(round(place * (samples - size)) for place in PLACES):
        wave = read(start, start + size)
        if not doubtful(wave[None], torch.tensor([size], device=wave.device), rate):
            return read, None
        found = find_clocks(wave, rate, reference)
        tried.append(found._replace(offset=found.offset - found.drift * (start / rate)))
        if wave.any(1).all() and not found.unaligned.any():
            break
    best = max(tried, key=lambda found: (found.moved.sum(), -found.unaligned.sum()))
    best = best._replace(unaligned=best.unaligned & (not keep_all))
    return on_one_clock(read, samples, rate, best), best if flags_of(best) else None


def flags_of(clocks: Clocks) -> Tensor:
    moved, lost = clocks.moved.any(-1), clocks.unaligned.any(-1)
    return Status.CLOCKS_ALIGNED.where(moved) | Status.UNALIGNED_CHANNEL.where(lost)


@torch.no_grad()
def doubtful(wave: Tensor, lengths: Tensor, rate: float) -> Tensor:
    """The items in which some channel is not plainly in step with an earlier one."""
    if wave.shape[1] == 1 or wave.shape[2] < SHORTEST * rate or rate < LEAST_RATE:
        return torch.zeros_like(lengths, dtype=torch.bool)
    return _unlinked(in_step(wave, lengths, rate, FRAMES), lengths, SHORTEST * rate)


@fused(pairs="mic mic", lengths="")
def _unlinked(pairs: Tensor, lengths: Tensor, shortest: float) -> Tensor:
    linked = (pairs & (positions(pairs, 2) < positions(pairs, 1))).any(2)
    return (~linked & (positions(linked, 1) > 0)).any(1) & (lengths >= shortest)

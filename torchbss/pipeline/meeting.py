"""A meeting: who spoke when, and each talker alone."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._util.checks import check_count, check_wave
from ..cues import MOST_TALKERS, Activity, Turn
from ..separators import Fit, Status
from ..stages.clocks import Clocks, Read
from ..stages.status import joined
from .blocks import BlockwiseFrontEnd, Fitter
from .frontend import FrontEnd

ANY_TURNS = Activity(torch.zeros(1, 1, 1), 1.0)


class Meeting(NamedTuple):
    output: Tensor  # (talker, sample); zero while a talker is silent
    turns: list[Turn]
    status: Status
    clocks: Clocks | None  # (mic,) each, if the channels had several


class MeetingFrontEnd(nn.Module):
    """Find the talkers of a recording and separate them. Only the result grows with its length.

    Args:
        front: `FrontEnd()` by default. Its separator must be `SpeechExtractor` or `GSS`.
        talkers: How many there are, if that is known. By default they are counted.
        max_samples: As for `BlockwiseFrontEnd`.
    """

    def __init__(
        self,
        front: FrontEnd | None = None,
        talkers: int | None = None,
        max_samples: int | None = None,
    ) -> None:
        super().__init__()
        self.blocks = BlockwiseFrontEnd(front, max_samples)
        if not self.blocks.front.takes_turns(ANY_TURNS):
            raise ValueError("a meeting needs SpeechExtractor or GSS as its separator")
        self.talkers = None if talkers is None else check_count(talkers, "talkers", 1, MOST_TALKERS)

    def forward(self, wave: Tensor, turns: Sequence[Sequence[float]] | None = None) -> Meeting:
        """Of one recording, (mic, sample) or a batch of one.

        Args:
            turns: Each (talker, start, end), as in `Turn`. By default they are found.
        """
        x = check_wave(wave[None] if getattr(wave, "ndim", 0) == 2 else wave)
        if len(x) > 1:
            raise ValueError(f"a meeting is one recording, (mic, sample); got a batch of {len(x)}")
        if not x.detach().sum().isfinite():
            raise ValueError("wave holds NaN or infinity")
        found, fits = self.fits(lambda start, stop: x[0, :, start:stop], x.shape[2], turns)
        blocks = [(fit.output[0], Status(int(fit.status)), fit.clocks) for fit in fits]
        outputs, statuses, (clocks, *_) = zip(*blocks, strict=True)
        output = torch.cat(outputs, 1)[: None if found else 0].to(wave.dtype)
        clocks = clocks and Clocks(*(field[0] for field in clocks))
        return Meeting(output, found, reduce(joined, statuses), clocks)

    def fits(
        self,
        read: Read,
        samples: int,
        turns: Sequence[Sequence[float]] | None = None,
        fit: Fitter | None = None,
    ) -> tuple[list[Turn], Iterator[Fit]]:
        """The turns, and `BlockwiseFrontEnd.fits`. With no turns, those have one silent output."""
        rate = self.blocks.front.sample_rate
        if turns is not None:
            activity = Activity.of_turns(turns)
            given = [Turn(int(k), float(start), float(end)) for k, start, end in turns]
            if (latest := max(turn.start for turn in given)) >= samples / rate:
                raise ValueError(
                    f"a turn starts at {latest:g} s, but the recording ends at {samples / rate:g} s"
                )
            return given, self.blocks.fits(read, samples, activity, fit)
        from ..diarisation import diarise  # SciPy, which it needs, is slow to import.

        read, clocks = self.blocks.aligned(read, samples, None)
        found = diarise(read, samples, rate, self.talkers, clocks and clocks.same())
        fits = self.blocks.fits(read, samples, found.activity, fit)
        return found.turns, (block.aligned_by(clocks) for block in fits)

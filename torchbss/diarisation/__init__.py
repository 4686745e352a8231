"""Who spoke when, from where the speech comes from. It needs no geometry.

`signatures` describes each step of 128 ms, `places` clusters a minute's steps, and `linking` joins
the places of the whole recording into talkers. A second pass then finds each talker's turns.
"""

from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import torch
from scipy import ndimage
from torch import Tensor

from ..cues import Activity, Turn
from ..linalg import unit
from ..stages.clocks import Read
from ..stages.excerpts import excerpts
from .linking import link
from .places import Place, find_places, presence
from .signatures import Signatures, Steps

__all__ = ["Diarisation", "diarise"]

# In seconds.
WINDOW = 60
SAMPLE = 40  # of a longer recording, on which its channels are screened and whitened
PAUSE = 1.25  # A shorter one does not end a turn.
MARGIN = 0.3  # on either side of a turn, for its faint first and last sounds

# Of `presence`.
BEGUN, GOING_ON = 0.45, 0.1  # A turn must reach the first, and lasts while it is over the second.
CLEARLY = 0.5
LEAST_PRIOR = 0.05  # the least activity within a turn

MOST_PLACES = 256  # More are linked at once, so that time grows in proportion to the length.
KEPT_WINDOWS = 4  # whose signatures need not be made twice


class Diarisation(NamedTuple):
    turns: list[Turn]  # by their start. Talkers are numbered as they first speak.
    activity: Activity  # zero outside the turns, and within them how surely each talker speaks


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def diarise(
    read: Read,
    samples: int,
    rate: float,
    talkers: int | None = None,
    same_clock: Tensor | None = None,
) -> Diarisation:
    """For a recording on one clock. If the number of `talkers` is given, there are no more."""
    size = round(SAMPLE * rate)
    sample = excerpts(read, samples, rate, size)[0] if samples > size else read(0, samples)
    signatures = Signatures(sample, rate, same_clock)
    step_rate, total = rate / signatures.step, samples // signatures.step
    count = -(-total // round(WINDOW * step_rate))
    windows = [*pairwise(total * k // max(count, 1) for k in range(count + 1))]

    @lru_cache(KEPT_WINDOWS)
    def steps(first: int, end: int) -> Steps:
        return signatures(read(first * signatures.step, end * signatures.step))

    def places(first: int, end: int) -> Tensor:
        found = find_places(steps(first, end), lambda own: signatures.is_crowded(read, first + own))
        if len(windows) == 1 and len(found) < (talkers or 0):  # The caller knows of more.
            return find_places(steps(first, end), lambda _: True)
        return found

    heard = _heard(steps, places, windows, talkers)
    turns = sorted(
        (turn for k, row in enumerate(heard) for turn in _turns(k, row, step_rate, samples / rate)),
        key=lambda turn: turn.start,
    )
    order = [*dict.fromkeys(turn.talker for turn in turns)]
    turns = [turn._replace(talker=order.index(turn.talker)) for turn in turns]
    if not turns:
        return Diarisation([], Activity(torch.zeros(1, 1, 1), step_rate))
    inside = Activity.of_turns(turns)
    assert inside.rate is not None
    times = torch.arange(inside.values.shape[2])
    surely = Activity(heard[None, order].clamp(0, 1), step_rate).at(times, inside.rate).values
    return Diarisation(turns, Activity(inside.values * surely.clamp_min(LEAST_PRIOR), inside.rate))


def _heard(
    steps: Callable[[int, int], Steps],
    places: Callable[[int, int], Tensor],
    windows: list[tuple[int, int]],
    count: int | None,
) -> Tensor:
    """Each talker's `presence` in the whole recording."""
    every, pool = list[Tensor](), list[Place]()  # the signatures by number, and what is to link
    numbers = []  # of the places in each window
    for first, end in windows:
        found = places(first, end)
        numbers.append(range(len(every), len(every) + len(found)))
        every += found
        rows = presence(steps(first, end), found, torch.eye(len(found))) if len(found) else ()
        for number, row in zip(numbers[-1], rows, strict=True):
            if len(when := first + (row > CLEARLY).nonzero()[:, 0]):
                pool.append(Place(len(when) * every[number], when, (number,)))
        pool = link(pool) if len(pool) > MOST_PLACES else pool
    if not (talkers := link(pool, count)):
        return torch.zeros(0, 0)

    owner, heard = {n: k for k, talker in enumerate(talkers) for n in talker.members}, []
    for window, own in zip(windows, numbers, strict=True):
        # A talker with no place here may still say a word.
        models = [(owner[n], every[n]) for n in own if n in owner]
        absent = sorted({*range(len(talkers))} - {k for k, _ in models})
        models += [(k, unit(talkers[k].signature)) for k in absent]
        labels, signatures = zip(*models, strict=True)
        owners = torch.eye(len(talkers))[:, [*labels]]
        heard.append(presence(steps(*window), torch.stack(signatures), owners))
    return torch.cat(heard, 1)


def _turns(talker: int, heard: Tensor, step_rate: float, seconds: float) -> list[Turn]:
    values, spans = heard.numpy(), list[list[float]]()
    for (run,) in ndimage.find_objects(ndimage.label(values > GOING_ON)[0]):
        if values[run].max() > BEGUN:
            if not spans or run.start / step_rate - spans[-1][1] > PAUSE:
                spans.append([run.start / step_rate, 0])
            spans[-1][1] = run.stop / step_rate
    ends = ((max(start - MARGIN, 0.0), min(end + MARGIN, seconds)) for start, end in spans)
    return [Turn(talker, round(start, 3), int(1000 * end) / 1000) for start, end in ends]

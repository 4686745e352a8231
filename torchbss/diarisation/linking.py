"""Which places belong to one talker.

A seated talker's every shift makes a new place, so places in one direction are joined. But a line
of microphones hears two seats as one direction. Such places stay apart if their echoes are
unrelated and they are heard at once, or by turns in a recording where nobody shifts.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array

from .places import Place
from .signatures import parts

# Cosines.
SAME_PLACE, UNRELATED = 0.35, 0.3  # of the echoes
SAME_DIRECTION = 0.6
# In steps, of which a second has eight.
AT_ONCE = 4
RETURN = 60  # A place that is heard again after such a pause is one that its talker keeps.
LEAST_STEPS = 12  # of a talker

LEAST_SHARE = 0.125  # of the most that anyone speaks, which is enough in a short recording
OFTEN = 0.03  # the least share of a talker's speech that is heard at once with another's
STILL = 0.6  # the share of speech from such kept places, in a recording where nobody shifts


class _Table:
    """What decides a merge, for every pair of places. All but the times add up."""

    def __init__(self, places: Sequence[Place]) -> None:
        self.places = [*places]
        both = parts(torch.stack([place.signature for place in places]))
        rows = np.repeat(np.arange(len(places)), [len(place.steps) for place in places])
        steps = torch.cat([place.steps for place in places]).numpy()
        heard = csr_array((np.ones(len(rows)), (rows, steps)), (len(places), steps.max() + 1))
        self.sums = np.stack([*((v @ v.T).numpy() for v in both), (heard @ heard.T).toarray()])

    def cosines(self, part: int) -> NDArray:
        norms = np.sqrt(self.sums[part].diagonal()) + 1e-12
        return self.sums[part] / norms / norms[:, None]

    def apart(self, is_still: bool) -> NDArray:
        sizes = np.array([len(place.steps) for place in self.places])
        first, last = np.array([(int(p.steps[0]), int(p.steps[-1])) for p in self.places]).T
        at_once = self.sums[2] >= np.maximum(AT_ONCE, OFTEN * np.minimum.outer(sizes, sizes))
        by_turns = np.minimum.outer(last, last) - np.maximum.outer(first, first) > LEAST_STEPS
        return (self.cosines(1) < UNRELATED) & (at_once | (by_turns & is_still))

    def merge(self, scores: Callable[[], NDArray], least: float, fewest: int = 1) -> None:
        """Join the pair with the best score, for as long as that is over `least`."""
        while len(self.places) > fewest:
            table = np.where(np.tri(len(self.places), dtype=bool), -np.inf, scores())
            i, j = divmod(int(table.argmax()), len(table))
            if table[i, j] <= least:
                return
            a, b = self.places[i], self.places[j]
            steps = torch.cat([a.steps, b.steps]).unique()
            self.places[i] = Place(a.signature + b.signature, steps, a.members + b.members)
            self.sums[:, i] += self.sums[:, j]
            self.sums[:, :, i] += self.sums[:, :, j]
            self.keep([k for k in range(len(table)) if k != j])

    def keep(self, rows: list[int]) -> None:
        self.places, self.sums = [self.places[k] for k in rows], self.sums[:, rows][:, :, rows]


def link(places: Sequence[Place], count: int | None = None) -> list[Place]:
    """A merged place for each talker, or for at most `count` of them."""
    if not places:
        return []
    table = _Table(places)
    table.merge(lambda: table.cosines(1), SAME_PLACE)
    sizes = np.array([len(place.steps) for place in table.places])
    kept = [bool((place.steps.diff() > RETURN).any()) for place in table.places]
    is_still = sizes[kept].sum() > STILL * sizes.sum()

    def scores() -> NDArray:
        return table.cosines(0) - 2 * table.apart(is_still)

    table.merge(scores, SAME_DIRECTION, count or 1)
    ranked = sorted(range(len(table.places)), key=lambda k: -len(table.places[k].steps))
    least = min(LEAST_STEPS, LEAST_SHARE * len(table.places[ranked[0]].steps))
    enough = sum(len(place.steps) >= least for place in table.places)
    table.keep(ranked[: max(enough, count or 1)])
    table.merge(scores, -np.inf, count or len(table.places))
    return table.places

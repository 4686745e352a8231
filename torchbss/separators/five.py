"""Fast independent vector extraction (Scheibler and Ono, 2020).

Each iteration takes the generalised eigenvector w with the least wᴴVw / wᴴBw. V = mean(g x xᴴ) has
the talker's weights g, and B is the background's covariance, which as published is mean(x xᴴ).
"""

import torch
from torch import Tensor, nn

from .._util.checks import check_choice
from ..functional.filters import check_block
from ..functional.solves import least_eigenvector
from ..linalg import dot, unit
from ..priors import Gauss
from ..priors.weighting import paired
from ..rules import Rate, RuleState
from ..stages.base import Choice
from ..stages.mixture import Mixture
from .base import Separator
from .csv import by_block
from .loop import Iteration, repeated

BACKGROUND_FLOOR = 0.05
ROUNDING = 1e-6  # A background this weak has no loudness to follow.


class FIVE(Separator):
    """Extract one source, (batch, freq, mic, frame) to (batch, freq, 1, frame), in a few steps.

    Args:
        background: "varying" lets the loudness of everything else change from frame to frame, as
            that of babble or a second talker does. "steady" is the published algorithm. By
            default "varying", or with a `block` "steady".
        block: For a talker who moves: the number of frames in which they count as being in one
            place, such as 32. There is still one filter, as `separators.csv` explains.
        prior: `Gauss(floor=0.05)` by default.

    `Separator` describes the other arguments.
    """

    frame_seconds = 0.064
    wants_postfilter = True

    def __init__(
        self,
        n_iter: int = 4,
        tol: float | None = None,
        *,
        background: str | None = None,
        block: int | None = None,
        prior: nn.Module | None = None,
        reference: int | None = None,
        balance: float = 0.5,
        screen: Choice = True,
    ) -> None:
        prior = Gauss(0.05) if prior is None else prior
        super().__init__(n_iter, tol, prior, None, reference, "delay_and_sum", balance, screen)
        self.block = check_block(block)
        if background is None:  # What a filter misses of a moving talker would pass for background.
            background = "varying" if block is None else "steady"
        self.background = check_choice(background, "background", ("varying", "steady"))

    def sources(self, mics: int) -> int:
        return 1

    def iteration(self, mixture: Mixture, *settings: Tensor) -> Iteration:
        frames, weighting = mixture.frames, mixture.weighting
        start = unit(mixture.start @ mixture.colour).to(frames.dtype)
        image = unit(mixture.image).to(start.dtype)

        def both_weights(v: Tensor) -> tuple[Tensor, Tensor]:
            """The talker's, and a Gaussian's for what the filter leaves of the reference."""
            rest = image - dot(image, v) * v
            if weighting.pooled:  # One pass over the data serves both.
                talker, power = frames.power(torch.cat([v, rest], 2), pooled=True).split(1, 2)
                weight = weighting.weigh(talker)
            else:
                weight, power = weighting.weights(v), frames.power(rest, pooled=True)
            usual = power.sum(3, keepdim=True) * frames.inverse_length.real + ROUNDING * frames.bins
            return weight, 1 / (power / usual + BACKGROUND_FLOOR)

        def step(v: Tensor, memory: RuleState, _: Rate) -> tuple[Tensor, RuleState, Tensor]:
            # Once both vary, talker and background can trade places. So without a cue, the talker
            # is found first: the memory is empty until a step has been taken.
            varies = self.background == "varying" and (memory or mixture.absence is not None)
            pair = both_weights(v) if varies else ()
            if self.block is not None:
                weight = by_block(weighting, v, self.block, *pair)
            else:
                weight = paired(*pair) if pair else weighting.weights(v)
            new = least_eigenvector(v, mixture.inverse_power * frames.covariances(weight))
            return new, (v,), new - v

        return Iteration(start, (), repeated(step), rows=lambda v: v)

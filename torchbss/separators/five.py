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
from ..ops import fused, power_law
from ..priors import Gauss
from ..rules import Rate, RuleState
from ..stages.base import Choice
from ..stages.mixture import Mixture, white_unit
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
        start, image = _units(mixture.start, mixture.colour, mixture.image, frames.dtype)

        def both_weights(v: Tensor) -> Tensor:
            """The talker's, and a Gaussian's for what the filter leaves of the reference."""
            rows = _with_rest(v, image)
            if weighting.pooled:  # One pass over the data serves both.
                talker, power = frames.power(rows, pooled=True).split(1, 2)
            else:
                talker, power = frames.power(v, False), frames.power(rows[:, :, 1:], pooled=True)
            usual = power, frames.inverse_length, frames.bins
            if weighting.law is None:
                return _both_weights(weighting.weigh(talker), None, None, *usual)
            return _both_weights(talker, weighting.law[None], weighting.absence, *usual)

        def step(v: Tensor, memory: RuleState, _: Rate) -> tuple[Tensor, RuleState, None]:
            # Once both vary, talker and background can trade places. So without a cue, the talker
            # is found first: the memory is empty until a step has been taken.
            varies = self.background == "varying" and (memory or mixture.absence is not None)
            if self.block is not None:
                pair = both_weights(v).split(1, 2) if varies else ()
                weight = by_block(weighting, v, self.block, *pair)
            else:
                weight = both_weights(v) if varies else weighting.weights(v)
            return least_eigenvector(v, frames.scatter(weight)), (v,), None

        return Iteration(start, (), repeated(step), rows=lambda v: v)


@fused(start="freq 1 mic", colour="freq mic mic", image="freq 1 mic")
def _units(
    start: Tensor, colour: Tensor, image: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    return white_unit(start, colour, dtype), unit(image).to(dtype)


@fused(v="freq 1 mic", image="freq 1 mic")
def _with_rest(v: Tensor, image: Tensor) -> Tensor:
    return torch.cat([v, image - dot(image, v) * v], 2)


@fused(
    talker="freq 1 frame",
    law="3",
    absence="freq 1 frame",
    power="1 1 frame",
    inverse_length="1 1 1",
)
def _both_weights(
    talker: Tensor,
    law: Tensor | None,
    absence: Tensor | None,
    power: Tensor,
    inverse_length: Tensor,
    bins: int,
) -> Tensor:
    """`talker` is the first weight; or with the coefficients of a power `law`, their power."""
    weight = talker if law is None else power_law(talker, law[:, None, None, None])
    weight = weight if absence is None else weight * absence
    usual = power.sum(3, keepdim=True) * inverse_length.real + ROUNDING * bins
    return torch.cat([weight, (1 / (power / usual + BACKGROUND_FLOOR)).expand_as(weight)], 2)

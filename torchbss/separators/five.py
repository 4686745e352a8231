"""Fast independent vector extraction (Scheibler and Ono, 2020)."""

from torch import Tensor, nn

from ..linalg import unit
from ..ops.scan import each_bin
from ..priors import Gauss
from ..rules import Memory, Rate
from ..weighting import Weighting
from .base import Separator
from .loop import Iteration, repeated
from .mixture import Mixture
from .projection import quietest


class FIVE(Separator):
    """Extract one source, (batch, freq, mic, frame) to (batch, freq, 1, frame), in a few steps.

    Args:
        prior: `Gauss()` by default.

    `Separator` describes the other arguments.
    """

    frame_seconds = 0.064
    wants_postfilter = True

    def __init__(
        self,
        n_iter: int = 5,
        tol: float | None = None,
        *,
        prior: nn.Module | None = None,
        reference: int | None = None,
        start_filter: str = "delay_and_sum",
        balance: float = 0.5,
        screen: bool = True,
    ) -> None:
        prior = Gauss() if prior is None else prior
        super().__init__(n_iter, tol, prior, None, reference, start_filter, balance, screen)

    def sources(self, mics: int) -> int:
        return 1

    def iteration(self, mixture: Mixture, *settings: Tensor) -> Iteration:
        weighting = Weighting(self.prior, mixture.frames, mixture.absence)
        start = unit(mixture.start @ mixture.colour).to(mixture.frames.dtype)

        def step(v: Tensor, memory: Memory, _: Rate) -> tuple[Tensor, Memory, Tensor]:
            new = each_bin(quietest, v, mixture.flattened(weighting.covariances(v)))
            return new, memory, new - v

        return Iteration(start, (), repeated(step), rows=lambda v: v)

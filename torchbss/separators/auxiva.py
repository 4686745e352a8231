"""Auxiliary-function IVA by iterative projection, for up to as many sources as microphones."""

from torch import Tensor, nn

from ..checks import check_count, check_sources
from ..linalg import inverse_root, norm2
from ..ops.scan import each_bin
from ..priors import Gauss
from ..rules import Memory, Rate
from ..weighting import Weighting
from .base import Separator
from .loop import Iteration, repeated
from .mixture import Mixture, starting_rows
from .projection import project_each


class AuxIVA(Separator):
    """Separate sources, (batch, freq, mic, frame) to (batch, freq, source, frame).

    Args:
        n_src: The number of outputs, by default one per microphone. What is left over is taken to
            be steady noise.
        prior: `Gauss()` by default.

    `Separator` describes the other arguments.
    """

    frame_seconds = 0.128

    def __init__(
        self,
        n_iter: int = 30,
        tol: float | None = None,
        *,
        n_src: int | None = None,
        prior: nn.Module | None = None,
        reference: int | None = None,
        start_filter: str = "delay_and_sum",
        balance: float = 0.5,
        screen: bool = True,
    ) -> None:
        prior = Gauss() if prior is None else prior
        super().__init__(n_iter, tol, prior, None, reference, start_filter, balance, screen)
        self.n_src = None if n_src is None else check_count(n_src, "n_src", least=1)

    def sources(self, mics: int) -> int:
        return check_sources(self.n_src, mics)

    def iteration(self, mixture: Mixture, *settings: Tensor) -> Iteration:
        weighting = Weighting(self.prior, mixture.frames, mixture.absence)
        rows = starting_rows(mixture)
        # Rows that a missing channel left empty go last.
        order = (norm2(rows.detach()) == 0).byte().argsort(dim=2, stable=True)
        start = rows.take_along_dim(order[:, :, : self.sources(rows.shape[3])], 2)
        start = start.to(mixture.frames.dtype)
        level = mixture.level.to(start.real.dtype) ** 2

        def step(W: Tensor, memory: Memory, _: Rate) -> tuple[Tensor, Memory, Tensor]:
            new = each_bin(project_each, W, mixture.flattened(weighting.covariances(W)))
            # Gauss leaves a source's scale free, and every prior expects a mean power of one.
            new = new * inverse_root((level * norm2(new)).mean(1, keepdim=True))
            return new, memory, new - W

        return Iteration(start, (), repeated(step), rows=lambda W: W)

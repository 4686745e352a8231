"""Auxiliary-function IVA (Ono, 2011), for up to as many sources as microphones.

Each iteration takes every source's weighted covariance Vₖ = mean(gₖ x xᴴ), and then one of the
updates of `functional.updates`, which has the equations.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .._util.checks import check_choice, check_count, check_sources
from ..functional.updates import white_ip, white_ip2, white_iss
from ..linalg import abs2, dot, inverse_root, norm2, unit
from ..ops import fused
from ..priors import Gauss
from ..rules import Rate
from ..stages.base import Choice
from ..stages.mixture import Mixture
from ..stages.start import decorrelated_start, sorted_rows
from .alignment import aligned
from .base import Separator
from .loop import Iteration, repeated

UPDATES: dict[str, Callable[..., Tensor]] = {"ip": white_ip, "ip2": white_ip2, "iss": white_iss}
ALIGNED_AFTER = 4, 8, 16, 32  # iterations


class AuxIVA(Separator):
    """Separate sources, (batch, freq, mic, frame) to (batch, freq, source, frame).

    Args:
        n_src: The number of outputs, by default one per microphone. What is left over is taken to
            be steady noise.
        update: "ip2" projects two rows at a time, and "ip" one, which takes about five times the
            iterations. "iss", iterative source steering, needs one output per microphone.
        prior: `Gauss(floor=1e-3)` by default.

    `Separator` describes the other arguments.
    """

    frame_seconds = 0.128

    def __init__(
        self,
        n_iter: int = 40,
        tol: float | None = None,
        *,
        n_src: int | None = None,
        update: str = "ip2",
        prior: nn.Module | None = None,
        reference: int | None = None,
        balance: float = 0.5,
        screen: Choice = True,
    ) -> None:
        prior = Gauss(1e-3) if prior is None else prior
        super().__init__(n_iter, tol, prior, None, reference, "delay_and_sum", balance, screen)
        self.n_src = None if n_src is None else check_count(n_src, "n_src", least=1)
        self.update = check_choice(update, "update", UPDATES)

    def sources(self, mics: int) -> int:
        if self.update == "iss" and (self.n_src or mics) < mics:
            raise ValueError(f'n_src={self.n_src} of {mics} mics needs update="ip2" or "ip"')
        return check_sources(self.n_src, mics)

    def iteration(self, mixture: Mixture, *settings: Tensor) -> Iteration:
        sources = self.sources(mixture.colour.shape[3])
        aimed = mixture.is_aimed or sources == 1
        if aimed:
            rows = decorrelated_start(mixture.starts, mixture.steering, mixture.colour)
        else:  # Starting each source as one microphone favours the same talker in every bin.
            rows = unit(mixture.colour) * (norm2(mixture.whiten) > 0)
        start = sorted_rows(rows, norm2(rows) > 0)[:, :, :sources].to(mixture.frames.dtype)
        level = mixture.level.to(start.real.dtype)

        def step(W: Tensor, memory: Any, _: Rate) -> tuple[Tensor, Any, None]:
            (done,), weighting = memory or (0,), mixture.weighting
            if done in ALIGNED_AFTER and not aimed:
                W = aligned(W, weighting.frames, mixture.level)
            V = weighting.frames.scatter(weighting.weights(W))
            return _rescaled(UPDATES[self.update](W, V), level), (done + 1,), None

        def in_order(W: Tensor) -> Tensor:
            return sorted_rows(W, _shares(W, mixture.start, mixture.colour, level))

        return Iteration(start, (), repeated(step), (lambda W: W) if aimed else in_order)


@fused(W="freq source mic", level="freq 1 1")
def _rescaled(W: Tensor, level: Tensor) -> Tensor:
    """From an update by sums of u, which in each bin only changes the scale of the result.

    Gauss leaves a source's scale free, and every prior expects a mean power of one.
    """
    W = W * level
    return W * inverse_root((level * level * norm2(W)).mean(1, keepdim=True))


@fused(W="freq source mic", start="freq 1 mic", colour="freq mic mic", level="freq 1 1")
def _shares(W: Tensor, start: Tensor, colour: Tensor, level: Tensor) -> Tensor:
    """Each source's in the start's output. That of a talker in front is the largest."""
    shares = abs2(dot(unit(W.detach()), unit(start @ colour).to(W.dtype)))
    return (level * level * shares).sum(1, keepdim=True).detach()

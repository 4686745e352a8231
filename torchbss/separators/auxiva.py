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
        level = mixture.level.to(start.real.dtype) ** 2

        def step(W: Tensor, memory: Any, _: Rate) -> tuple[Tensor, Any, Tensor]:
            (done,), weighting = memory or (0,), mixture.weighting
            if done in ALIGNED_AFTER and not aimed:
                W = aligned(W, weighting.frames, mixture.level)
            new = UPDATES[self.update](W, mixture.inverse_power * weighting.covariances(W))
            # Gauss leaves a source's scale free, and every prior expects a mean power of one.
            new = new * inverse_root((level * norm2(new)).mean(1, keepdim=True))
            return new, (done + 1,), new - W

        def in_order(W: Tensor) -> Tensor:
            """By their share in the start's output, which puts a talker in front first."""
            shares = abs2(dot(unit(W), unit(mixture.start @ mixture.colour).to(W.dtype)))
            return sorted_rows(W, (level * shares).sum(1, keepdim=True))

        return Iteration(start, (), repeated(step), (lambda W: W) if aimed else in_order)

"""Auxiliary-function IVA, for up to as many sources as microphones."""

from torch import Tensor, nn

from ..checks import check_choice, check_count, check_sources
from ..linalg import abs2, dot, inverse_root, norm2, unit
from ..priors import Gauss
from ..rules import Memory, Rate
from .base import Separator
from .loop import Iteration, repeated
from .mixture import Mixture, starting_rows
from .projection import project_each, project_pairs, steer_each

UPDATES = {"ip": project_each, "ip2": project_pairs, "iss": steer_each}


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
        screen: bool = True,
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
        aimed = mixture.aim != "nothing" or sources == 1
        # Starting each source as one microphone favours the same talker in every bin.
        rows = (
            starting_rows(mixture) if aimed else unit(mixture.colour) * (norm2(mixture.whiten) > 0)
        )
        start = _sorted(rows, norm2(rows) > 0)[:, :, :sources].to(mixture.frames.dtype)
        level = mixture.level.to(start.real.dtype) ** 2

        def step(W: Tensor, memory: Memory, _: Rate) -> tuple[Tensor, Memory, Tensor]:
            new = UPDATES[self.update](W, mixture.flat * mixture.weighting.covariances(W))
            # Gauss leaves a source's scale free, and every prior expects a mean power of one.
            new = new * inverse_root((level * norm2(new)).mean(1, keepdim=True))
            return new, memory, new - W

        def in_order(W: Tensor) -> Tensor:
            """By their share in the start's output, which puts a talker in front first."""
            shares = abs2(dot(unit(W), unit(mixture.start @ mixture.colour).to(W.dtype)))
            return _sorted(W, (level * shares).sum(1, keepdim=True))

        return Iteration(start, (), repeated(step), (lambda W: W) if aimed else in_order)


def _sorted(rows: Tensor, keys: Tensor) -> Tensor:
    """Largest key first."""
    return rows.take_along_dim(keys.float().argsort(dim=2, descending=True, stable=True), 2)

"""Online natural-gradient IVA.

J. Harris, B. Rivet, S. M. Naqvi, J. A. Chambers and C. Jutten, "Real-time independent vector
analysis with Student's t source prior for convolutive speech mixtures". In each bin, x is a frame
of the L microphones, G the unmixing matrix (`W` elsewhere in torchbss) and φ the score function:

    ŝ = G x                                                         (2)
    ΔG = (Λ − ℜ) G,    ℜ = φ(ŝ) ŝᴴ,    Λ = diag(ℜ)                  (8)
    G ← G + μ ξ^-½ ΔG                                               (9)
    ξ ← β ξ + (1 − β) Σ|xᵢ|² / L                                    (10)
    φ = ŝ / √r  (11)      or      φ = ŝ / (1 + r / v)  (13),        r = Σ|ŝ|² over the bins

Equation 8 is printed without the conjugate and with ŝᵢ for ŝₗ, and 10 without the modulus.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..._util.checks import check_flag, check_range
from ..._util.learned import hold_positive
from ...functional.solves import reference_gains
from ...linalg import TINY, abs2, identity_like, norm2, off_diagonal
from ...priors import Laplace, StudentT, coefficients_of, weigh
from ...rules import Rate, natural_step
from ...stages.tracking import LOUDEST, blend
from .base import OnlineSeparator
from .state import Memory
from .step import SPECTRUM_MEMORY, Adapted, Frame, as_column, noted

STEP = 1 / 16  # the default μ over √F
NEGLIGIBLE = 1e-24  # a power that only keeps digital silence from giving 0 / 0

# For the safeguards.
EMPTY = 1e-8  # a bin with less of the normalised power takes smaller steps
LONGEST_STEP = 0.25  # in the norm of μ ξ^-½ (Λ − ℜ); longer ones can leave G nearly singular
WEAKEST = 1e-4  # an output this far under its bin is not raised further


def normalisation(xi: Tensor, x: Tensor, beta: Tensor) -> Tensor:
    """Equation 10."""
    return blend(xi, abs2(x).mean(2, keepdim=True), 1 - beta)


def adapted(G: Tensor, score: Tensor, s: Tensor, longest: float | None = None) -> Tensor:
    """Equations 8 and 9, for columns ŝ and score = μ ξ^-½ φ(ŝ)."""
    return natural_step(G, off_diagonal(score @ s.mH), 1, longest)


@dataclass(frozen=True)
class PaperStep:
    """One frame as the paper prints it, from G = I and ξ = 0. It is called as `OnlineStep` is."""

    prior: float | nn.Module  # the exponent γ in φ = (a + b r)^-γ ŝ, or any other prior
    gives_filters: bool = False

    def __call__(
        self, state: Sequence[Tensor], x: Tensor, _: Tensor, settings: Tensor
    ) -> tuple[Sequence[Tensor], Tensor]:
        old = Memory(*state[:-1])
        a, b, mu, beta = (settings[:, :, k, None, None] for k in range(4))
        G = torch.where(old.frames > 0, old.filters, identity_like(old.filters))
        s = G @ x
        if isinstance(self.prior, nn.Module):
            phi = weigh(self.prior, abs2(s))[0] * s
        else:
            phi = (a + b * abs2(s).sum(1, keepdim=True)) ** -self.prior * s
        xi = normalisation(old.moments, x, beta)
        G = adapted(G, mu * (xi + NEGLIGIBLE).rsqrt() * phi, s)

        new = old._replace(filters=G, moments=xi, frames=torch.ones_like(old.frames))
        power = abs2(s).sum((1, 2), keepdim=True)
        broken, sounding, never = ~(power < LOUDEST), power != 0, power < 0
        return (*new, noted(state[-1], broken, sounding, never, never)), (
            as_column(G) if self.gives_filters else s
        )


def update(frame: Frame, G: Tensor, moments: Tensor, mu: Tensor, beta: Tensor) -> Adapted:
    """The same among safeguards. The moments are ξ, then the running power of each output."""
    heard, xi = frame.heard, moments[:, :, :1]
    s = frame.present * (G @ heard.u)
    xi = torch.where(heard.pace > 0, normalisation(xi, heard.u, beta), xi)
    powers = blend(moments[:, :, 1:], abs2(s), heard.rate(SPECTRUM_MEMORY))
    weight, boost = _levelled(frame, s, powers)
    # A cued talker is not forgotten while others speak.
    size = mu * (heard.pace > 0) * frame.gate * (xi + EMPTY).rsqrt() * weight
    # Beyond this size, a step would take more out of an output than the frame holds.
    others = boost * abs2(s)
    size = size / (size * (others.sum(2, keepdim=True) - others)).clamp_min(1)
    G = adapted(G, size * s, boost * s, LONGEST_STEP)
    G = G * (norm2(G) + TINY).rsqrt()
    used = frame.present * heard.live.mT * G
    gains = reference_gains(used, used, frame.reference, jointly=True)
    return Adapted(G, torch.cat([xi, powers], 2), gains)


def _levelled(frame: Frame, s: Tensor, powers: Tensor) -> tuple[Tensor, Tensor]:
    """φ(ŝ) / ŝ, and a gain on each output's power.

    With a cue or a background, weak outputs matter, so all are taken to have their bin's level.
    """
    background, spectrum = s.shape[2] - frame.sources, frame.emphasis**2
    usual = powers[:, :, : frame.sources].mean(1, keepdim=True) + TINY
    boost = spectrum / (powers + WEAKEST * spectrum + TINY)
    if not background:
        usual, boost = (torch.where(frame.cued, value, 1) for value in (usual, boost))
    weight = frame.weights(abs2(s[:, :, : frame.sources]), usual)
    gaussian = torch.ones_like(weight[:, :, :1])  # the background's
    return torch.cat([weight, *[gaussian] * background], 2), boost


class OnlineNGIVA(OnlineSeparator):
    """One natural-gradient step per frame. It takes about a minute to converge.

    Args:
        step_size: μ, for the Laplace prior; others are scaled to match it at the usual level.
            A number, or a scalar tensor or parameter. By default √F / 16, which is 2 for 1025 bins.
        smoothing: β, the memory of the power that each bin's step is divided by.
        safeguards: If false, only the paper's equations run, and the output is ŝ, not scaled.
            `Laplace()` is then equation 11, and `StudentT(nu=2 * v)` equation 13.

    `OnlineSeparator` describes the other arguments.
    """

    update = staticmethod(update)
    step_size: Rate | None

    def __init__(
        self,
        n_src: int | None = None,
        *,
        prior: nn.Module | None = None,
        step_size: Rate | None = None,
        smoothing: float = 0.5,
        masking: float = 0.0,
        reference: int = 0,
        safeguards: bool = True,
    ) -> None:
        super().__init__(n_src, prior, reference, masking)
        if step_size is None:
            self.step_size = None
        else:
            hold_positive(self, "step_size", step_size, scalar=True)
        self.smoothing = check_range(smoothing, "smoothing", "[0, 1)")
        self.safeguards = check_flag(safeguards, "safeguards")
        if not safeguards and (n_src is not None or masking or reference):
            raise ValueError("the paper has no n_src, masking or reference: they need safeguards")

    def shapes(self, mics: int, sources: int) -> tuple[int, tuple[int, ...]]:
        return mics, (1 + mics * self.safeguards, 1)

    def initial(self, mics: int, sources: int) -> tuple[tuple[float, ...], ...]:
        if self.safeguards:
            return super().initial(mics, sources)
        return tuple(tuple(float(m == k) for m in range(mics)) for k in range(sources))

    def options(self, bins: int) -> tuple[Rate, ...]:
        """Weights are one at the usual level, so Laplace's F^-½ there moves into the step."""
        return STEP if self.step_size is None else self.step_size * bins**-0.5, self.smoothing

    def _step(self, bins: int, sources: int, cued: bool) -> tuple[object, tuple[Rate, ...]]:
        if self.safeguards:
            return super()._step(bins, sources, cued)
        if cued:
            raise ValueError("the paper has no cue: it needs safeguards")
        mu, beta = self.options(bins)
        a, b, exponent = coefficients_of(self.prior, bins) or (0.0, 0.0, self.prior)
        if type(self.prior) is Laplace:
            a = NEGLIGIBLE
        elif type(self.prior) is StudentT:
            a, b = 1.0, b / a
        prior = self.prior if isinstance(exponent, Tensor) else exponent
        return PaperStep(prior), (a, b, mu * bins**0.5, beta)

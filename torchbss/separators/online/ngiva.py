"""Online natural-gradient IVA (Harris, Rivet, Naqvi, Chambers and Jutten)."""

import torch
from torch import Tensor, nn

from ...checks import check_range
from ...learned import hold_positive
from ...linalg import TINY, abs2, identity_like, norm2
from ...rules import Rate
from ..projection import solve_rows
from .base import OnlineSeparator
from .hearing import blend
from .step import SPECTRUM_MEMORY, Adapted, Frame

EMPTY = 1e-8  # a bin with less of the normalised power takes smaller steps
STEP = 1 / 16  # the default μ over √F
LONGEST_STEP = 0.25  # in the norm of S; longer ones can leave W nearly singular
WEAKEST = 1e-4  # an output this far under its bin is not raised further


def update(frame: Frame, W: Tensor, moments: Tensor, mu: Tensor, smoothing: Tensor) -> Adapted:
    """Equations 8 to 10. The moments are ξ, then the running power of each output."""
    heard, sources = frame.heard, frame.sources
    y = frame.present * (W @ heard.u)
    xi = blend(moments[:, :, :1], abs2(heard.u).mean(2, keepdim=True), 1 - smoothing)
    xi = torch.where(heard.pace > 0, xi, moments[:, :, :1])
    powers = blend(moments[:, :, 1:], abs2(y), heard.rate(SPECTRUM_MEMORY))

    # With a cue or a background, weak outputs matter: act as if all had their bin's level.
    background, spectrum = W.shape[2] - sources, frame.emphasis**2
    usual = powers[:, :, :sources].mean(1, keepdim=True) + TINY
    boost = spectrum / (powers + WEAKEST * spectrum + TINY)
    if not background:
        usual, boost = (torch.where(frame.cued, value, 1) for value in (usual, boost))
    g = frame.weights(abs2(y[:, :, :sources]), usual)
    # The background is Gaussian. A cued talker is not forgotten while others speak.
    g = torch.cat([g, *[g[:, :, :1] * 0 + 1] * background], 2)
    size = mu * (heard.pace > 0) * frame.gate * (xi + EMPTY).rsqrt() * g
    # Beyond this size, a step would take more out of an output than the frame holds.
    others = boost * abs2(y)
    size = size / (size * (others.sum(2, keepdim=True) - others)).clamp_min(1)

    S = (1 - identity_like(W)) * ((size * y) @ (boost * y).mH)
    excess = norm2(S).sum(2, keepdim=True) / LONGEST_STEP**2
    W = W - excess.clamp_min(1).rsqrt() * (S @ W)
    W = W * (norm2(W) + TINY).rsqrt()
    used = frame.present * heard.live.mT * W
    gains = solve_rows(used @ used.mH, (used * frame.reference.mT).sum(3, keepdim=True)).conj()
    return Adapted(W, torch.cat([xi, powers], 2), gains)


class OnlineNGIVA(OnlineSeparator):
    """One natural-gradient step per frame. It takes about a minute to converge.

    Args:
        step_size: μ, for the Laplace prior; others are scaled to match it at the usual level.
            A number, or a scalar tensor or parameter. By default √F / 16, which is 2 for 1025 bins.
        smoothing: β, the memory of the power that each bin's step is divided by.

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
    ) -> None:
        super().__init__(n_src, prior, reference, masking)
        if step_size is None:
            self.step_size = None
        else:
            hold_positive(self, "step_size", step_size, scalar=True)
        self.smoothing = check_range(smoothing, "smoothing", "[0, 1)")

    def shapes(self, mics: int, sources: int) -> tuple[int, tuple[int, ...]]:
        return mics, (1 + mics, 1)

    def options(self, bins: int) -> tuple[Rate, ...]:
        """Weights are one at the usual level, so Laplace's F^-½ there moves into the step."""
        return STEP if self.step_size is None else self.step_size * bins**-0.5, self.smoothing

"""Source priors: modules that turn the power of an output into a weight.

Any `nn.Module` will do. It is called with power, (batch, freq, source, frame), whose mean is near
one at the start, and returns a non-negative weight that broadcasts against it. If it sets
`pooled = True` it gets the sum over bins, (batch, 1, source, frame), which is much cheaper. If
it returns a tuple, what follows the weight is its state, and comes back as further arguments.
It never sees padding, unless it sets `ragged = True` and takes the keyword `lengths`. With
`needs_rate = True` it gets the keyword `sample_rate` from a batch separator.
"""

from typing import Any, cast

import torch
from torch import Tensor, nn

from .._util.checks import check_broadcast, check_count, check_flag, check_range
from .._util.constants import stacked
from .._util.learned import Learned, Setting, current, hold_positive
from .._util.smoothing import moving_mean
from ..ops import Frames, fused, power_law
from .neural import Neural
from .speech import Speech

__all__ = ["Gauss", "Laplace", "LowRank", "Neural", "PowerLaw", "Smoothed", "Speech", "StudentT"]

Number = float | Tensor

LEAST_POWER = 1e-10  # what a prior is given for silence, so that it may divide by power


class PowerLaw(nn.Module):
    """A prior with weight (α + β r)^-γ, where r is a frame's power summed over bins.

    The kernels compute such a weight in the same pass over the data as its use.
    """

    def coefficients(self, bins: int) -> tuple[Number, Number, Number]:
        """(α, β, γ) for a spectrum of this many bins. α must be positive."""
        raise NotImplementedError

    def forward(self, power: Tensor) -> Tensor:
        return power_law(
            power.sum(1, keepdim=True), stacked(self.coefficients(power.shape[1]), power)
        )


class Laplace(PowerLaw):
    """The spherical Laplace prior, r^-½. `floor` is added to the power of every bin."""

    def __init__(self, floor: float = 1e-6) -> None:
        super().__init__()
        self.floor = check_range(floor, "floor")

    def coefficients(self, bins: int) -> tuple[Number, Number, Number]:
        return self.floor * bins, 1.0, 0.5


class Gauss(PowerLaw):
    """A Gaussian whose variance changes with every frame, F / r. `floor` is as for `Laplace`."""

    def __init__(self, floor: float = 1e-2) -> None:
        super().__init__()
        self.floor = check_range(floor, "floor")

    def coefficients(self, bins: int) -> tuple[Number, Number, Number]:
        return self.floor, 1 / bins, 1.0


class StudentT(PowerLaw):
    """Student's t, (ν + 2F) / (ν + 2r). With `learn`, ν is trained, and starts at `nu`."""

    nu: Setting

    def __init__(self, nu: Number = 10.0, learn: bool = False) -> None:
        super().__init__()
        hold_positive(self, "nu", nu, scalar=True)
        if check_flag(learn, "learn"):
            del self.nu
            self.nu = Learned(torch.as_tensor(nu) * 1.0)

    def coefficients(self, bins: int) -> tuple[Number, Number, Number]:
        nu = current(self.nu)
        return nu / (nu + 2 * bins), 2 / (nu + 2 * bins), 1.0


class Smoothed(nn.Module):
    """A Gaussian whose variance follows both the whole frame and the bins nearby.

    Args:
        bins: How many are near, an odd number.
        blend: Their part in the variance, which is a geometric mean.
        floor: As for `Gauss`.
    """

    def __init__(self, bins: int = 33, blend: float = 0.4, floor: float = 1e-2) -> None:
        super().__init__()
        if check_count(bins, "bins", least=1) % 2 == 0:
            raise ValueError(f"bins must be odd, got {bins}")
        self.bins, self.blend = bins, check_range(blend, "blend", "[0, 1]")
        self.floor = check_range(floor, "floor")

    def forward(self, power: Tensor) -> Tensor:
        return _blended(power, self.blend, self.floor, range(self.bins))


@fused(power="freq source frame")
def _blended(power: Tensor, blend: float, floor: float, span: range) -> Tensor:
    near = moving_mean(power / power.mean(3, keepdim=True), 1, len(span))
    near, whole = _relative(near, floor), power.mean(1, keepdim=True) + floor
    return ((blend - 1) * whole.log() - blend * near.log()).exp()


class LowRank(nn.Module):
    """A Gaussian whose variance is a sum of a few spectra, each with its own gain over time.

    This is the model of ILRMA. Each call refines the factors once, and they are its state.

    Args:
        rank: The number of spectra.
        floor: As for `Gauss`, but relative to each bin's mean.
    """

    def __init__(self, rank: int = 2, floor: float = 1e-2) -> None:
        super().__init__()
        self.rank, self.floor = check_count(rank, "rank", least=1), check_range(floor, "floor")

    def forward(
        self, power: Tensor, spectra: Tensor | None = None, gains: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        # (batch, source, frame, freq), so that bins stay innermost in memory.
        P = _relative(power, self.floor).permute(0, 2, 3, 1)
        if spectra is None or gains is None:
            spectra, gains = self._start(P)
        weight, spectra, gains = _refined(P, spectra, gains)
        return weight.permute(0, 3, 1, 2), spectra, gains

    def _start(self, P: Tensor) -> tuple[Tensor, Tensor]:
        """Broad overlapping bands with one gain: near `Gauss`, and with nothing drawn at random."""
        place = torch.linspace(0, 1, P.shape[3], dtype=P.dtype, device=P.device)
        centres = (torch.arange(self.rank, dtype=P.dtype, device=P.device) + 0.5) / self.rank
        spectra = (-self.rank * (place - centres[:, None]).abs()).softmax(0)
        gains = P.mean(3, keepdim=True).expand(-1, -1, -1, self.rank)
        return spectra.expand(*P.shape[:2], -1, -1), gains


@fused(power="freq source frame")
def _relative(power: Tensor, floor: float) -> Tensor:
    return power / power.mean(3, keepdim=True) + floor


@fused(P="source frame freq", spectra="source rank freq", gains="source frame rank")
def _refined(P: Tensor, spectra: Tensor, gains: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """By multiplicative updates that lower the Itakura-Saito divergence. The weight comes first."""
    weight = (gains @ spectra).reciprocal()
    gains = gains * ((P * weight * weight) @ spectra.mT / (weight @ spectra.mT)).sqrt()
    weight = (gains @ spectra).reciprocal()
    spectra = spectra * (gains.mT @ (P * weight * weight) / (gains.mT @ weight)).sqrt()
    return (gains @ spectra).reciprocal(), spectra, gains


def check_prior(prior: nn.Module) -> nn.Module:
    if not isinstance(prior, nn.Module):
        raise TypeError(f"prior must be an nn.Module such as priors.Laplace(), got {prior!r}")
    return prior


def coefficients_of(prior: nn.Module, bins: int) -> tuple[Number, Number, Number] | None:
    """Those of a power law, if they tell all: a subclass may have replaced `forward`."""
    is_plain = isinstance(prior, PowerLaw) and type(prior).forward is PowerLaw.forward
    return cast(PowerLaw, prior).coefficients(bins) if is_plain else None


def coefficient_tensor(prior: nn.Module, frames: Frames) -> Tensor | None:
    found = coefficients_of(prior, frames.bins)
    return None if found is None else stacked(found, frames.data)


def is_pooled(prior: nn.Module) -> bool:
    return getattr(prior, "pooled", False)


def weigh(prior: nn.Module, power: Tensor, *state: Tensor, **keywords: Any) -> tuple[Tensor, ...]:
    """Call a prior: its weight, (batch, freq or 1, source, frame), then its state if it has one."""
    power = power.sum(1, keepdim=True) if is_pooled(prior) and power.shape[1] > 1 else power
    layers = (parameter.dtype for parameter in prior.parameters() if parameter.ndim > 1)
    result = prior((power + LEAST_POWER).to(next(layers, power.dtype)), *state, **keywords)
    weight, *after = result if isinstance(result, tuple) else (result,)
    if not isinstance(weight, Tensor) or weight.is_complex():
        raise TypeError("a prior must return a real tensor, (batch, freq or 1, source, frame)")
    batch, bins, sources, size = power.shape
    bins = bins if weight.ndim >= 3 and weight.shape[-3] > 1 else 1
    axes = {"batch": batch, "freq": bins, "source": sources, "frame": size}
    return check_broadcast(weight.to(power.dtype), "the prior's weight", **axes), *after

"""Source priors: modules that turn the power of an output into a weight.

Any `nn.Module` will do. It is called with power, (batch, freq, source, frame), whose mean is near
one at the start, and returns a non-negative weight that broadcasts against it. If it sets
`pooled = True` it gets the sum over bins, (batch, 1, source, frame), which is much cheaper.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .checks import check_broadcast, check_range, hold_positive
from .ops import Frames, power_law

__all__ = ["Gauss", "Laplace", "PowerLaw", "StudentT"]

Number = float | Tensor

LEAST_POWER = 1e-10  # what a prior is given for silence, so that it may divide by power


class PowerLaw(nn.Module):
    """A prior with weight (α + β r)^-γ, where r is a frame's power summed over bins.

    The kernels compute such a weight in the same pass over the data as its use.
    """

    def coefficients(self, bins: int) -> tuple[Number, Number, Number]:
        """(α, β, γ) for a spectrum of this many bins. α must be positive."""
        raise NotImplementedError

    def law(self, bins: int, like: Tensor) -> Tensor:
        """The coefficients as a tensor, on the device and in the precision of `like`."""
        values, dtype = self.coefficients(bins), like.dtype.to_real()
        return torch.stack(
            [torch.as_tensor(value, dtype=dtype, device=like.device) for value in values]
        )

    def forward(self, power: Tensor) -> Tensor:
        return power_law(power.sum(1, keepdim=True), self.law(power.shape[1], power))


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
    """Student's t, (ν + 2F) / (ν + 2r). `nu` may be a scalar tensor or parameter."""

    nu: Number

    def __init__(self, nu: Number = 10.0) -> None:
        super().__init__()
        hold_positive(self, "nu", nu, scalar=True)

    def coefficients(self, bins: int) -> tuple[Number, Number, Number]:
        return self.nu / (self.nu + 2 * bins), 2 / (self.nu + 2 * bins), 1.0


def check_prior(prior: nn.Module) -> nn.Module:
    if not isinstance(prior, nn.Module):
        raise TypeError(f"prior must be an nn.Module such as priors.Laplace(), got {prior!r}")
    return prior


def _is_plain(prior: nn.Module) -> TypeGuard[PowerLaw]:
    """Whether its coefficients tell all: a subclass may have replaced `forward`."""
    return isinstance(prior, PowerLaw) and type(prior).forward is PowerLaw.forward


def law_of(prior: nn.Module, frames: Frames) -> Tensor | None:
    return prior.law(frames.bins, frames.data) if _is_plain(prior) else None


def as_power_law(prior: nn.Module, bins: int) -> tuple[float, Number] | None:
    """(γ, c) such that g(r) / g(F) = (c + (1 − c) r / F)^-γ, for a prior with a constant γ."""
    if not _is_plain(prior):
        return None
    offset, slope, exponent = prior.coefficients(bins)
    return None if isinstance(exponent, Tensor) else (exponent, offset / (offset + slope * bins))


def is_pooled(prior: nn.Module) -> bool:
    return getattr(prior, "pooled", False)


def weigh(prior: nn.Module, power: Tensor) -> Tensor:
    """Call a prior, and check that its weight broadcasts to (batch, freq or 1, source, frame)."""
    power = power.sum(1, keepdim=True) if is_pooled(prior) else power
    layers = (parameter.dtype for parameter in prior.parameters() if parameter.ndim > 1)
    weight = prior((power + LEAST_POWER).to(next(layers, power.dtype)))
    if not isinstance(weight, Tensor) or weight.is_complex():
        raise TypeError("a prior must return a real tensor, (batch, freq or 1, source, frame)")
    batch, bins, sources, size = power.shape
    bins = bins if weight.ndim >= 3 and weight.shape[-3] > 1 else 1
    axes = {"batch": batch, "freq": bins, "source": sources, "frame": size}
    return check_broadcast(weight.to(power.dtype), "the prior's weight", **axes)


def weights(prior: nn.Module, frames: Frames, W: Tensor) -> Tensor:
    """The prior's weights for the outputs of W, (batch, freq or 1, source, frame).

    The prior never sees padding: items of different lengths go to it separately.
    """
    power = frames.power(W, pooled=is_pooled(prior))
    size = power.shape[-1]
    if set(frames.counts) == {size}:
        return weigh(prior, power)
    found = {
        index: pad(weigh(prior, item[..., :count]), (0, size - count))
        for index, (item, count) in enumerate(zip(power.split(1), frames.counts, strict=True))
        if count
    }
    nothing = torch.zeros_like(next(iter(found.values()), power[:1]))
    return torch.cat([found.get(index, nothing) for index in range(len(power))])


def weighted_moment(prior: nn.Module, frames: Frames) -> Callable[[Tensor], Tensor]:
    """The function from filters W to mean(g y xᴴ), with y = W x and g the prior's weight."""
    if (law := law_of(prior, frames)) is not None:
        return partial(frames.law_moment, law=law)
    return lambda W: frames.moment(W, weights(prior, frames, W))

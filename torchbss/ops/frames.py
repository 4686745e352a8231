"""The passes over the data in plain torch. This is the definition that the kernels must match."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..eager import tracked
from ..linalg import abs2, fold, precise


def power_law(power: Tensor, law: Tensor) -> Tensor:
    """The weight (α + β power)^-γ, for law = (α, β, γ)."""
    offset, slope, exponent = law.unbind()
    return torch.addcmul(offset, slope, power) ** -exponent


def valid(lengths: Tensor, size: int) -> Tensor:
    """A (batch, size) mask that is true before each item's length."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]


def _recomputed(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Call a function, keeping none of its data-sized intermediates for the backward pass."""
    if tracked(*tensors):
        return checkpoint(function, *tensors, use_reentrant=False, preserve_rng_state=False)
    return function(*tensors)


@dataclass
class Frames:
    """Spectra x, (batch, freq, mic, frame), with their padding cleared.

    Filters W are (batch, freq, source, mic) and give outputs y = W x. Means run over each item's
    valid frames.
    """

    data: Tensor
    lengths: Tensor  # (batch,)
    share: Tensor  # 1 / lengths, (batch, 1, 1, 1)
    bins: int

    @property
    def dtype(self) -> torch.dtype:
        """That of x, whatever `data` holds."""
        return self.share.dtype

    @cached_property
    def counts(self) -> list[int]:
        """The lengths, on the host."""
        return self.lengths.tolist()

    def mean(self, values: Tensor) -> Tensor:
        """Of real (batch, freq or 1, source, frame), over the valid frames."""
        inside = valid(self.lengths, values.shape[3])[:, None, None]
        return torch.where(inside, values, 0).sum(3, keepdim=True) * self.share.real

    def spectra(self) -> Tensor:
        """x as an ordinary tensor."""
        return self.data

    def covariance(self) -> Tensor:
        """mean(x xᴴ) in double precision, (batch, freq, mic, mic)."""

        def gram(x: Tensor) -> Tensor:
            x = precise(x)
            return x @ x.mH

        return _recomputed(gram, self.data) * self.share

    def covariances(self, weight: Tensor) -> Tensor:
        """mean(weight x xᴴ) for each source, folded: (batch, freq, source, mic, mic)."""

        def gram(g: Tensor, x: Tensor) -> Tensor:
            return fold((g * x) @ x.mH)

        totals = [_recomputed(gram, g, self.data) for g in weight.split(1, 2)]
        return torch.stack(totals, 2) * self.share.real[..., None]

    def energy(self) -> Tensor:
        """|x|² summed over microphones, (batch, freq, 1, frame)."""
        return _recomputed(lambda x: abs2(x).sum(2, keepdim=True), self.spectra())

    def project(self, W: Tensor, last_use: bool = False) -> "Frames":
        """The outputs y. After its `last_use`, this object's memory may hold them."""
        return replace(self, data=W @ self.data)

    def power(self, W: Tensor, pooled: bool) -> Tensor:
        """|y|², (batch, freq, source, frame); if `pooled`, summed over a freq axis of one."""

        def power(W: Tensor, x: Tensor) -> Tensor:
            return abs2(W @ x).sum(1, keepdim=True) if pooled else abs2(W @ x)

        return _recomputed(power, W, self.data)

    def moment(self, W: Tensor, weight: Tensor) -> Tensor:
        """mean(weight y xᴴ), shaped like W, for a weight shaped like either kind of power."""
        total = _recomputed(lambda W, g, x: (g * (W @ x)) @ x.mH, W, weight, self.data)
        return total * self.share

    def law_moment(self, W: Tensor, law: Tensor) -> Tensor:
        """The moment weighted by a power law of the pooled power, in one pass."""

        def total(W: Tensor, law: Tensor, x: Tensor) -> Tensor:
            y = W @ x
            return (power_law(abs2(y).sum(1, keepdim=True), law) * y) @ x.mH

        return _recomputed(total, W, law, self.data) * self.share

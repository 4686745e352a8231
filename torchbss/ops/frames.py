"""Spectra with the passes over them, on any backend."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._util.axes import indices
from .._util.checks import check_broadcast, check_filters
from .._util.eager import tracked
from ..linalg import norm2
from . import plain
from .derivatives import Chained
from .fusion import fused
from .library import Launcher
from .memory import empty


def valid(lengths: Tensor, size: int) -> Tensor:
    """A (batch, size) mask that is true before each item's length."""
    return indices(lengths, size) < lengths[:, None]


def cleared(values: Tensor, lengths: Tensor) -> Tensor:
    """Values (batch, ..., time) with zeros past each item's length, whatever was there."""
    inside = valid(lengths, values.shape[-1])
    return torch.where(inside[(slice(None), *[None] * (values.ndim - 2))], values, 0)


@fused(lengths="")
def counted(lengths: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A copy, since the caller may reuse its lengths, and one over them."""
    inverse = lengths.clamp_min(1).to(dtype.to_real()).reciprocal()
    return lengths + 0, inverse.to(dtype)[:, None, None, None]


@fused(power="1 source frame", coefficients="3")
def _by_law(power: Tensor, coefficients: Tensor) -> Tensor:
    return plain.power_law(power, coefficients[:, None, None, None])


def pooled_power_law(power: Tensor, coefficients: Tensor) -> Tensor:
    """`plain.power_law` of a power that is summed over bins."""
    return _by_law(power, coefficients[None])


@dataclass
class Frames:
    """Spectra x, (batch, freq, mic, frame), with their padding cleared.

    Filters W are (batch, freq, source, mic) and give outputs y = W x. Weights are real, (batch,
    freq or 1, source, frame). Means run over each item's valid frames.
    """

    data: Tensor  # in the layout of the backend
    lengths: Tensor  # (batch,)
    inverse_length: Tensor  # (batch, 1, 1, 1)
    launcher: Launcher
    channels: int

    @property
    def bins(self) -> int:
        return self.launcher.bins

    @property
    def dtype(self) -> torch.dtype:
        """That of x, whatever `data` holds."""
        return self.inverse_length.dtype

    @property
    def on_kernels(self) -> bool:
        return self.launcher.backend != "torch"

    @cached_property
    def counts(self) -> list[int]:
        """The lengths, on the host."""
        return self.lengths.tolist()

    def holding(self, Y: Tensor) -> "Frames":
        """Other spectra with the same items, bins and frames."""
        data = self.launcher.pack(Y) if self.on_kernels else cleared(Y, self.lengths).contiguous()
        return replace(self, data=data, channels=Y.shape[2])

    def cut(self, lengths: Tensor, size: int) -> "Frames":
        """On the kernels: each `size` frames as an item, without leaving their layout."""
        Z, runs = self.data, size // self.launcher.kernels(dry=True).run
        batch, used, *tile = Z.shape
        filled = empty((batch, -(-used // runs) * runs, *tile), Z.dtype, Z.device)
        filled[:, :used], filled[:, used:] = Z, Z.new_zeros(())
        own, inverse_length = counted(lengths, self.dtype)
        launcher = self.launcher._replace(lengths=own, frames=size)
        return Frames(
            filled.view(-1, runs, *tile), lengths, inverse_length, launcher, self.channels
        )

    def spectra(self) -> Tensor:
        """x as an ordinary tensor."""
        return self.launcher.unpack(self.data) if self.on_kernels else self.data

    def mean(self, values: Tensor) -> Tensor:
        """Of real (batch, freq or 1, source, frame), over the valid frames."""
        return cleared(values, self.lengths).sum(3, keepdim=True) * self.inverse_length.real

    def covariance(self) -> Tensor:
        """mean(x xᴴ) in double precision, (batch, freq, mic, mic)."""
        return self._run("covariance") * self.inverse_length

    def scatter(self, weight: Tensor) -> Tensor:
        """Σ weight x xᴴ for each source, packed: (batch, freq, source, mic, mic)."""
        return self._run("covariances", self._weights(weight))

    def covariances(self, weight: Tensor) -> Tensor:
        """The same as a mean."""
        return self.scatter(weight) * self.inverse_length.real[..., None]

    def energy(self) -> Tensor:
        """|x|² summed over microphones, (batch, freq, 1, frame)."""
        return self._run("energy")

    def project(self, W: Tensor, last_use: bool = False) -> "Frames":
        """The outputs y. After its `last_use`, this object's memory may hold them."""
        W = self._filters(W)
        # On a CPU, fresh pages cost several times what the pass does.
        in_place = last_use and self.on_kernels and W.is_cpu and W.shape[2] == W.shape[3]
        if not in_place or tracked(W, self.data) or is_compiling():
            return replace(self, data=self._run("project", W), channels=W.shape[2])
        self.launcher.project_(W, self.data)
        return replace(self)

    def power(self, W: Tensor, pooled: bool) -> Tensor:
        """|y|², (batch, freq, source, frame); if `pooled`, summed over a freq axis of one."""
        return self._run("power", self._filters(W), pooled)

    def forms(self, H: Tensor) -> Tensor:
        """xᴴ H x for Hermitian H, (batch, freq, source, mic, mic), with the axes of weights."""
        axes = {"batch": self.data.shape[0], "freq": self.bins, "source": H.shape[2]}
        H = check_broadcast(H, "H", **axes, row=self.channels, column=self.channels)
        return self._run("forms", H.to(self.dtype), False)

    def moment(self, W: Tensor, weight: Tensor) -> Tensor:
        """mean(weight y xᴴ), shaped like W."""
        W = self._filters(W)
        return self._run("moment", W, self._weights(weight, W.shape[2])) * self.inverse_length

    def power_law_moment(self, W: Tensor, coefficients: Tensor) -> Tensor:
        """The moment weighted by a power law of the pooled power, in one pass."""
        return self._run("power_law_moment", self._filters(W), coefficients) * self.inverse_length

    def regress(self, weight: Tensor, ridge: Tensor, lags: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The W with the least Σ weight |x − W x̄|² + Σ ridge |W|², for x̄(t) = [x(t − lag), ...].

        W is (batch, freq, mic, lag · mic), and `ridge` (batch, freq, lag · mic). The second
        result, (batch, freq), estimates what the guard against rounding adds to that sum.
        """
        axes = {"batch": self.data.shape[0], "freq": self.bins, "column": len(lags) * self.channels}
        ridge = check_broadcast(ridge, "ridge", **axes).to(self.dtype.to_real())
        weight = self._weights(weight, 1)
        weight = weight if self.on_kernels else cleared(weight, self.lengths)
        found = self._run("regress", weight, ridge, [*lags], None)
        return found[:, :, :-1], norm2(found[:, :, -1].detach())[..., 0] / self.channels

    def project_past(self, W: Tensor, lags: Sequence[int]) -> "Frames":
        """The outputs W x̄."""
        Y = self._run("project_past", self._filters(W, len(lags)), [*lags])
        Y = Y if self.on_kernels else cleared(Y, self.lengths)
        return replace(self, data=Y, channels=W.shape[2])

    # The kernels trust these two to keep them within their arrays.

    def _filters(self, W: Tensor, taps: int = 1) -> Tensor:
        W = check_filters(W, self.data.shape[0], self.bins, taps * self.channels)
        return W if W.dtype == self.dtype else W.to(self.dtype)

    def _weights(self, weight: Tensor, sources: int | None = None) -> Tensor:
        if weight.ndim != 4 or weight.is_complex():
            raise ValueError("weights must be real, with axes (batch, freq or 1, source, frame)")
        batch, bins = self.data.shape[0], 1 if weight.shape[1] == 1 else self.bins
        axes = {"source": sources or weight.shape[2], "frame": self.launcher.frames}
        weight = check_broadcast(weight, "weights", batch=batch, freq=bins, **axes)
        return weight.to(self.dtype.to_real())

    def _run(self, name: str, *inputs: Any) -> Tensor:
        if not self.on_kernels:
            return getattr(plain, name)(*inputs, self.data)
        if not tracked(self.data) or is_compiling():
            return getattr(self.launcher, name)(*inputs, self.data)
        result, self.data = Chained.apply(*self.launcher, *inputs, self.data, name)
        return result

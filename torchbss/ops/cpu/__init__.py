"""The CPU kernels behind the interface of `ops.passes`."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..memory import empty, keep_freed_memory
from ..passes import Passes
from . import eigen, factor, kernels, ogive, openmp, past, power_law, projections, steering
from .simd import FRAMES, LANES

keep_freed_memory()


@lru_cache(maxsize=16)
def _spans(lengths: tuple[int, ...], most: int) -> NDArray:
    """Cut each item into a power of two of (item, first run, end run), by its length alone."""
    spans = []
    for item, length in enumerate(lengths):
        runs = -(-length // FRAMES)
        count = min(1 << (runs // 32).bit_length(), most)
        spans += [(item, *ends) for ends in pairwise(runs * k // count for k in range(count + 1))]
    return np.array(spans, np.int64)


def cholesky(*tensors: Tensor) -> None:
    """From floors (matrix, n) and C into L and D, each (matrix, n, n) and contiguous."""
    factor.cholesky(openmp.count(), *(tensor.detach().numpy() for tensor in tensors))


def eigenvector(v: Tensor, V: Tensor, grad: Tensor | None, out: Tensor, dV: Tensor | None) -> None:
    """See `ops.matrices`. All are contiguous."""
    _update(eigen, (), v, V, grad, out, dV)


def projected(
    W: Tensor, V: Tensor, grad: Tensor | None, out: Tensor, dV: Tensor | None, *flags: bool
) -> None:
    """Likewise."""
    _update(projections, (flags,), W, V, grad, out, dV)


def steered(W: Tensor, V: Tensor, grad: Tensor | None, out: Tensor, dV: Tensor | None) -> None:
    """Likewise."""
    _update(steering, (), W, V, grad, out, dV)


def _update(module: Any, settings: tuple, *tensors: Tensor | None) -> None:
    arrays = [t.numpy(force=True).reshape(-1, *t.shape[2:]) for t in tensors if t is not None]
    if tensors[-1] is None:
        module.forward(openmp.count(), *settings, *arrays)
    else:
        arrays[-1].fill(0)
        module.backward(openmp.count(), *settings, *arrays)


class Kernels(Passes):
    run = FRAMES

    def channels(self, Z: Tensor) -> int:
        return Z.shape[3]

    def pack(self, X: Tensor) -> Tensor:
        Z = self._packed(X.shape[2])
        if not self.dry:  # The kernel takes X as it lies in memory.
            self._fill(kernels.pack, self.lengths, X.numpy(force=True).transpose(0, 3, 2, 1), Z)
        return Z

    def unpack(self, Z: Tensor) -> Tensor:
        X = self._by_frame(torch.complex64, Z.shape[3], self.bins)
        self._fill(kernels.unpack, self.lengths, Z, X.transpose(1, 3))
        return X

    def correlate(self, Y: Tensor, Z: Tensor) -> Tensor:
        out = self._new(torch.complex128, self.bins, Y.shape[3], Z.shape[3])
        self._launch(kernels.correlate, self.lengths, Y, Z, Y is Z, out)
        return out

    def covariances(self, weight: Tensor, Z: Tensor) -> Tensor:
        mics = Z.shape[3]
        out = self._new(torch.float32, self.bins, weight.shape[2], mics, mics)
        self._launch(kernels.covariances, self.lengths, weight.transpose(1, 3), Z, out)
        return out

    def covariances_adjoint(self, H: Tensor, weight: Tensor, Z: Tensor, total: Tensor) -> Tensor:
        R = self._by_frame(torch.float32, weight.shape[2], weight.shape[1]).zero_()
        given = H.flatten(2, 3), weight.transpose(1, 3), Z, total
        self._sum(kernels.covariances_adjoint, *given, R.transpose(1, 3))
        return R

    def energy(self, Z: Tensor) -> Tensor:
        R = self._by_frame(torch.float32, 1, self.bins)
        self._fill(kernels.energy, Z, R.transpose(1, 3))
        return R

    def project(self, W: Tensor, Z: Tensor) -> Tensor:
        Y = self._packed(W.shape[2])
        self._fill(kernels.project, W, Z, False, Y)
        return Y

    def project_(self, W: Tensor, Z: Tensor) -> None:
        self._fill(kernels.project, W, Z, False, Z)

    def project_add(self, W: Tensor, Z: Tensor, total: Tensor) -> None:
        self._sum(kernels.project, W, Z, True, total)

    def cross_power(self, W: Tensor, Q: Tensor, pooled: bool, Z: Tensor) -> Tensor:
        w = W.contiguous()  # The kernel does half the work if it is given one array twice.
        R = self._by_frame(torch.float32, W.shape[2], 1 if pooled else self.bins)
        self._fill(kernels.power, w, w if Q is W else Q, Z, R.transpose(1, 3))
        return R

    def forms(self, H: Tensor, pooled: bool, Z: Tensor) -> Tensor:
        R = self._by_frame(torch.float32, H.shape[2], 1 if pooled else self.bins).zero_()
        self._sum(kernels.forms, H.flatten(3), Z, R.transpose(1, 3))
        return R

    def moment(self, W: Tensor, weight: Tensor, Z: Tensor) -> Tensor:
        out = self._new(torch.complex64, *W.shape[1:])
        self._sum(kernels.moment, W, weight.transpose(1, 3), Z, out)
        return out

    def power_law_moment(self, W: Tensor, coeffs: Tensor, Z: Tensor) -> Tensor:
        out = self._new(torch.complex64, *W.shape[1:])
        self._sum(power_law.power_law_moment, W, coeffs, Z, out)
        return out

    def power_law_adjoint(
        self, Q: Tensor, W: Tensor, coeffs: Tensor, Z: Tensor, total: Tensor | None
    ) -> Tensor:
        out = self._new(torch.complex64, *W.shape[1:])
        self._sum(
            power_law.power_law_adjoint, Q, W, coeffs, Z, Z[:0] if total is None else total, out
        )
        return out

    def spread(self, A: Tensor, weight: Tensor, W: Tensor, Z: Tensor, total: Tensor) -> None:
        self._sum(kernels.spread, A, weight.transpose(1, 3), W, Z, total)

    def spread_forms(self, H: Tensor, weight: Tensor, Z: Tensor, total: Tensor) -> None:
        self._sum(kernels.spread_forms, H.flatten(3), weight.transpose(1, 3), Z, total)

    def correlate_past(self, Y: Tensor, lags: Sequence[int], Z: Tensor) -> Tensor:
        out = self._new(torch.complex64, self.bins, Y.shape[3], len(lags) * Z.shape[3])
        self._launch(past.correlate, self.lengths, np.array(lags), Y, Z, out)
        return out

    def project_past(self, W: Tensor, lags: Sequence[int], Z: Tensor) -> Tensor:
        Y = self._packed(W.shape[2])
        self._launch(past.project, self.lengths, np.array(lags), W, Z, Y)
        return Y

    def regress(
        self, weight: Tensor, ridge: Tensor, lags: Sequence[int], B: Tensor | None, Z: Tensor
    ) -> Tensor:
        out = self._new(torch.complex64, self.bins, Z.shape[3] + 1, ridge.shape[2])
        given = weight.transpose(1, 3), ridge, out[:0] if B is None else B
        self._launch(past.regress, self.lengths, np.array(lags), *given, Z, out)
        return out

    def ogive_steps(
        self,
        W: Tensor,
        q: Tensor | None,
        basis: Tensor | None,
        coeffs: Tensor,
        rates: Tensor,
        Z: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        # Empty arrays stand for None, so that one compiled kernel serves every case.
        sums, basis = Z.new_empty((0,) * 4) if q is None else q, W[:0] if basis is None else basis
        rows, sums, delta = (t.clone(memory_format=torch.contiguous_format) for t in (W, sums, W))
        self._sum(ogive.steps, rates, rows, sums, delta, basis, coeffs, Z)
        return rows, sums, delta

    def _launch(self, kernel: Callable, *arguments: Any) -> None:
        if not self.dry:
            plain = (
                a.contiguous().numpy(force=True) if isinstance(a, Tensor) else a for a in arguments
            )
            kernel(openmp.count(), *plain)

    def _sum(self, kernel: Callable, *arguments: Any) -> None:
        """Launch over the valid frames."""
        if not self.dry:
            self._launch(kernel, _spans(tuple(self.lengths.tolist()), 64), *arguments)

    def _fill(self, kernel: Callable, *arguments: Any) -> None:
        """Launch over all frames, for an output whose padding must be cleared."""
        if not self.dry:
            self._launch(kernel, _spans((self.frames,) * self.batch, self.frames), *arguments)

    def _by_frame(self, dtype: torch.dtype, rows: int, bins: int) -> Tensor:
        """(batch, freq, row, frame), with frames outermost in memory and bins innermost."""
        return empty(
            (self.batch, bins, rows, self.frames), dtype, self.lengths.device, (0, 3, 2, 1)
        )

    def _packed(self, channels: int) -> Tensor:
        runs, blocks = (self.frames + FRAMES - 1) // FRAMES, (self.bins + LANES - 1) // LANES
        return self._new(torch.float32, runs, blocks, channels, 2, FRAMES, LANES)

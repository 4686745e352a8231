"""The CPU kernels behind the interface of `ops.passes`."""

from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from . import kernels, ogive, threads
from .simd import FRAMES, LANES

# Empty arrays stand for None, so that one compiled kernel serves every case.
_NO_SUMS, _NO_BASIS = np.empty((0,) * 4, np.float32), np.empty((0,) * 4, np.complex64)


def _array(tensor: Tensor) -> NDArray:
    return tensor.contiguous().numpy(force=True)


def _spans(lengths: list[int], most: int) -> NDArray:
    """Cut each item into a power of two of (item, first run, end run), by its length alone."""
    spans = []
    for item, length in enumerate(lengths):
        runs = -(-length // FRAMES)
        count = min(1 << (runs // 32).bit_length(), most)
        spans += [(item, *ends) for ends in pairwise(runs * k // count for k in range(count + 1))]
    return np.array(spans, np.int64)


class Passes:
    def __init__(self, lengths: Tensor, bins: int, frames: int) -> None:
        self.lengths, self.bins, self.frames = _array(lengths).copy(), bins, frames
        self.batch, self.runs, self.blocks = len(lengths), -(-frames // FRAMES), -(-bins // LANES)
        self.valid = _spans(lengths.tolist(), most=64)  # for sums, which can skip the padding
        self.whole = _spans([frames] * self.batch, most=frames)  # for outputs, which must clear it

    def pack(self, X: Tensor) -> Tensor:
        Z = self._packed(X.shape[2])
        kernels.pack(threads.count(), self.whole, self.lengths, X.numpy(force=True), Z.numpy())
        return Z

    def unpack(self, Z: Tensor) -> Tensor:
        shape, order = (self.batch, self.bins, Z.shape[3], self.frames), (0, 3, 2, 1)
        X = torch.empty_permuted(shape, order, dtype=torch.complex64, device="cpu").zero_()
        kernels.unpack(
            threads.count(), self.valid, self.lengths, _array(Z), X.permute(order).numpy()
        )
        return X

    def channels(self, Z: Tensor) -> int:
        return Z.shape[3]

    def covariances(self, weight: Tensor, Z: Tensor) -> Tensor:
        mics = Z.shape[3]
        out = self._new(torch.float32, weight.shape[2], mics, mics, self.blocks * LANES)
        kernels.covariances(
            threads.count(), self.lengths, self._tiled(weight), _array(Z), out.numpy()
        )
        return out[..., : self.bins].movedim(-1, 1)

    def energy(self, Z: Tensor) -> Tensor:
        R = self._new(torch.float32, self.runs, self.blocks, 1, FRAMES, LANES)
        kernels.energy(threads.count(), self.whole, _array(Z), R.numpy())
        return self._untiled(R)

    def correlate(self, Y: Tensor, Z: Tensor) -> Tensor:
        out = self._new(torch.complex128, self.bins, Y.shape[3], Z.shape[3])
        kernels.correlate(threads.count(), self.valid, _array(Y), _array(Z), Y is Z, out.numpy())
        return out + out.tril(-1).mH if Y is Z else out

    def project(self, W: Tensor, Z: Tensor, overwrite: bool = False) -> Tensor:
        # Fresh pages cost several times what the pass does.
        Y = Z if overwrite and W.shape[2] == W.shape[3] else self._packed(W.shape[2])
        kernels.project(threads.count(), self.whole, _array(W), _array(Z), Y.numpy())
        return Y

    def power(self, W: Tensor, Q: Tensor, Z: Tensor, pooled: bool) -> Tensor:
        blocks, rows = 1 if pooled else self.blocks, W.shape[2]
        R = self._new(torch.float32, self.runs, blocks, rows, FRAMES, LANES).zero_()
        w = _array(W)
        kernels.power(
            threads.count(), self.valid, w, w if Q is W else _array(Q), _array(Z), R.numpy()
        )
        return self._untiled(R.sum(-1, keepdim=True) if pooled else R)

    def moment(self, W: Tensor, weight: Tensor, Z: Tensor) -> Tensor:
        out = self._new(torch.complex64, *W.shape[1:])
        kernels.moment(
            threads.count(), self.valid, _array(W), self._tiled(weight), _array(Z), out.numpy()
        )
        return out

    def law_moment(self, W: Tensor, law: Tensor, Z: Tensor) -> Tensor:
        out = np.empty(W.shape, np.complex64)
        kernels.law_moment(threads.count(), self.valid, _array(W), _array(law), _array(Z), out)
        return torch.from_numpy(out)

    def spread(self, A: Tensor, weight: Tensor, W: Tensor, Z: Tensor, total: Tensor) -> None:
        inputs = _array(A), self._tiled(weight), _array(W), _array(Z)
        kernels.spread(threads.count(), self.valid, *inputs, total.numpy())

    def ogive_steps(
        self,
        W: Tensor,
        q: Tensor | None,
        basis: Tensor | None,
        law: Tensor,
        rates: list[float],
        Z: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        sums = _NO_SUMS if q is None else _array(q).copy()
        fixed = _NO_BASIS if basis is None else _array(basis), _array(law), _array(Z)
        rows, delta = _array(W).copy(), np.empty(W.shape, np.complex64)
        ogive.steps(
            threads.count(), self.valid, np.array(rates, np.float32), rows, sums, delta, *fixed
        )
        return torch.from_numpy(rows), torch.from_numpy(sums), torch.from_numpy(delta)

    def _new(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(self.batch, *shape, dtype=dtype, device="cpu")

    def _packed(self, channels: int) -> Tensor:
        return self._new(torch.float32, self.runs, self.blocks, channels, 2, FRAMES, LANES)

    def _untiled(self, R: Tensor) -> Tensor:
        R = R.permute(0, 1, 4, 3, 2, 5).reshape(self.batch, self.runs * FRAMES, R.shape[3], -1)
        return R[:, : self.frames, :, : self.bins].permute(0, 3, 2, 1)

    def _tiled(self, weight: Tensor) -> NDArray:
        """Weights in the kernels' layout; one that all bins share fills a single block."""
        G = weight.detach().permute(0, 3, 2, 1)
        G = G.expand(-1, -1, -1, LANES) if G.shape[3] == 1 else G
        G = pad(G, (0, -G.shape[3] % LANES, 0, 0, 0, -self.frames % FRAMES))
        G = G.unflatten(3, (-1, LANES)).unflatten(1, (-1, FRAMES))
        return _array(G.permute(0, 1, 4, 3, 2, 5))

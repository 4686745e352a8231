"""The Triton kernels behind the interface of `ops.passes`."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ..._util.constants import constant
from ..frames import cleared, pooled_power_law
from ..fusion import fused
from ..passes import Passes
from ..plain import ROUNDING, ridge_solve
from . import eigen, factor, kernels, ogive, past, projections, steering

WARP = 32
HELD = 36  # complex numbers per matrix that a thread keeps in registers
HELD_WIDE = 24  # the same for sums in double precision
HELD_FUSED = 24  # the same for the fused kernel, which keeps the frame as well
HELD_PACKED = 144  # real numbers of packed covariances, likewise
HELD_ROWS = 64  # the same for some rows of a larger one
SPREAD = 16  # channels of a gradient that one launch adds to
PROGRAMS = 1024  # enough to fill a large card
TILE, SPAN = 6, 8  # rows or columns, and frames, that a thread holds of stacked frames
WARPS = 4  # in a program that correlates them
TILED = 128  # entries of a tile for each warp
MOST_SOLVED = 64  # The solve of a larger prediction would not fit in registers.

_cleared = fused(values="freq mic frame", lengths="")(cleared)


def launch(kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
    """Start a kernel on the device of its first argument. Complex tensors go in as int64."""
    device = arguments[0].device
    plain = [a.view(torch.int64) if _is_complex64(a) else a for a in arguments]
    with torch.cuda.device(device if device.type == "cuda" else -1):
        kernel[(programs,)](*plain, **constants, enable_fp_fusion=True)


def cholesky(floor: Tensor, *matrices: Tensor) -> None:
    """As on the CPU."""
    _tiled(factor.cholesky, *floor.shape, floor, *map(torch.view_as_real, matrices))


def eigenvector(v: Tensor, V: Tensor, grad: Tensor | None, out: Tensor, dV: Tensor | None) -> None:
    """See `ops.matrices`. All are contiguous."""
    sizes = v.shape[:2].numel(), v.shape[3]
    _tiled(eigen.eigenvector, *sizes, v, V, grad, out, dV, matrices=V.shape[2])


def projected(
    W: Tensor, V: Tensor, grad: Tensor | None, out: Tensor, dV: Tensor | None, *flags: bool
) -> None:
    """Likewise."""
    batch, bins, sources, mics = W.shape
    settings = dict(zip(("pairs", "inverted"), map(int, flags), strict=True), sources=sources)
    path = None if grad is None else W.new_empty(batch, bins, sources, sources, mics)
    _tiled(projections.projections, batch * bins, mics, W, V, out, path, **settings)
    if grad is not None:
        tensors = W, V, path, grad, out, dV
        _tiled(projections.projections_back, batch * bins, mics, *tensors, **settings)


def steered(W: Tensor, V: Tensor, grad: Tensor | None, out: Tensor, dV: Tensor | None) -> None:
    """Likewise."""
    sizes, path = (W.shape[:2].numel(), W.shape[3]), None if grad is None else W.new_empty(V.shape)
    _tiled(steering.steering, *sizes, W, V, out, path)
    if grad is not None:
        _tiled(steering.steering_back, *sizes, V, path, grad, out, dV)


def _tiled(kernel: Any, count: int, size: int, *tensors: Tensor | None, **others: Any) -> None:
    room = next_power_of_2(size)
    group = max(TILED // room**2, 1)
    warps = min(group * room**2 // TILED, 16)
    tile = {"GROUP": group, "SIZE": room, "num_warps": warps, "maxnreg": min(2048 // warps, 255)}
    launch(kernel, cdiv(count, group), *tensors, count, size, **tile, **others)


def _is_complex64(argument: Any) -> bool:
    return isinstance(argument, Tensor) and argument.dtype == torch.complex64


def _matrices(W: Tensor) -> Tensor:
    return W.detach().resolve_conj().movedim(1, -1).contiguous()


def _weights(weight: Tensor) -> Tensor:
    return weight.detach().transpose(1, 3).contiguous()


def _on_device(device: torch.device, *numbers: Any) -> Tensor:
    return constant(numbers, torch.int32, device)


def _group(rows: int, mics: int, held: int = HELD) -> int:
    """How many rows a program takes: even shares, as large as its registers allow."""
    return cdiv(rows, cdiv(rows, max(held // mics, 1)))


class Kernels(Passes):
    def __init__(self, lengths: Tensor, bins: int, frames: int, dry: bool = False) -> None:
        super().__init__(lengths.contiguous(), bins, frames, dry)
        self.span = self.spans = 1  # No result's shape depends on these.
        if not dry:
            self.span = min(max(next_power_of_2(self.batch * frames // PROGRAMS), 16), 128)
            self.spans = cdiv(frames, self.span)

    def pack(self, X: Tensor) -> Tensor:
        if self.dry:
            return self._new(X.dtype, self.frames, X.shape[2], self.bins)
        return _cleared(X.detach(), self.lengths).transpose(1, 3).contiguous()

    def unpack(self, Z: Tensor) -> Tensor:
        return Z.transpose(1, 3).clone()

    def channels(self, Z: Tensor) -> int:
        return Z.shape[2]

    def energy(self, Z: Tensor) -> Tensor:
        R = self._new(torch.float32, self.frames, 1, self.bins)
        self._sweep(kernels.energy, (Z.contiguous(), R), 1, Z.shape[2], 1)
        return R.transpose(1, 3)

    def covariances(self, weight: Tensor, Z: Tensor) -> Tensor:
        rows, mics = weight.shape[2], Z.shape[2]
        sums = self._new(torch.float32, self.spans, rows, mics, mics, self.bins)
        tensors, pooled = (_weights(weight), Z, sums), weight.shape[1] == 1
        if mics**2 <= HELD_PACKED:
            kernel, group = kernels.covariances, _group(rows, mics**2, HELD_PACKED)
        else:
            kernel, group = kernels.covariance_rows, _group(mics, mics, HELD_ROWS)
            rows *= mics
        self._sweep(kernel, tensors, rows, mics, group, POOLED=pooled)
        out = self._new(torch.float32, self.bins, *sums.shape[2:5])  # as the solves read it
        torch.sum(sums, 1, out=out.movedim(1, -1))
        return out

    def correlate(self, Y: Tensor, Z: Tensor) -> Tensor:
        rows, mics = Y.shape[2], Z.shape[2]
        group = _group(rows, mics, HELD_WIDE)
        sums = self._new(torch.float64, self.spans, rows, mics, self.bins, 2)
        self._sweep(kernels.correlate, (Y.contiguous(), Z, sums), rows, mics, group)
        return torch.view_as_complex(sums.sum(1)).movedim(-1, 1)

    def project(self, W: Tensor, Z: Tensor) -> Tensor:
        rows, mics = W.shape[2:]
        Y = self._new(Z.dtype, self.frames, rows, self.bins)
        self._sweep(
            kernels.project, (_matrices(W), Z.contiguous(), Y), rows, mics, _group(rows, mics)
        )
        return Y

    def cross_power(self, W: Tensor, Q: Tensor, pooled: bool, Z: Tensor) -> Tensor:
        rows, mics = W.shape[2:]
        R = self._new(
            torch.float32, self.frames, rows, cdiv(self.bins, WARP) if pooled else self.bins
        )
        tensors = _matrices(W), None if Q is W else _matrices(Q), Z, R
        self._sweep(kernels.power, tensors, rows, mics, _group(rows, mics), POOLED=pooled)
        return (R.sum(3, keepdim=True) if pooled else R).transpose(1, 3)

    def moment(self, W: Tensor, weight: Tensor, Z: Tensor) -> Tensor:
        return self._moment_sums(W, weight, Z).sum(1).movedim(-1, 1)

    def power_law_moment(self, W: Tensor, coeffs: Tensor, Z: Tensor) -> Tensor:
        return self._power_law_sums(W, coeffs, Z).sum(1).movedim(-1, 1)

    def spread(self, A: Tensor, weight: Tensor, W: Tensor, Z: Tensor, total: Tensor) -> None:
        rows, mics = W.shape[2:]
        # One row's worth of registers goes to the frame of `total`.
        group, columns = _group(rows, mics, HELD - mics), _group(mics, 1, SPREAD)
        for a, g, w in zip(*(part.split(group, 2) for part in (A, weight, W)), strict=True):
            for part, out in zip(a.split(columns, 3), total.split(columns, 2), strict=True):
                tensors = _matrices(part), _weights(g), _matrices(w), Z, out
                flags = {"POOLED": weight.shape[1] == 1, "COLUMNS": part.shape[3]}
                self._sweep(kernels.spread, tensors, w.shape[2], mics, group, **flags)

    def correlate_past(self, Y: Tensor, lags: Sequence[int], Z: Tensor) -> Tensor:
        return self._stacked_sums(Y.contiguous(), None, Y.shape[2], lags, Z).movedim(-1, 1)

    def project_past(self, W: Tensor, lags: Sequence[int], Z: Tensor) -> Tensor:
        rows, group = W.shape[2], _group(W.shape[2], 1, TILE)
        Y = self._new(Z.dtype, self.frames, rows, self.bins)
        if not self.dry:
            programs = cdiv(self.frames, SPAN) * cdiv(self.bins, WARP) * cdiv(rows, group)
            tensors = _matrices(W), Z.contiguous(), Y, _on_device(Z.device, *lags), self.lengths
            sizes = self.frames, self.bins, Z.shape[2], rows, len(lags)
            tile = {"ROWS": group, "SPAN": SPAN, "BLOCK": WARP, "num_warps": 1}
            launch(past.project_past, self.batch * programs, *tensors, *sizes, **tile)
        return Y

    def regress(
        self, weight: Tensor, ridge: Tensor, lags: Sequence[int], B: Tensor | None, Z: Tensor
    ) -> Tensor:
        mics, size = Z.shape[2], ridge.shape[2]
        out = self._new(Z.dtype, self.bins, mics + 1, size)
        if self.dry:
            return out
        weight = _weights(weight.expand(-1, self.bins, -1, -1))
        V = self._stacked_sums(Z, weight, size + mics, lags, Z)
        if B is not None:
            V[:, size:] = _matrices(B)
        if size > MOST_SOLVED:
            R, B = V.movedim(-1, 1).split([size, mics], 2)
            return out.copy_(ridge_solve(R, B, ridge))
        padded = next_power_of_2(size)
        sizes = {"ROWS": next_power_of_2(mics), "SIZE": padded, "num_warps": max(padded // 8, 1)}
        arguments = V, ridge.detach().contiguous(), out, self.bins, mics, size
        launch(past.solve, self.batch * self.bins, *arguments, LOADING=ROUNDING[4], **sizes)
        return out

    def _stacked_sums(
        self, Y: Tensor, weight: Tensor | None, rows: int, lags: Sequence[int], Z: Tensor
    ) -> Tensor:
        mics, size = Z.shape[2], len(lags) * Z.shape[2]
        if self.dry:
            return self._new(Z.dtype, rows, size, self.bins)
        corners = product(range(0, rows, TILE), range(0, size, TILE))
        # A weighted sum is read only up to its diagonal.
        tiles = [corner for corner in corners if weight is None or corner[1] <= corner[0]]
        programs = self.batch * cdiv(cdiv(self.bins, WARP) * len(tiles), WARPS)
        span = max(cdiv(self.frames, cdiv(PROGRAMS // 2, programs)), 32)
        sums = self._new(Z.dtype, spans := cdiv(self.frames, span), rows, size, self.bins)
        tensors = Y, Z.contiguous(), weight, sums, _on_device(Z.device, *lags, 0), self.lengths
        sizes = _on_device(Z.device, *tiles), len(tiles), self.frames, span, self.bins, mics, rows
        tile = {"TILE": TILE, "WARP": WARP, "BLOCK": WARPS * WARP, "num_warps": WARPS}
        launch(past.correlate_past, programs * spans, *tensors, *sizes, size, **tile)
        return sums.sum(1) if spans > 1 else sums[:, 0]

    def ogive_steps(
        self,
        W: Tensor,
        q: Tensor | None,
        basis: Tensor | None,
        coeffs: Tensor,
        rates: Tensor,
        Z: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        mics, matrices = W.shape[3], None if basis is None else _matrices(basis)
        w, sums = _matrices(W).clone(), None if q is None else _matrices(q).clone()
        delta, programs = torch.empty_like(w), self.batch * cdiv(self.bins, WARP)
        sizes = {"MICS": mics, "ROOM": next_power_of_2(mics), "BLOCK": WARP, "num_warps": 2}
        for lr in [] if self.dry else rates.to(Z.device):
            v = w if matrices is None else (w.transpose(1, 2) * matrices).sum(1, keepdim=True)
            tensors = (
                self._power_law_sums(v.movedim(-1, 1), coeffs, Z),
                v.contiguous(),
                w,
                sums,
                matrices,
                delta,
            )
            launch(
                ogive.finish, programs, *tensors, lr, self.spans, self.bins, **sizes, maxnreg=255
            )
        sums = coeffs.new_empty((0,) * 4) if sums is None else sums
        return w.movedim(-1, 1), sums.movedim(-1, 1), delta.movedim(-1, 1)

    def _moment_sums(self, W: Tensor, weight: Tensor, Z: Tensor) -> Tensor:
        rows, mics = W.shape[2:]
        sums = self._new(Z.dtype, self.spans, rows, mics, self.bins)
        tensors, pooled = (_matrices(W), _weights(weight), Z, sums), weight.shape[1] == 1
        self._sweep(kernels.moment, tensors, rows, mics, _group(rows, mics), POOLED=pooled)
        return sums

    def _power_law_sums(self, W: Tensor, coeffs: Tensor, Z: Tensor) -> Tensor:
        """One read of Z per row if a frame fits in a program's registers; else two in all."""
        rows, mics = W.shape[2:]
        fitting = [n for n in (32, 64, 128, 256) if cdiv(self.bins, n) * mics <= HELD_FUSED]
        if rows > 2 or not fitting or self.dry:
            return self._moment_sums(W, pooled_power_law(self.power(W, True, Z), coeffs), Z)
        sums, block = self._new(Z.dtype, self.spans, rows, mics, self.bins), fitting[0]
        launch(
            kernels.power_law_moment,
            self.batch * self.spans * rows,
            *(
                _matrices(W),
                coeffs,
                Z,
                sums,
                self.lengths,
                self.frames,
                self.span,
                self.bins,
                rows,
            ),
            PIECES=cdiv(self.bins, block),
            MICS=mics,
            BLOCK=block,
            STAGES=3 if block < 256 else 2,  # frames in flight, within 64 KB of shared memory
            num_warps=block // WARP,
        )
        return sums

    def _sweep(
        self, kernel: Any, tensors: tuple, rows: int, mics: int, group: int, **flags: int
    ) -> None:
        if self.dry:
            return
        programs = self.batch * self.spans * cdiv(self.bins, WARP) * cdiv(rows, group)
        sizes = self.lengths, self.frames, self.span, self.bins, rows
        launch(
            kernel,
            programs,
            *tensors,
            *sizes,
            ROWS=group,
            MICS=mics,
            BLOCK=WARP,
            num_warps=1,
            **flags,
        )

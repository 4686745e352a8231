"""The network's frequency scale, which is the same at every sample rate and frame length."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._util.constants import kept
from ..._util.eager import tracing, tracked, without_autocast

BANDS = 192
SPACING = 15.625  # Hz between the narrow bands, as between the bins of a 64 ms frame
NARROW = 128  # bands, up to 2 kHz; the others widen geometrically
CORE = 250.0, 4000.0  # Hz, which hold most of what tells talkers apart
TOP = 8000.0  # Hz. Bins above it count for no band, and follow the last one.
BLOCKS, MANY = 4, 1 << 16  # of a matrix, and the values from which it is applied block by block


class Banded(NamedTuple):
    """A matrix, and some of its columns at a time without their rows of zeros."""

    whole: Tensor
    blocks: list[tuple[int, Tensor]]  # each with its first row

    @staticmethod
    def of(matrix: NDArray, dtype: torch.dtype, device: torch.device) -> "Banded":
        whole, blocks, first = torch.tensor(matrix, dtype=dtype, device=device), [], 0
        for part in np.array_split(matrix, BLOCKS, 1):
            rows = np.flatnonzero(part.any(1)).tolist() or [0]
            blocks.append((rows[0], whole[rows[0] : rows[-1] + 1, first : first + part.shape[1]]))
            first += part.shape[1]
        return Banded(whole, blocks)


class Bands(NamedTuple):
    """Between bins and bands, on the last axis. The first bins may be bands as they are."""

    same: int  # how many are
    into: Banded  # (other bins, other bands): triangular means
    out_of: Banded  # (other bands, other bins): linear interpolation
    core: Tensor  # (bins,): one over their number for those in `CORE`, else zero

    def pool(self, power: Tensor) -> Tensor:
        pooled = self._partly(power, self.into)
        # The first bin is real and often crosses zero, where its logarithm has a huge gradient.
        pooled[..., 0] = pooled[..., 1]
        return pooled

    def spread(self, values: Tensor) -> Tensor:
        return self._partly(values, self.out_of)

    def _partly(self, values: Tensor, matrix: Banded) -> Tensor:
        """Blocks save a CPU most of the arithmetic, but cost more calls and a slower gradient."""
        is_plain = not values.is_cpu or tracing() or tracked(values) or values.numel() < MANY
        blocks = [(0, matrix.whole)] if is_plain else matrix.blocks
        with without_autocast(values):
            parts = (
                values.narrow(-1, self.same + row, len(block)) @ block for row, block in blocks
            )
            return torch.cat([values[..., : self.same], *parts], -1)


def bands_for(bins: int, sample_rate: float | None, like: Tensor) -> Bands:
    """For one-sided spectra. Without a sample rate, they are taken to end at 8 kHz."""
    nyquist = TOP if sample_rate is None else sample_rate / 2
    return _bands(int(bins), nyquist, like.dtype, like.device)


@kept
def _bands(bins: int, nyquist: float, dtype: torch.dtype, device: torch.device) -> Bands:
    wide = np.geomspace(NARROW * SPACING, TOP, BANDS - NARROW + 1)[:-1]
    centres, hertz = np.append(SPACING * np.arange(NARROW), wide), np.linspace(0, nyquist, bins)
    out_of = np.stack([np.interp(hertz, centres, row) for row in np.eye(BANDS)])
    into, step = out_of * (hertz <= TOP), nyquist / max(bins - 1, 1)
    # A band that is narrower than the bins takes those on either side of it.
    between = np.maximum(1 - abs(centres[:, None] - hertz) / step, 0)
    into = np.where(np.gradient(centres)[:, None] < step, between, into)
    into /= np.maximum(into.sum(1, keepdims=True), 1e-9)
    same = NARROW if step == SPACING and bins > NARROW else 0
    core = (hertz >= CORE[0]) & (hertz <= CORE[1])
    matrices = (Banded.of(m[same:, same:], dtype, device) for m in (into.T, out_of))
    shares = torch.tensor(core / max(int(core.sum()), 1), dtype=dtype, device=device)
    return Bands(same, next(matrices), next(matrices), shares)

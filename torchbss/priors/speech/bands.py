"""The network's frequency scale, which is the same at every sample rate and frame length."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._util.constants import kept
from ..._util.eager import without_autocast

BANDS = 192
SPACING = 15.625  # Hz between the narrow bands, as between the bins of a 64 ms frame
NARROW = 128  # bands, up to 2 kHz; the others widen geometrically
CORE = 250.0, 4000.0  # Hz, which hold most of what tells talkers apart
TOP = 8000.0  # Hz. Bins above it count for no band, and follow the last one.


class Bands(NamedTuple):
    """Between bins and bands, on the last axis. The first bins may be bands as they are."""

    into: Tensor  # (other bins, other bands): triangular means
    out_of: Tensor  # (other bands, other bins): linear interpolation
    core: Tensor  # (bins,): one over their number for those in `CORE`, else zero

    def pool(self, power: Tensor) -> Tensor:
        same = BANDS - self.into.shape[1]
        pooled = _partly(power, same, self.into)
        # The first bin is real and often crosses zero, where its logarithm has a huge gradient.
        pooled[..., 0] = pooled[..., 1]
        return pooled

    def spread(self, values: Tensor) -> Tensor:
        same = BANDS - len(self.out_of)
        return _partly(values, same, self.out_of)


def _partly(values: Tensor, same: int, matrix: Tensor) -> Tensor:
    with without_autocast(values):
        return torch.cat([values[..., :same], values[..., same:] @ matrix], -1)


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
    parts = into[same:, same:].T, out_of[same:, same:], core / max(int(core.sum()), 1)
    return Bands(*(torch.tensor(matrix, dtype=dtype, device=device) for matrix in parts))

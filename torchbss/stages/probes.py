"""The one pass over the data that screening needs: three powers of each channel in each frame."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._util.axes import positions
from ..linalg import diagonal, identity_like, inverse, inverse_root, unit
from ..ops import Frames, fused
from .offset import OFFSET_BINS


class Probes(NamedTuple):
    """The powers are (batch, mic, frame), and each bin's is first divided by its own mean."""

    unpredicted: Tensor  # what the other channels cannot predict; its mean is one
    heard: Tensor  # all of it, likewise
    flat: Tensor  # the same, but with all bins counting alike
    emphasis: Tensor  # what a bin counts in the first two, (batch, freq, 1, 1)

    @staticmethod
    @torch.no_grad()
    def of(frames: Frames, C: Tensor, D: Tensor) -> "Probes":
        """For frames with the covariance C, which D whitens."""
        rows, emphasis = _rows(C, D, frames.dtype)
        unpredicted, heard, flat = frames.power(rows, pooled=True)[:, 0].chunk(3, 1)
        return Probes(unpredicted, heard, flat, emphasis)


@fused(C="freq mic mic", D="freq mic mic")
def _rows(C: Tensor, D: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    power = diagonal(C)[..., None]
    emphasis = (power * inverse(power.sum(1, keepdim=True))).mean(2, keepdim=True).sqrt()
    emphasis = emphasis * inverse(emphasis.sum(1, keepdim=True))
    gain, each = emphasis.sqrt(), identity_like(power.mT) * inverse_root(power)
    rows = gain * (unit(D.mH) @ D), gain * each, each * (positions(C, 1) >= OFFSET_BINS)
    return torch.cat([part.to(dtype) for part in rows], 2), emphasis

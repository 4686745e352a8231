"""What a set of kernels must provide."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from ..linalg import fold


class Passes(Protocol):
    """Kernels for one batch. They know its lengths, and know nothing of autograd.

    Z and Y are spectra in the kernels' own layout, with zeros for padding. Matrices are complex64
    (batch, freq, row, mic). Weights and powers are float32 (batch, freq or 1, row, frame). Sums run
    over each item's valid frames.
    """

    def pack(self, X: Tensor) -> Tensor:
        """From complex64 (batch, freq, mic, frame), with any strides and anything as padding."""

    def unpack(self, Z: Tensor) -> Tensor:
        """The inverse of `pack`, and its adjoint."""

    def channels(self, Z: Tensor) -> int:
        """How many Z has."""

    def covariances(self, weight: Tensor, Z: Tensor) -> Tensor:
        """Σ weight x xᴴ for each row of weights, folded: (batch, freq, row, mic, mic)."""

    def energy(self, Z: Tensor) -> Tensor:
        """|x|² summed over microphones, as one row."""

    def correlate(self, Y: Tensor, Z: Tensor) -> Tensor:
        """Σ y xᴴ, in complex128."""

    def project(self, W: Tensor, Z: Tensor, overwrite: bool = False) -> Tensor:
        """W x, packed. With `overwrite` it may take the place of Z."""

    def power(self, W: Tensor, Q: Tensor, Z: Tensor, pooled: bool) -> Tensor:
        """Re(W x ⊙ conj(Q x)), summed over bins if `pooled`."""

    def moment(self, W: Tensor, weight: Tensor, Z: Tensor) -> Tensor:
        """Σ (weight ⊙ W x) xᴴ."""

    def law_moment(self, W: Tensor, law: Tensor, Z: Tensor) -> Tensor:
        """`moment` with a power law of the pooled power as its weight."""

    def spread(self, A: Tensor, weight: Tensor, W: Tensor, Z: Tensor, total: Tensor) -> None:
        """Add Aᴴ (weight ⊙ W x) to `total`, which is packed and contiguous."""

    def ogive_steps(
        self,
        W: Tensor,
        q: Tensor | None,
        basis: Tensor | None,
        law: Tensor,
        rates: list[float],
        Z: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """One iteration of `separators.ogive` per rate: the new W and q, and the last gradient.

        Z is white. The rule is AdaGrad with sums q, or without them plain gradient. `basis` is
        lower triangular, and the identity if None.
        """


def covariances_by_moment(moment: Callable, weight: Tensor, bins: int, mics: int) -> Tensor:
    """Weighted covariances, folded, as moments of filters that pick one channel each."""
    eye = torch.eye(mics, dtype=torch.complex64, device=weight.device).expand(
        len(weight), bins, -1, -1
    )
    return torch.stack(
        [fold(moment(eye, g.expand(-1, -1, mics, -1))) for g in weight.split(1, 2)], 2
    )

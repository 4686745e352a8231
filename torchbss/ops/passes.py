"""What a set of kernels must provide."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .memory import empty


class Passes:
    """Kernels for one batch. They know its lengths, and know nothing of autograd.

    Z and Y are spectra in the kernels' own layout, with zeros for padding. Matrices are complex64
    (batch, freq, row, mic). Weights and powers are float32 (batch, freq or 1, row, frame). Sums run
    over each item's valid frames. A method with a body here needs no kernel of its own.

    A `dry` instance launches nothing, and so only tells the shapes and strides of results.
    """

    run = 1  # Z's axis 1 is time, in steps of so many frames.

    def __init__(self, lengths: Tensor, bins: int, frames: int, dry: bool = False) -> None:
        self.lengths, self.bins, self.frames, self.dry = lengths, bins, frames, dry
        self.batch = lengths.shape[0]

    def channels(self, Z: Tensor) -> int:
        """How many Z has."""
        raise NotImplementedError

    def identity(self, Z: Tensor) -> Tensor:
        """The filters that pick one of its channels each."""
        eye = torch.eye(self.channels(Z), dtype=torch.complex64, device=Z.device)
        return eye.expand(self.batch, self.bins, -1, -1)

    def pack(self, X: Tensor) -> Tensor:
        """From complex64 (batch, freq, mic, frame), with any strides and anything as padding."""
        raise NotImplementedError

    def unpack(self, Z: Tensor) -> Tensor:
        """The inverse of `pack`, and its adjoint."""
        raise NotImplementedError

    def correlate(self, Y: Tensor, Z: Tensor) -> Tensor:
        """Σ y xᴴ, in complex128."""
        raise NotImplementedError

    def covariance(self, Z: Tensor) -> Tensor:
        """Σ x xᴴ, in complex128."""
        return self.correlate(Z, Z)

    def covariances(self, weight: Tensor, Z: Tensor) -> Tensor:
        """Σ weight x xᴴ for each row of weights, packed: (batch, freq, row, mic, mic)."""
        raise NotImplementedError

    def covariances_adjoint(self, H: Tensor, weight: Tensor, Z: Tensor, total: Tensor) -> Tensor:
        """`spread_forms`, and then `forms` with the shape of the weight, in one pass. CPU only."""
        raise NotImplementedError

    def energy(self, Z: Tensor) -> Tensor:
        """|x|² summed over microphones, as one row."""
        raise NotImplementedError

    def project(self, W: Tensor, Z: Tensor) -> Tensor:
        """W x, packed."""
        raise NotImplementedError

    def project_(self, W: Tensor, Z: Tensor) -> None:
        """The same for square W, in the place of Z."""
        Z.copy_(self.project(W, Z))

    def project_add(self, W: Tensor, Z: Tensor, total: Tensor) -> None:
        """Add W x to `total`, which is packed and contiguous."""
        total += self.project(W, Z)

    def zeros_like(self, Z: Tensor) -> Tensor:
        return self._new(Z.dtype, *Z.shape[1:]).zero_()

    def power(self, W: Tensor, pooled: bool, Z: Tensor) -> Tensor:
        """|W x|², summed over bins if `pooled`."""
        return self.cross_power(W, W, pooled, Z)

    def cross_power(self, W: Tensor, Q: Tensor, pooled: bool, Z: Tensor) -> Tensor:
        """Re(W x ⊙ conj(Q x)), likewise."""
        raise NotImplementedError

    def forms(self, H: Tensor, pooled: bool, Z: Tensor) -> Tensor:
        """xᴴ H x for Hermitian H, (batch, freq, row, mic, mic), likewise."""
        eye = self.identity(Z)
        return torch.stack([self.cross_power(h, eye, pooled, Z).sum(2) for h in H.unbind(2)], 2)

    def moment(self, W: Tensor, weight: Tensor, Z: Tensor) -> Tensor:
        """Σ (weight ⊙ W x) xᴴ."""
        raise NotImplementedError

    def power_law_moment(self, W: Tensor, coeffs: Tensor, Z: Tensor) -> Tensor:
        """`moment` with a power law of the pooled power as its weight."""
        raise NotImplementedError

    def power_law_adjoint(
        self, Q: Tensor, W: Tensor, coeffs: Tensor, Z: Tensor, total: Tensor | None
    ) -> Tensor:
        """W's gradient, from Q, that of `power_law_moment`. Z's is added to `total`. CPU only."""
        raise NotImplementedError

    def spread(self, A: Tensor, weight: Tensor, W: Tensor, Z: Tensor, total: Tensor) -> None:
        """Add Aᴴ (weight ⊙ W x) to `total`, which is packed and contiguous."""
        raise NotImplementedError

    def spread_forms(self, H: Tensor, weight: Tensor, Z: Tensor, total: Tensor) -> None:
        """Add weight H x, summed over the rows of H and of the weight, to `total`."""
        eye = self.identity(Z)
        for h, g in zip(H.unbind(2), weight.split(1, 2), strict=True):
            self.spread(eye, g.expand(-1, -1, eye.shape[2], -1), h, Z, total)

    # These three are over stacked frames, x̄(t) = [x(t − lag) for each lag].

    def correlate_past(self, Y: Tensor, lags: Sequence[int], Z: Tensor) -> Tensor:
        """Σ y x̄ᴴ, in complex64."""
        raise NotImplementedError

    def project_past(self, W: Tensor, lags: Sequence[int], Z: Tensor) -> Tensor:
        """W x̄, packed. Negative lags reach ahead."""
        raise NotImplementedError

    def regress(
        self, weight: Tensor, ridge: Tensor, lags: Sequence[int], B: Tensor | None, Z: Tensor
    ) -> Tensor:
        """W = B R⁻¹, with R = Σ weight x̄ x̄ᴴ + diag(ridge), and by default B = Σ weight x x̄ᴴ.

        R's diagonal d is also raised by a share ε, against rounding. A last row follows W, whose
        norm says how far that moves the outputs: the sum of W's rows, times ε d L⁻ᴴ for R = L Lᴴ.
        """
        raise NotImplementedError

    def ogive_steps(
        self,
        W: Tensor,
        q: Tensor | None,
        basis: Tensor | None,
        coeffs: Tensor,
        rates: Tensor,
        Z: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """One iteration of `separators.ogive` per rate: the new W and q, and the last gradient.

        Z is white, and the rates are float32 on the CPU. The rule is AdaGrad with sums q, or
        without them plain gradient. `basis` is lower triangular, and the identity if None.
        """
        raise NotImplementedError

    def _new(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return empty((self.batch, *shape), dtype, self.lengths.device)

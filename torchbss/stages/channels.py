"""Which channels are usable, which is the reference, and the matrices that whiten them."""

import torch
from torch import Tensor

from .._util.branches import maybe
from ..linalg import diagonal, identity_like
from ..ops import lay_out
from ..ops.matrices import cholesky
from .offset import offset_filter
from .status import Status

# Ratios of power.
DEAD = 1e-5  # a channel to the others
DEPENDENT = 1e-9  # what a channel adds to the ones before it, to its own power
EMPTY = 1e-12  # the same, to the mean of the recording


def is_dead(power: Tensor, others: Tensor, least: Tensor | float = DEAD) -> Tensor:
    """Whether a channel's power is under the `least` share of the others', in a batch or stream."""
    return power < least * others


def reference_row(wanted: int, usable: Tensor, live: Tensor) -> Tensor:
    """Selects the `wanted` microphone if it is usable, else the first live one, else the first.

    All three are rows of ones and zeros, (batch, 1, 1, mic). They may be stand-ins of `ops.scan`.
    """
    eye = identity_like(live)
    first = live * (live @ torch.ones_like(eye).triu(1) < 1)
    first = first + (1 - first.sum(3, keepdim=True)) * eye[0]
    return torch.where(usable[..., wanted, None] > 0, eye[wanted], first)


class Channels:
    """What the covariance C of spectra (batch, freq, mic, frame) says of their channels.

    Attributes:
        frames: The spectra, laid out for the kernels.
        covariance, colour, whiten: C = L Lᴴ, L and D, with D C Dᴴ = I on the usable channels.
        dead, dependent, broken, processed: Masks, (batch, mic).
    """

    def __init__(self, X: Tensor, lengths: Tensor) -> None:
        self.frames = lay_out(X, lengths)
        C = self.frames.covariance()
        self._finite = diagonal(C).sum((1, 2)).isfinite()
        if maybe(~self._finite):  # As items of no length they reach no other result or gradient.
            self.frames = lay_out(X, lengths * self._finite)
            C = self.frames.covariance()
        self._lengths, self._offset = lengths, offset_filter(X, self.frames.lengths, C)
        self.covariance = C = C if self._offset is None else self._offset @ C @ self._offset

        power = diagonal(C).detach()
        # The second term keeps the whitening matrix within the range of X's precision.
        empty = EMPTY * power.mean((1, 2), keepdim=True) + torch.finfo(X.dtype).tiny ** 1.5
        loudest, total = power.amax(2, keepdim=True), power.sum(1)
        typical = total.sort(1).values[:, total.shape[1] // 2, None]
        occupied = DEAD * loudest > empty

        def mostly(condition: Tensor) -> Tensor:
            return 2 * (condition & occupied).sum(1) > occupied.sum(1)

        self._silent = (power <= empty).flatten(1).all(1)
        self.dead = mostly(is_dead(power, loudest)) | is_dead(total, typical)
        self._floor = max(DEPENDENT, 100 * torch.finfo(C.dtype).eps) * power + empty
        self.colour, D = self._factor(self.dead)
        self.dependent = mostly(diagonal(D) == 0) & ~self.dead
        self.whiten = D if self._offset is None else D @ self._offset
        self.live, self.broken = ~self.dead & ~self.dependent, torch.zeros_like(self.dead)
        self.processed = self.broken

    @property
    def dropped(self) -> Tensor:
        return self.dead | self.broken | self.processed

    def mark_broken(self, broken: Tensor) -> None:
        """In each item where that leaves a live channel."""
        if not isinstance(broken, Tensor) or (broken.dtype, broken.shape) != (
            torch.bool,
            self.dead.shape,
        ):
            raise ValueError(f"screen must return booleans (batch, mic) = {(*self.dead.shape,)}")
        self.broken = broken & ~self.dead & (self.live & ~broken).any(1, keepdim=True)

    def leave_out(self, processed: Tensor) -> None:
        """Whiten without these channels and the broken ones."""
        self.processed, broken = processed, self.broken | processed
        if maybe(broken):
            some = broken.any(1, keepdim=True)
            # A copy of a broken channel must not take its place.
            D = self._factor(self.dead | broken | (self.dependent & some))[1]
            self.colour = torch.where(some[..., None, None], self.covariance @ D.mH, self.colour)
            self.whiten = D if self._offset is None else D @ self._offset

    def status(self) -> Tensor:
        mics = self.dead.shape[1]
        short = (self._lengths < 2 * mics) & ~self._silent & (mics > 1)
        alone = ((self.live & ~self.dropped).sum(1) == 1) & ~short & (mics > 1)
        return (
            Status.NONFINITE.where(~self._finite)
            | Status.SILENT.where(self._silent & self._finite)
            | Status.TOO_SHORT.where(short)
            | Status.DEAD_CHANNEL.where(self.dead.any(1))
            | Status.DEPENDENT_CHANNEL.where(self.dependent.any(1) & ~short)
            | Status.BROKEN_CHANNEL.where(self.broken.any(1))
            | Status.PROCESSED_CHANNEL.where(self.processed.any(1))
            | Status.ONE_CHANNEL.where(alone)
        )

    def _factor(self, without: Tensor) -> tuple[Tensor, Tensor]:
        return cholesky(self.covariance, self._floor.masked_fill(without[:, None], torch.inf))

"""Which channels are usable, which is the reference, and the matrices that whiten them."""

from functools import cached_property

import torch
from torch import Tensor

from .._util.axes import ranked
from .._util.branches import maybe
from ..linalg import diagonal, identity_like
from ..ops import fused, lay_out
from ..ops.matrices import cholesky
from .offset import offset_filter
from .probes import Probes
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
        self._spoiled = _is_spoiled(C.detach())
        if maybe(self._spoiled):  # As items of no length they reach no other result or gradient.
            self.frames = lay_out(X, lengths * ~self._spoiled)
            C = self.frames.covariance()
        self._lengths, self._offset = lengths, offset_filter(X, self.frames.lengths, C)
        self.covariance = C = C if self._offset is None else self._offset @ C @ self._offset
        self._silent, self.dead, occupied, self._floor = _dead(C.detach(), X.dtype)
        self.colour, D = cholesky(C, self._floor)
        self.dependent, self.live, self.broken = _dependent(D.detach(), occupied, self.dead)
        self.whiten = D if self._offset is None else D @ self._offset
        self.processed = self.broken

    @cached_property
    def probes(self) -> Probes:
        return Probes.of(self.frames, self.covariance, self.whiten)

    def mark_broken(self, broken: Tensor) -> None:
        """In each item where that leaves a live channel."""
        shape = self.dead.shape
        if not isinstance(broken, Tensor) or (broken.dtype, broken.shape) != (torch.bool, shape):
            raise ValueError(f"screen must return booleans (batch, mic) = {(*shape,)}")
        self.broken = _all_but_one(broken, self.dead, self.live)

    def leave_out(self, processed: Tensor) -> None:
        """Whiten without these channels and the broken ones."""
        self.processed, broken = processed, self.broken | processed
        if maybe(broken):
            some = broken.any(1, keepdim=True)
            without = broken | (self.dependent & some)  # A copy must not take a broken one's place.
            D = cholesky(self.covariance, self._floor.masked_fill(without[:, None], torch.inf))[1]
            self.colour = torch.where(some[..., None, None], self.covariance @ D.mH, self.colour)
            self.whiten = D if self._offset is None else D @ self._offset

    def outcome(self) -> tuple[Tensor, Tensor]:
        """The dead, broken and processed channels, and each item's `Status`."""
        masks = self.dead, self.dependent, self.broken, self.processed
        return _outcome(self._lengths, self._spoiled, self._silent, *masks)


@fused(C="freq mic mic")
def _is_spoiled(C: Tensor) -> Tensor:
    return ~diagonal(C).sum((1, 2)).isfinite()


def _mostly(condition: Tensor, occupied: Tensor) -> Tensor:
    return 2 * (condition & occupied).sum(1) > occupied.sum(1)


@fused(C="freq mic mic")
def _dead(C: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The silent items, the dead channels, the bins that hold something, and the least pivots."""
    power = diagonal(C)
    # The second term keeps the whitening matrix within the range of the spectra's precision.
    empty = EMPTY * power.mean((1, 2), keepdim=True) + torch.finfo(dtype).tiny ** 1.5
    loudest, total = power.amax(2, keepdim=True), power.sum(1)
    typical, occupied = ranked(total, 1, total.shape[1] // 2), DEAD * loudest > empty
    dead = _mostly(is_dead(power, loudest), occupied) | is_dead(total, typical)
    floor = max(DEPENDENT, 100 * torch.finfo(C.dtype).eps) * power + empty
    silent = (power <= empty).all((1, 2))
    return silent, dead, occupied, floor.masked_fill(dead[:, None], torch.inf)


@fused(D="freq mic mic", occupied="freq 1", dead="mic")
def _dependent(D: Tensor, occupied: Tensor, dead: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The channels that add nothing to those before them, the live ones, and a mask of none."""
    dependent = _mostly(diagonal(D) == 0, occupied) & ~dead
    return dependent, ~dead & ~dependent, torch.zeros_like(dead)


@fused(broken="mic", dead="mic", live="mic")
def _all_but_one(broken: Tensor, dead: Tensor, live: Tensor) -> Tensor:
    return broken & ~dead & (live & ~broken).any(1, keepdim=True)


@fused(
    lengths="", spoiled="", silent="", dead="mic", dependent="mic", broken="mic", processed="mic"
)
def _outcome(
    lengths: Tensor,
    spoiled: Tensor,
    silent: Tensor,
    dead: Tensor,
    dependent: Tensor,
    broken: Tensor,
    processed: Tensor,
) -> tuple[Tensor, Tensor]:
    mics, dropped = dead.shape[1], dead | broken | processed
    short = (lengths < 2 * mics) & ~silent & (mics > 1)
    alone = ((~dependent & ~dropped).sum(1) == 1) & ~short & (mics > 1)
    return dropped, (
        Status.NONFINITE.where(spoiled)
        | Status.SILENT.where(silent & ~spoiled)
        | Status.TOO_SHORT.where(short)
        | Status.DEAD_CHANNEL.where(dead.any(1))
        | Status.DEPENDENT_CHANNEL.where(dependent.any(1) & ~short)
        | Status.BROKEN_CHANNEL.where(broken.any(1))
        | Status.PROCESSED_CHANNEL.where(processed.any(1))
        | Status.ONE_CHANNEL.where(alone)
    )

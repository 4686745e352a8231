"""The filters that a separator starts from: one towards the talker, and others that block them."""

import numpy as np
import torch
from torch import Tensor

from .._util.axes import ranked
from ..linalg import TINY, abs2, identity_like, inverse, inverse_root, norm2, orthonormalise, unit
from ..ops import fused
from .reference import polarity

ROUNDING = {8: 1e-8, 16: 2e-13}  # as a share of power, by the bytes of a complex number
CANCELLED = 1e-6  # a start whose output has this share of the reference's power has failed


def distortionless(steering: Tensor) -> Tensor:
    """Delay and sum, aᴴ / ‖a‖², for rows aᴴ. On white data it is the MPDR filter."""
    return steering * inverse(norm2(steering))


def decorrelated_start(start: Tensor, steering: Tensor, colour: Tensor) -> Tensor:
    """For a batch: the talkers' filters above the blocking matrix [g, −γI], decorrelated in order.

    The first talker's mixing vector is [γ; g], with γ its first entry that is not small, so a dead
    first microphone does no harm. The result, (batch, freq, mic, mic), is for the white data.
    """
    a, eye, talkers = steering[:, :, :1].mH, identity_like(colour), start.shape[2]
    size = abs2(a.detach())
    pivot = (4 * size >= size.amax(2, keepdim=True)).byte().argmax(2, keepdim=True)
    others = torch.arange(len(eye) - 1, device=a.device)[:, None]
    others = others + (others >= pivot)
    blocking = a.gather(2, others) * eye[pivot[..., 0]] - a.gather(2, pivot) * eye[others[..., 0]]
    rows = torch.cat([start, blocking], 2)
    # A row is dropped when no more than rounding is left of the channels that it combines.
    terms = abs2(rows.detach()) @ abs2(colour.detach()).sum(3, keepdim=True)
    rows = orthonormalise(rows @ colour, ROUNDING[a.itemsize] * terms)
    return rows if talkers == 1 else sorted_rows(rows, norm2(rows) > 0)[:, :, : len(eye)]


def fourier_start(steering: Tensor) -> Tensor:
    """For a stream, which has no covariance yet: Fourier rows with the phases of a unit row aᴴ."""
    known = abs2(steering) > TINY
    phases = torch.where(known, steering * inverse_root(abs2(steering), TINY), 1)
    rows = phases.new_tensor(np.fft.fft(np.eye(steering.shape[3]), norm="ortho")) * phases
    first = torch.where(norm2(steering) > 0.5, distortionless(steering), rows[:, :, :1])
    return torch.cat([first, rows[:, :, 1:]], 2)


def sorted_rows(rows: Tensor, keys: Tensor) -> Tensor:
    """Largest key first."""
    order = keys.float().argsort(dim=2, descending=True, stable=True)
    return rows.gather(2, order.expand_as(rows))  # `take_along_dim` would fix an export's batch.


@fused(vectors="freq mic talker", selector="1 1 mic", dropped="mic", deaf="mic", low="bin mic mic")
def steering_rows(
    vectors: Tensor, selector: Tensor, dropped: Tensor, deaf: Tensor | None, low: Tensor | None
) -> Tensor:
    """Rows without the dropped and any `deaf` channels, and with the polarity that `low` shows.

    Only the direction counts, so each gets the norm of a vector of ones.
    """
    heard_by = ~dropped if deaf is None else ~dropped & ~deaf
    heard_by = heard_by if low is None else heard_by * polarity(low, selector)
    rows = (vectors.mH * heard_by[:, None, None]).to(selector.dtype)
    return rows.shape[3] ** 0.5 * unit(rows)


@fused(
    steering="freq talker mic",
    selector="1 1 mic",
    image="freq 1 mic",
    L="freq mic mic",
    D="freq mic mic",
)
def levelled_start(
    steering: Tensor,
    selector: Tensor,
    image: Tensor,
    L: Tensor,
    D: Tensor,
    balance: float,
    loudest: int,
    mpdr: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    """The steering rows and their filters, the level, and the filters that give u."""
    start = distortionless(steering @ D.mH) @ D if mpdr else distortionless(steering)
    power, heard = norm2(start @ L), norm2(image)
    cancelled = power <= CANCELLED * heard
    steering, start = (torch.where(cancelled, selector, row) for row in (steering, start))
    level = _level(torch.where(cancelled, heard, power)[:, :, 0, None], balance, loudest)
    return steering, start, level, (level * D).to(dtype)


def _level(power: Tensor, balance: float, loudest: int) -> Tensor:
    """The amplitude of each bin: its own at a `balance` of zero, the same for all at one."""
    # A hum or an offset fills the few `loudest` bins, and must not outweigh all the others.
    usual = ranked(power, 1, power.shape[1] - 1 - loudest)
    power = torch.minimum(power, usual + CANCELLED * power.amax(1, keepdim=True))
    occupied = power > 0
    amplitude = torch.where(occupied, power, 1) ** ((1 - balance) / 2) * occupied
    return amplitude * inverse_root(amplitude.square().mean(1, keepdim=True))

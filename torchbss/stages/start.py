"""The filters that a separator starts from: one towards the talker, and others that block them."""

import numpy as np
import torch
from torch import Tensor

from ..linalg import TINY, abs2, identity_like, inverse, inverse_root, norm2, orthonormalise

ROUNDING = {8: 1e-8, 16: 2e-13}  # as a share of power, by the bytes of a complex number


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

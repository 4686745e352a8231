"""Everything that is worked out once, before the first iteration.

The iterations run on whitened data u = level · D x. There the covariance is a multiple of the
identity, single precision is enough however alike the microphones are, and whatever is missing
from the recording (a dead or repeated channel, an empty band) is exactly zero.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from ..linalg import abs2, identity_like, inverse_root, norm2, orthonormalise, unit
from ..ops import Frames
from ..weighting import Weighting
from .fit import Status
from .guidance import absence_from, presence_along
from .projection import quietest
from .whitening import Whitened

CANCELLED = 1e-6  # a start whose output has this share of the reference's power has failed
NARROW = 0.02  # the share of bins that a tone may fill

AimKind = Literal["nothing", "start", "direction", "presence"]  # what the caller gave


@dataclass(frozen=True)
class Mixture:
    """A batch made ready. Filters are rows: v on the whitened data is v D on the microphones."""

    frames: Frames  # u
    colour: Tensor  # L, with C = L Lᴴ; (batch, freq, mic, mic)
    whiten: Tensor  # D, with D C Dᴴ = I on the live directions
    level: Tensor  # (batch, freq, 1, 1); its square averages one over the bins
    flat: Tensor  # what turns weighted covariances of u into those of D x
    steering: Tensor  # the starting mixing vector as a row, aᴴ; (batch, freq, 1, mic)
    start: Tensor  # the starting filter on the microphones, with wᴴa = 1
    image: Tensor  # the filter on D x that gives the reference microphone
    aim: AimKind
    weighting: Weighting  # the prior and a cue, at work on u
    reference: Tensor  # (batch,)
    dropped: Tensor  # (batch, mic)
    status: Tensor  # (batch,)

    @property
    def absence(self) -> Tensor | None:
        return self.weighting.absence


class Aim(NamedTuple):
    """What is known about the target."""

    steering: Tensor  # mixing vectors to start from, (batch, freq, mic)
    presence: Tensor | None  # (batch, freq or 1, 1, frame)
    kind: AimKind


def analyse(
    found: Whitened, aim: Aim, prior: nn.Module, reference: int | None, mpdr: bool, balance: float
) -> Mixture:
    """Choose the reference and the start, and whiten and level the data."""
    frames, C, L, D, dead, dropped, status = found
    mics, live = dropped.shape[1], ~dropped
    # A reference that the user chose may be broken, since it only sets the scale.
    wanted, unfit = (0, dropped) if reference is None else (reference, dead)
    chosen = torch.where(unfit[:, wanted], dropped.byte().argmin(1), wanted)
    status = status | Status.DEAD_REFERENCE.where(unfit[:, wanted])
    selector = one_hot(chosen, mics)[:, None, None].to(L.dtype)
    image = selector @ L

    # Only the direction counts: every start gets the norm of a vector of ones.
    steering = mics**0.5 * unit((aim.steering.conj() * live[:, None])[:, :, None].to(L.dtype))
    presence = (
        presence_along(steering, frames, C, live) if aim.kind == "direction" else aim.presence
    )
    absence = None if presence is None else absence_from(presence, frames.lengths)
    start = _distortionless(steering @ D.mH) @ D if mpdr else _distortionless(steering)
    cancelled = norm2(start @ L) <= CANCELLED * norm2(image)
    steering, start = (torch.where(cancelled, selector, row) for row in (steering, start))
    level = _level(norm2(start @ L), balance)

    white = frames.project((level * D).to(frames.dtype), last_use=True)
    weighting = Weighting(prior, white, absence)
    flat = inverse_root(level[..., None].to(frames.dtype.to_real()) ** 2) ** 2
    mixture = Mixture(
        white,
        L,
        D,
        level,
        flat,
        steering,
        start,
        image,
        aim.kind,
        weighting,
        chosen,
        dropped,
        status,
    )
    return mixture if aim.presence is None else _started_from_absence(mixture)


def starting_rows(mixture: Mixture) -> Tensor:
    """The starting filter above the blocking matrix [g, −γI], decorrelated in that order.

    γ is the mixing vector's first entry that is not small, so a dead first microphone does no harm.
    """
    a, eye = mixture.steering.mH, identity_like(mixture.colour)
    size = abs2(a.detach())
    pivot = (4 * size >= size.amax(2, keepdim=True)).byte().argmax(2, keepdim=True)
    others = torch.arange(len(eye) - 1, device=a.device)[:, None]
    others = others + (others >= pivot)
    blocking = a.gather(2, others) * eye[pivot[..., 0]] - a.gather(2, pivot) * eye[others[..., 0]]
    rows = torch.cat([mixture.start, blocking], 2)
    # A row is dropped when no more than rounding is left of the channels that it combines.
    terms = abs2(rows.detach()) @ abs2(mixture.colour.detach()).sum(3, keepdim=True)
    return orthonormalise(rows @ mixture.colour, 1e3 * torch.finfo(a.dtype).eps * terms)


def _started_from_absence(mixture: Mixture) -> Mixture:
    """Start from the filter that is quietest where the talker is absent."""
    assert mixture.absence is not None
    frames, L = mixture.frames, mixture.colour
    V = mixture.flat * frames.covariances(mixture.absence)
    v = quietest(unit(mixture.start @ L).to(frames.dtype), V).to(L.dtype)
    steering = v @ L.mH
    scale = L.shape[3] ** 0.5 * inverse_root(norm2(steering))
    start = v @ mixture.whiten * (norm2(steering) * scale / L.shape[3])
    return replace(mixture, steering=steering * scale, start=start)


def _distortionless(row: Tensor) -> Tensor:
    return row * inverse_root(norm2(row)) ** 2


def _level(power: Tensor, balance: float) -> Tensor:
    """The amplitude of each bin: its own at a `balance` of zero, the same for all at one."""
    # A hum or an offset fills a few bins, and must not outweigh all the others.
    loudest = power.topk(int(NARROW * power.shape[1]) + 1, dim=1).values
    power = torch.minimum(power, loudest[:, -1:] + CANCELLED * loudest[:, :1])
    occupied = power > 0
    amplitude = torch.where(occupied, power, 1) ** ((1 - balance) / 2) * occupied
    return amplitude * inverse_root(amplitude.square().mean(1, keepdim=True))

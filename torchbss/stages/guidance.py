"""Cues at work: from a cue to its talker's presence, and from that to the prior's weights.

A talker's filter is to null what is heard in their absence, so there their weight is raised.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.functional import avg_pool1d, pad

from .._util.checks import check_broadcast, require
from .._util.constants import constant
from ..cues import Activity, Cue, Mask, steering_of
from ..linalg import TINY, diagonal, inverse_root, unit
from ..ops import Frames, cleared, fused
from .stft import STFT

LEAST_GATE = 0.1  # how present a talker is taken to be, relative to usual, where a cue says not
FAINT = 1e-4  # Less presence than this is none, which bounds the gradient of an empty mask.


class Aim(NamedTuple):
    """What a cue or a start says about the talkers in some spectra."""

    steering: Tensor  # mixing vectors to start from, (batch, freq, mic, talker)
    presence: Tensor | None = None  # (batch, freq or 1, talker, frame)
    noise: Tensor | None = None  # a mask's own for the noise, like `presence`


def aim_of(X: Tensor, cue: Cue | None, start: Tensor | None, sample_rate: float | None) -> Aim:
    if cue is not None and not isinstance(cue, Activity | Mask):
        if start is not None:
            raise ValueError("give either a cue or a start, not both")
        return Aim(steering_of(cue, X, sample_rate))
    vector = constant(1, X.dtype, X.device)
    if start is not None:
        vector = torch.as_tensor(start, device=X.device)
        require(vector.isfinite(), "start holds NaN or infinity")
    batch, bins, mics, _ = X.shape
    steering = check_broadcast(vector, "start", batch=batch, freq=bins, mic=mics)[..., None]
    if isinstance(cue, Activity):
        if cue.rate is not None:
            raise ValueError("spectra have no clock: give activity per frame, or use FrontEnd")
        return Aim(steering, _on_grid(cue.values, "activity", X)[:, None])
    masks = () if cue is None else (cue.values, cue.noise)
    grid = (_on_grid(m, "a mask", X, freq=bins).transpose(1, 2) for m in masks if m is not None)
    return Aim(steering, *grid)


def _on_grid(values: Tensor, name: str, X: Tensor, **freq: int) -> Tensor:
    """`torch.stft` has one frame fewer unless the hop divides the length. Its last is repeated."""
    values = values.to(X.device, X.dtype.to_real())
    size, frames = values.shape[-1], X.shape[3]
    if 0 < size <= frames <= size + 1 and (is_compiling() or size < frames):
        values = values.index_select(-1, torch.arange(frames, device=X.device).clamp_max(size - 1))
    talker = {"talker": values.shape[1]} if values.ndim > 2 + len(freq) else {}
    values = check_broadcast(values, name, batch=X.shape[0], **talker, **freq, frame=X.shape[3])
    return values if talker else values[:, None]


def on_frames(cue: Activity, stft: STFT, rate: float, samples: int, lengths: Tensor) -> Activity:
    """One value per frame: the mean over the middle half of that frame."""
    values, frames = cue.values, stft.frames(samples)
    if values.shape[0] not in (1, lengths.shape[0]):
        raise ValueError(f"activity has {len(values)} items, but the batch has {len(lengths)}")
    if cue.rate is not None:
        device = "cpu" if values.is_mps else values.device  # `at` needs double precision.
        values = cue.at(torch.arange(samples, device=device), rate).values
    elif samples // stft.hop < values.shape[-1] <= frames:
        return cue
    elif values.shape[-1] != samples:
        raise ValueError(
            f"activity needs a rate, or one value for each of {samples} samples or {frames} "
            f"frames; got {values.shape[-1]}"
        )
    values = cleared(values, lengths.to(values.device))
    if cue.rate is not None:
        rule = "the talker's activity lies past the recording's end; is it in seconds?"
        require(values.any() | ~cue.values.any(), rule)
    reach = max(stft.n_fft // 4, 1)
    padded = pad(values, (reach, reach + -samples % stft.hop))
    return Activity(avg_pool1d(padded, 2 * reach, stft.hop).clamp(0, 1))


def agreement(along: Tensor, total: Tensor, emphasis: Tensor) -> Tensor:
    """From zero to one, how nearly each frame comes from one direction alone.

    Takes the power `along` the unit steering vector, that of all microphones, and a weight per bin.
    """
    fit = (emphasis * (along / (total + TINY)) ** 2).mean(1, keepdim=True)
    return (fit / (emphasis.mean(1, keepdim=True) + TINY)) ** 2


def presence_along(steering: Tensor, frames: Frames, C: Tensor, live: Tensor) -> Tensor:
    """How well each frame fits the steering rows, (batch, 1, talker, frame), on the live mics."""
    power = (diagonal(C) * live[:, None]).mean(2)[..., None, None]
    scale = inverse_root(power)
    frames = frames.project(scale * live[:, None].diag_embed())
    emphasis = power * scale * inverse_root(power.mean(1, keepdim=True))
    along = frames.power(unit(steering), pooled=False)
    return agreement(along, frames.energy(), emphasis.to(along.dtype))


def gate(presence: Tensor, usual: Tensor) -> Tensor:
    """How much more present than usual the talker is. Their weight is divided by it."""
    return presence / (usual + TINY) + LEAST_GATE


@fused(presence="freq talker frame", lengths="")
def absence_from(presence: Tensor, lengths: Tensor) -> Tensor:
    """One over the gate, scaled to a mean of one in each bin."""

    def mean(values: Tensor) -> Tensor:
        return values.sum(3, keepdim=True) / lengths.clamp_min(1)[:, None, None, None]

    presence = cleared(presence + FAINT, lengths)
    absence = cleared(1 / gate(presence, mean(presence)), lengths)
    return absence / (mean(absence) + TINY)

"""Cues say whom to extract. A complex tensor is one too: the talker's steering vectors."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d, pad

from .checks import check_broadcast, check_range
from .linalg import TINY, unit
from .ops import valid
from .stft import STFT, frequencies

__all__ = ["Activity", "Direction", "Mask"]

SPEED_OF_SOUND = 343.0  # metres per second
SEGMENT_RATE = 100  # values per second
LEAST_GATE = 0.1  # how present a talker is taken to be, relative to usual, where a cue says not


class Direction:
    """Where the talker is, seen from the array.

    Args:
        mics: Positions in metres, (mic, 3).
        towards: A vector of any length from the array to the talker, (3,) or (batch, 3).
    """

    def __init__(self, mics: Tensor | Sequence, towards: Tensor | Sequence) -> None:
        self.mics, self.towards = torch.as_tensor(mics), torch.as_tensor(towards)
        if self.mics.ndim != 2 or self.mics.shape[1] != 3:
            raise ValueError(f"mics must have axes (mic, 3), got {tuple(self.mics.shape)}")
        if self.towards.ndim not in (1, 2) or self.towards.shape[-1] != 3:
            raise ValueError(f"towards must be (3,) or (batch, 3), got {tuple(self.towards.shape)}")
        finite = self.mics.isfinite().all() and self.towards.isfinite().all()
        if not finite or not self.towards.any(-1).all():
            raise ValueError("mics and towards must be finite, and towards must not be zero")

    def steering(self, hertz: Tensor) -> Tensor:
        """A plane wave's mixing vectors at these frequencies, (batch or 1, freq, mic)."""
        towards = unit(self.towards.to(hertz).reshape(-1, 1, 1, 3))
        lead = (self.mics.to(hertz) * towards).sum(-1) / SPEED_OF_SOUND
        return torch.exp(2j * math.pi * hertz[:, None] * lead)


class Activity:
    """When the talker speaks, as diarisation tells it.

    Args:
        values: From zero to one, (time,) or (batch, time). One per frame; for `FrontEnd`, one per
            sample will do as well.
        rate: Values per second, for `FrontEnd` and any other spacing. Past their end is silence.
    """

    def __init__(self, values: Tensor | Sequence, rate: float | None = None) -> None:
        self.values = _shares(values, "activity", "(time,) or (batch, time)", 1)
        self.rate = None if rate is None else check_range(rate, "rate")

    @classmethod
    def of_segments(cls, segments: Sequence[Sequence[float]]) -> "Activity":
        """From (start, end) pairs in seconds."""
        spans = torch.as_tensor(segments, dtype=torch.double)
        if spans.ndim != 2 or spans.shape[1] != 2 or not len(spans):
            raise ValueError(f"segments must be (start, end) pairs, got shape {tuple(spans.shape)}")
        if not ((spans[:, 0] >= 0) & (spans[:, 0] < spans[:, 1]) & (spans[:, 1] < 1e6)).all():
            raise ValueError("segments must be in seconds, with 0 <= start < end < 1e6")
        values = torch.zeros(math.ceil(spans.max() * SEGMENT_RATE))
        for start, end in (spans * SEGMENT_RATE).tolist():
            values[math.floor(start) : math.ceil(end)] = 1
        return cls(values, SEGMENT_RATE)

    def at(self, samples: Tensor, sample_rate: float) -> "Activity":
        """One value for each of these samples, and zero past its end. It must have a rate."""
        assert self.rate is not None
        places = (samples.double() * (self.rate / sample_rate)).long()
        return Activity(pad(self.values, (0, 1))[:, places.clamp_max(self.values.shape[1])])

    def on_frames(
        self, stft: STFT, sample_rate: float, samples: int, lengths: Tensor
    ) -> "Activity":
        """One value per frame: the mean over the middle half of that frame."""
        values, frames = self.values, stft.frames(samples)
        if len(values) not in (1, len(lengths)):
            raise ValueError(f"activity has {len(values)} items, but the batch has {len(lengths)}")
        if self.rate is not None:
            values = self.at(torch.arange(samples), sample_rate).values
        elif values.shape[1] == frames:
            return self
        elif values.shape[1] != samples:
            raise ValueError(
                f"activity needs a rate, or one value for each of {samples} samples or {frames} "
                f"frames; got {values.shape[1]}"
            )
        values = torch.where(valid(lengths.to(values.device), samples), values, 0)
        if self.rate is not None and self.values.any() and not values.any():
            raise ValueError(
                "the talker's activity lies past the recording's end; is it in seconds?"
            )
        reach = max(stft.n_fft // 4, 1)
        padded = pad(values, (reach, reach + -samples % stft.hop))
        return Activity(avg_pool1d(padded, 2 * reach, stft.hop).clamp(0, 1))


class Mask:
    """The talker's share of each bin and frame, as a network tells it.

    Args:
        values: From zero to one, (freq, frame) or (batch, freq, frame). For `FrontEnd`, the bins
            and frames are those of its `stft`.
    """

    def __init__(self, values: Tensor) -> None:
        self.values = _shares(values, "a mask", "(freq, frame) or (batch, freq, frame)", 2)


Cue: TypeAlias = Direction | Tensor | Activity | Mask


def _shares(values: Tensor | Sequence, name: str, axes: str, ndim: int) -> Tensor:
    """The values as floating-point numbers with a batch axis."""
    values = torch.as_tensor(values)
    if values.ndim not in (ndim, ndim + 1) or values.is_complex():
        raise ValueError(f"{name} must be real, {axes}, got {values.dtype} {tuple(values.shape)}")
    if not ((values >= 0) & (values <= 1)).all():
        raise ValueError(f"{name} must lie between 0 and 1")
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    return values[None] if values.ndim == ndim else values


def steering_of(cue: object, X: Tensor, sample_rate: float | None) -> Tensor:
    """The mixing vectors, (batch, freq, mic), that a cue gives for spectra X."""
    batch, bins, mics, _ = X.shape
    if isinstance(cue, Direction):
        if len(cue.mics) != mics:
            raise ValueError(f"the cue has {len(cue.mics)} mics, but the input has {mics}")
        vector = cue.steering(frequencies(X, sample_rate))
    elif not isinstance(cue, Tensor):
        raise TypeError(
            "cue must be a cues.Direction or a tensor of steering vectors, or for a batch "
            f"separator a cues.Activity or cues.Mask; got {type(cue).__name__}"
        )
    elif not cue.isfinite().all():
        raise ValueError("the cue's steering vector holds NaN or infinity")
    else:
        vector = cue.to(X.device)
    return check_broadcast(vector, "the cue's steering vector", batch=batch, freq=bins, mic=mics)


def presence_of(cue: Activity | Mask, X: Tensor) -> Tensor:
    """How much of the talker there is, (batch, freq or 1, 1, frame)."""
    batch, bins, _, frames = X.shape
    values = cue.values.to(X.device, X.dtype.to_real())
    if isinstance(cue, Mask):
        return check_broadcast(values, "a mask", batch=batch, freq=bins, frame=frames)[:, :, None]
    if cue.rate is not None:
        raise ValueError("spectra have no clock: give activity per frame, or use FrontEnd")
    return check_broadcast(values, "activity", batch=batch, frame=frames)[:, None, None]


def agreement(along: Tensor, total: Tensor, emphasis: Tensor) -> Tensor:
    """From zero to one, how nearly each frame comes from one direction alone.

    Takes the power `along` the unit steering vector, that of all microphones, and a weight per bin.
    """
    fit = (emphasis * (along / (total + TINY)) ** 2).mean(1, keepdim=True)
    return (fit / (emphasis.mean(1, keepdim=True) + TINY)) ** 2

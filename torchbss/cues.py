"""Cues say whom to extract. A complex tensor is one too: the talker's steering vectors.

A cue may describe several talkers, on an axis of their own. Output k is then talker k.
"""

import math
from collections.abc import Sequence
from copy import copy
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from ._util.checks import check_broadcast, check_range, require
from .linalg import precise, unit

__all__ = ["Activity", "Direction", "Mask", "Turn"]

SPEED_OF_SOUND = 343.0  # metres per second
SEGMENT_RATE = 100  # values per second
MOST_TALKERS = 256


class Direction:
    """Where the talker is, seen from the array.

    Args:
        mics: Positions in metres, (mic, 3).
        towards: A vector of any length from the array to the talker: (3,), (batch, 3) or
            (batch, talker, 3).
    """

    __match_args__ = "mics", "towards"

    def __init__(self, mics: Tensor | Sequence, towards: Tensor | Sequence) -> None:
        self.mics, self.towards = torch.as_tensor(mics), torch.as_tensor(towards)
        if self.mics.ndim != 2 or self.mics.shape[1] != 3:
            raise ValueError(f"mics must have axes (mic, 3), got {tuple(self.mics.shape)}")
        if self.towards.ndim not in (1, 2, 3) or self.towards.shape[-1] != 3:
            raise ValueError(
                "towards must be (3,), (batch, 3) or (batch, talker, 3), "
                f"got {tuple(self.towards.shape)}"
            )
        rule = "mics and towards must be finite, and towards must not be zero"
        require(self.mics.isfinite(), rule)
        require(self.towards.isfinite() & self.towards.any(-1, keepdim=True), rule)

    def steering(self, hertz: Tensor) -> Tensor:
        """A plane wave's mixing vectors: (batch or 1, freq, mic), then any talker axis."""
        towards = unit(self.towards.to(hertz))
        lead = (self.mics.to(hertz) * torch.atleast_2d(towards)[..., None, :]).sum(-1)
        vectors = torch.exp(2j * math.pi * hertz[:, None] * (lead[..., None, :] / SPEED_OF_SOUND))
        return vectors.movedim(1, 3) if towards.ndim == 3 else vectors


class Turn(NamedTuple):
    """A stretch in which a talker speaks. Talkers count from 0, and times are in seconds."""

    talker: int
    start: float
    end: float


class Activity:
    """When the talker speaks, as diarisation tells it.

    Args:
        values: From zero to one, (time,), (batch, time) or (batch, talker, time). One per
            frame; for `FrontEnd`, one per sample will do as well.
        rate: Values per second, for `FrontEnd` and any other spacing. Past their end is silence.
    """

    __match_args__ = "values", "rate"

    def __init__(self, values: Tensor | Sequence, rate: float | None = None) -> None:
        self.values = _shares(values, "activity", "time")
        self.rate = None if rate is None else check_range(rate, "rate")

    @classmethod
    def of_segments(
        cls, segments: Sequence[Sequence[float]], *others: Sequence[Sequence[float]]
    ) -> "Activity":
        """From (start, end) pairs in seconds: a list of them for each talker."""
        each = pad_sequence([_on_and_off(pairs) for pairs in (segments, *others)], True)
        return cls(each[None] if others else each, SEGMENT_RATE)

    @classmethod
    def of_turns(cls, turns: Sequence[Sequence[float]]) -> "Activity":
        """From (talker, start, end), as in `Turn`. It has a talker axis, also for one talker."""
        if not len(turns) or any(len(turn) != 3 for turn in turns):
            raise ValueError("turns must be one or more of (talker, start, end)")
        if any(isinstance(k, str) or k not in range(MOST_TALKERS) for k, _, _ in turns):
            raise ValueError(f"a turn's talker must be a whole number under {MOST_TALKERS}")
        count = int(max(turn[0] for turn in turns)) + 1
        own = ([(start, end) for k, start, end in turns if k == n] for n in range(count))
        each = [_on_and_off(pairs) if pairs else torch.zeros(0) for pairs in own]
        return cls(pad_sequence(each, True)[None], SEGMENT_RATE)

    def at(self, samples: Tensor, sample_rate: float) -> "Activity":
        """One value for each of these samples, and zero past its end. It must have a rate."""
        assert self.rate is not None
        places = (samples.double() * (self.rate / sample_rate)).long()
        return Activity(pad(self.values, (0, 1))[..., places.clamp_max(self.values.shape[-1])])


class Mask:
    """The talker's share of each bin and frame, as a network tells it.

    Args:
        values: From zero to one: (freq, frame), (batch, freq, frame) or (batch, talker, freq,
            frame). For `FrontEnd`, the bins and frames are those of its `stft`, or of `torch.stft`.
        noise: Likewise the share of all else, for `MVDR` and `GEV`. By default 1 − values.
    """

    __match_args__ = "values", "noise"

    def __init__(self, values: Tensor, noise: Tensor | None = None) -> None:
        self.values = _shares(values, "a mask", "freq", "frame")
        self.noise = None if noise is None else _shares(noise, "a mask", "freq", "frame")
        if self.noise is not None and self.noise.shape != self.values.shape:
            raise ValueError(f"the noise's mask must have the talker's shape, {(*values.shape,)}")


Cue = Direction | Tensor | Activity | Mask


def _shares(values: Tensor | Sequence, name: str, *axes: str) -> Tensor:
    """The values as floating-point numbers with a batch axis."""
    values, last = torch.as_tensor(values), ", ".join(axes)
    if not 0 <= values.ndim - len(axes) <= 2 or values.is_complex():
        raise ValueError(
            f"{name} must be real, ({last}), (batch, {last}) or (batch, talker, {last}), "
            f"got {values.dtype} {tuple(values.shape)}"
        )
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    if values.numel():
        least, most = values.detach().aminmax()
        require((least >= 0) & (most <= 1), f"{name} must lie between 0 and 1")
    return values[None] if values.ndim == len(axes) else values


def _on_and_off(segments: Sequence[Sequence[float]]) -> Tensor:
    spans = torch.as_tensor(segments, dtype=torch.double)
    if spans.ndim != 2 or spans.shape[1] != 2 or not len(spans):
        raise ValueError(f"segments must be (start, end) pairs, got shape {tuple(spans.shape)}")
    if not ((spans[:, 0] >= 0) & (spans[:, 0] < spans[:, 1]) & (spans[:, 1] < 1e6)).all():
        raise ValueError("segments must be in seconds, with 0 <= start < end < 1e6")
    values = torch.zeros(math.ceil(spans.max() * SEGMENT_RATE))
    for start, end in (spans * SEGMENT_RATE).tolist():
        values[math.floor(start) : math.ceil(end)] = 1
    return values


def talkers_in(cue: Cue | None) -> int:
    if isinstance(cue, Tensor):
        return cue.shape[3] if cue.ndim == 4 else 1
    if cue is None:
        return 0
    values = cue.towards if isinstance(cue, Direction) else cue.values
    return values.shape[1] if values.ndim == 3 + isinstance(cue, Mask) else 1


def part_of(cue: Cue | None, items: slice, frames: int | None = None) -> Cue | None:
    """The cue for some items of its batch, and for their first frames."""

    def own(values: Tensor, unbatched: int) -> Tensor:
        return values[items] if values.ndim > unbatched and values.shape[0] > 1 else values

    if cue is None or isinstance(cue, Tensor):
        return None if cue is None else own(cue, 2)
    part = copy(cue)
    if isinstance(part, Direction):
        part.towards = own(part.towards, 1)
        return part
    part.values = own(part.values, 1)[..., :frames]
    if isinstance(part, Mask) and part.noise is not None:
        part.noise = own(part.noise, 1)[..., :frames]
    return part


def frequencies(X: Tensor, sample_rate: float | None) -> Tensor:
    """The frequency in Hz of each bin of one-sided spectra (batch, freq, mic, frame)."""
    if sample_rate is None:
        raise ValueError("a band or a direction needs frequencies: pass sample_rate in the call")
    nyquist = check_range(sample_rate, "sample_rate") / 2
    return torch.linspace(0, nyquist, X.shape[1], dtype=X.dtype.to_real(), device=X.device)


def steering_of(cue: object, X: Tensor, sample_rate: float | None) -> Tensor:
    """The mixing vectors, (batch, freq, mic, talker), that a cue gives for spectra X."""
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
    else:
        require(cue.isfinite(), "the cue's steering vector holds NaN or infinity")
        vector = cue.to(X.device, precise(X[..., :0]).dtype)  # Not every device has double.
    talker = {"talker": vector.shape[3]} if vector.ndim == 4 else {}
    axes = {"batch": batch, "freq": bins, "mic": mics, **talker}
    vector = check_broadcast(vector, "the cue's steering vector", **axes)
    return vector if talker else vector[..., None]

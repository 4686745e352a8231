"""Cues say whom to extract."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .checks import check_broadcast
from .linalg import unit
from .stft import frequencies

__all__ = ["Direction"]

SPEED_OF_SOUND = 343.0  # metres per second


class Direction:
    """A distant talker's direction, which gives a separator its starting mixing vector.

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


def steering_of(cue: Direction | Tensor, X: Tensor, sample_rate: float | None) -> Tensor:
    """The mixing vectors, (batch, freq, mic), that a cue gives for spectra X."""
    batch, bins, mics, _ = X.shape
    if isinstance(cue, Direction):
        if len(cue.mics) != mics:
            raise ValueError(f"the cue has {len(cue.mics)} mics, but the input has {mics}")
        vector = cue.steering(frequencies(X, sample_rate))
    elif not isinstance(cue, Tensor):
        kind = type(cue).__name__
        raise TypeError(f"cue must be a cues.Direction or a tensor of steering vectors, got {kind}")
    elif not cue.isfinite().all():
        raise ValueError("the cue's steering vector holds NaN or infinity")
    else:
        vector = cue.to(X.device)
    return check_broadcast(vector, "the cue's steering vector", batch=batch, freq=bins, mic=mics)

"""A sample of a long recording."""

import torch
from torch import Tensor

from .clocks import Read
from .offset import RemoveOffset

# In seconds.
EXCERPT = 2
TAPER = 0.02  # at the ends of an excerpt, which would otherwise click


def excerpts(read: Read, samples: int, rate: float, size: int) -> tuple[Tensor, Tensor]:
    """At most `size` samples from all over the recording, (mic, sample), and the time of each."""
    length = round(EXCERPT * rate)
    starts = torch.linspace(0, samples - length, size // length, dtype=torch.double).long()
    ramp = (torch.arange(length) / (TAPER * rate)).clamp_max(1)
    parts = (RemoveOffset()(read(start, start + length)[None])[0] for start in starts.tolist())
    wave = torch.cat([x * (ramp * ramp.flip(0)).to(x) for x in parts], 1)
    return wave, (starts[:, None] + torch.arange(length)).flatten()

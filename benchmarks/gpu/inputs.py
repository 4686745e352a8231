"""Where a case runs, and signals that need no files."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from torchbss import STFT


class Setup(NamedTuple):
    device: torch.device
    backend: str
    bins: int
    mics: int
    frames: int
    recordings: Path | None = None  # waves (item, mic, sample) to use for `wave`, as .npy

    @property
    def stft(self):
        return STFT(2 * self.bins - 2, (self.bins - 1) // 2)

    def wave(self, batch):
        """Sources that come and go, with hiss: (batch, mic, sample). The first is in front."""
        if self.recordings:
            waves = torch.from_numpy(np.load(self.recordings)).to(self.device, torch.float32)
            waves = waves[torch.arange(batch) % len(waves), : self.mics]
            return waves[..., : (self.frames - 1) * self.stft.hop] / waves.abs().max()
        hop, shape = self.stft.hop, (batch, self.mics)
        loudness = 0.2 + torch.rand(*shape, self.frames // 8 + 1, device=self.device) ** 3
        loudness = loudness.repeat_interleave(8 * hop, 2)[..., : (self.frames - 1) * hop]
        mixing = torch.randn(*shape, self.mics, device=self.device)
        mixing[..., 0] = 2 + 0.3 * mixing[..., 0]
        return mixing @ (loudness * torch.randn_like(loudness)) + 0.3 * torch.randn_like(loudness)

    def spectra(self, batch):
        return self.stft(self.wave(batch)).contiguous()


def mask_of(X):
    """A share that depends on the spectra, as a network's would."""
    power = X[:, :, 0].abs().square()
    return power / (power + power.mean(2, keepdim=True))

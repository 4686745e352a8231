"""A front end on the spectra of ESPnet, which it does not import."""

from typing import Any

import torch
from torch import Tensor, nn

from ..pipeline import FrontEnd


class Beamformer(nn.Module):
    """In the place of the WPE and the beamformer of ESPnet's `DefaultFrontend`.

    A recogniser's frames are too short for a room's echoes. So the spectra go back to samples, the
    front end works on its own frames, and its output is transformed again.

    Args:
        front: For the recogniser's sample rate, with one output.
        stft: The `espnet2.layers.stft.Stft` that made the spectra.
    """

    def __init__(self, front: FrontEnd, stft: nn.Module) -> None:
        super().__init__()
        if not isinstance(front, nn.Module):
            raise TypeError(f"front must be a module such as FrontEnd(), got {front!r}")
        if not getattr(stft, "center", False):
            raise ValueError(f"stft must be ESPnet's Stft with center=True, got {stft!r}")
        self.front = front
        self.stft: Any = stft

    def forward(self, data: Any, ilens: Tensor) -> tuple[Any, Tensor, None]:
        """Spectra (batch, frame, freq), their lengths in frames, and no mask.

        `data` is (batch, frame, mic, freq), as a complex tensor or a `ComplexTensor`, and the
        result is of the same class. Spectra with no microphone axis pass as they are.
        """
        if data.dim() == 3:
            return data, ilens, None
        if data.dim() != 4:
            raise ValueError(f"data must be (batch, frame, mic, freq), got {tuple(data.shape)}")
        X = torch.complex(data.real, data.imag).transpose(1, 2)
        batch, mics, frames, _ = X.shape
        hop, odd = self.stft.hop_length, self.stft.n_fft % 2
        # The most samples that have so many frames.
        samples, size = (ilens * hop - 1 + odd).clamp_min(0), frames * hop - 1 + odd
        wave, _ = self.stft.inverse(X.flatten(0, 1), torch.tensor([size]))
        speech = self.front(wave.unflatten(0, (batch, mics)), samples)
        if speech.shape[1] != 1:
            raise ValueError(f"ESPnet takes one talker, but the front end gives {speech.shape[1]}")
        parts = self.stft(speech[:, 0], samples)[0].unbind(3)
        make = torch.complex if isinstance(data, Tensor) else type(data)
        return make(*parts), ilens, None

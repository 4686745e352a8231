"""What a front end is compared with."""

import math

import torch
from torch import Tensor

from ._util.checks import check_wave
from ._util.fft import irfft
from .cues import Direction, frequencies
from .linalg import abs2, inverse_root
from .stages.stft import STFT, frame_length

__all__ = ["delay_and_sum"]

LONGEST_DELAY = 0.003  # seconds; a metre
STEPS = 8  # Delays are found to this part of a sample.


def delay_and_sum(
    wave: Tensor, sample_rate: float, direction: Direction | None = None, reference: int = 0
) -> tuple[Tensor, Tensor, STFT]:
    """The mean of the aligned channels, (batch, 1, sample), with its filters and their transform.

    Without a direction, each delay is the peak of a whitened cross-correlation (GCC-PHAT).
    """
    stft = STFT.with_defaults(frame_length(0.064, sample_rate), None, None)
    X = stft(check_wave(wave))
    hertz = frequencies(X, sample_rate)
    if direction is None:
        cross = (X * X[:, :, reference, None].conj()).sum(3)
        reach = math.ceil(LONGEST_DELAY * sample_rate * STEPS)
        lags = torch.arange(-reach, reach + 1, device=X.device)
        peaks = irfft((cross * inverse_root(abs2(cross))).mT, STEPS * stft.n_fft).mT[:, lags]
        delays = lags[peaks.argmax(1, keepdim=True)] / (STEPS * sample_rate)
        steering = torch.exp(-2j * math.pi * hertz[:, None] * delays)
    else:
        steering = direction.steering(hertz)
    demix = (steering.conj() * steering[..., reference, None] / X.shape[2])[:, :, None].to(X.dtype)
    return stft.inverse(demix @ X, wave.shape[2]), demix, stft

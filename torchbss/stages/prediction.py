"""Signals where they are missing, from channels that are there."""

import torch
from torch import Tensor

from ..linalg import identity_like, norm2, precise
from .stft import STFT, frame_length

LEAD = 20  # seconds beside a gap, from which to learn
FRAME = 0.256  # seconds
LOADING = 1e-6


def predicted(y: Tensor, x: Tensor, elsewhere: Tensor, rate: float) -> Tensor:
    """What y, (source, sample), would be where the channels x, (mic, sample), hold `elsewhere`.

    In each bin, the filter that best predicts y from x goes on: G = (Σₜ y xᴴ)(Σₜ x xᴴ)⁻¹. So each
    source keeps its place and its scale.
    """
    n_fft = frame_length(FRAME, rate)
    stft = STFT(n_fft, n_fft // 4)
    X, Y, others = (precise(stft(wave[None])) for wave in (x, y, elsewhere))
    C, power = X @ X.mH, norm2(X).mean(2, keepdim=True)
    C = C + (LOADING * power + torch.finfo(power.dtype).tiny) * identity_like(C)
    G = torch.linalg.solve(C, Y @ X.mH, left=False)
    return stft.inverse(G @ others, elsewhere.shape[1])[0].to(y.dtype)

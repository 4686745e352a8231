"""Dereverberation by weighted prediction error."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .checks import Lengths, check_count, check_lengths, check_range, check_spectra, plain_settings
from .eager import eager
from .linalg import abs2, diagonal, inverse_root, precise, unfold
from .ops import lay_out, valid

LOADING = 1e-10  # for dead and repeated channels
FRAMES_PER_WEIGHT = 3  # With fewer, the prediction would take out the speech itself.
ENTRIES = {"cpu": 1 << 19}  # of the stacked frames, for as many bins as are done at a time
ENTRIES_ELSEWHERE = 1 << 26


class WPE(nn.Module):
    """Take out of each channel what earlier frames of all channels predict: the late echo.

    (batch, freq, mic, frame) to the same. An item too short for the prediction, or not finite,
    comes back as it is.

    Args:
        taps: How many earlier frames predict.
        delay: How many frames back they begin. What lies within that is kept.
        n_iter: The number of iterations.
        floor: The least power of a frame, relative to its bin's mean.
    """

    def __init__(self, taps: int = 5, delay: int = 3, n_iter: int = 3, floor: float = 1e-4) -> None:
        super().__init__()
        self.taps, self.delay = check_count(taps, "taps", 1), check_count(delay, "delay", 1)
        self.n_iter, self.floor = check_count(n_iter, "n_iter"), check_range(floor, "floor")

    @eager
    def forward(self, X: Tensor, lengths: Lengths = None) -> Tensor:
        X = check_spectra(X)
        counts, (batch, _, mics, frames) = check_lengths(lengths, X, "frame"), X.shape
        X = torch.where(valid(counts, frames)[:, None, None], X, 0)
        usable = X.isfinite().flatten(1).all(1) & (counts >= FRAMES_PER_WEIGHT * self.taps * mics)
        if not usable.any():
            return X
        budget = ENTRIES.get(X.device.type, ENTRIES_ELSEWHERE)
        bands = X[usable].split(max(budget // (batch * mics * (self.taps + 1) * frames), 1), 1)
        dry = [self._dereverberate(precise(band), counts[usable]).to(X.dtype) for band in bands]
        return X.index_put((usable,), torch.cat(dry, 1))

    def extra_repr(self) -> str:
        return plain_settings(self)

    def _dereverberate(self, X: Tensor, lengths: Tensor) -> Tensor:
        mics, count = X.shape[2:]
        lags = range(self.delay, self.delay + self.taps)
        stacked = torch.cat([X, *(pad(X, (lag, 0))[..., :count] for lag in lags)], 2)
        frames, dry = lay_out(stacked, lengths), X
        usual = abs2(X).mean(2, keepdim=True).sum(3, keepdim=True) * frames.share.real
        past = frames.spectra()[:, :, mics:]
        for _ in range(self.n_iter):
            power = abs2(dry).mean(2, keepdim=True).maximum(self.floor * usual)
            V = unfold(frames.covariances(inverse_root(power) ** 2)[:, :, 0])
            R, P = V[..., mics:, mics:], V[..., mics:, :mics]
            R = R + (LOADING * diagonal(R) + (diagonal(R) == 0)).diag_embed()
            dry = X - torch.cholesky_solve(P, torch.linalg.cholesky_ex(R)[0]).mH @ past
        return dry

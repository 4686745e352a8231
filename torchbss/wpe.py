"""Dereverberation by weighted prediction error."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .checks import Lengths, check_count, check_lengths, check_range, check_spectra, plain_settings
from .eager import eager, maybe
from .linalg import cholesky, diagonal, identity_like, inverse_root, precise, solve_positive, unfold
from .ops import lay_out, valid
from .ops.scan import each_bin

DEPENDENT = 1e-10  # A channel that adds less than this part of the power predicts nothing.
LOADING = {torch.complex64: 1e-6, torch.complex128: 1e-10}  # against rounding
DOUBT = 5e-4  # the relative error that is put up with
TRACED_WEIGHTS = 40  # per microphone; more take too long to trace
FRAMES_PER_WEIGHT = 3  # With fewer, the prediction would take out the speech itself.
# Of the stacked frames, for as many items and bins as are done at a time.
ENTRIES = {"cpu": 1 << 21}
ENTRIES_ELSEWHERE = 1 << 27
BAND = 32  # bins; fewer would leave threads or lanes idle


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
        counts, (_, bins, mics, frames) = check_lengths(lengths, X, "frame"), X.shape
        if maybe(counts < frames):
            X = torch.where(valid(counts, frames)[:, None, None], X, 0)
        finite = torch.view_as_real(X.detach().resolve_conj()).sum((1, 2, 3, 4)).isfinite()
        usable = finite & (counts >= FRAMES_PER_WEIGHT * self.taps * mics)
        if not usable.all():
            return X.index_put((usable,), self(X[usable], counts[usable])) if usable.any() else X
        room = ENTRIES.get(X.device.type, ENTRIES_ELSEWHERE) // (mics * (self.taps + 1) * frames)
        items, bands = max(room // bins, 1), max(bins // max(room, BAND), 1)
        width, dry = -(-bins // bands // BAND) * BAND, []
        for group, own in zip(X.split(items), counts.split(items), strict=True):
            parts = group[..., : int(own.max())].split(width, 1)
            whole = torch.cat([self._accurately(part, own) for part in parts], 3)
            dry.append(pad(whole, (0, 0, 0, frames - whole.shape[2])))
        return torch.cat(dry).permute(0, 3, 1, 2)

    def extra_repr(self) -> str:
        return plain_settings(self)

    def _accurately(self, X: Tensor, lengths: Tensor) -> Tensor:
        """Bins too predictable for single precision, as under a hum, are done again in double."""
        dry, doubt = self._dereverberate(X, lengths)
        unsure = ~(doubt < DOUBT)
        if precise(X[..., :0]).dtype == X.dtype or not unsure.any():
            return dry
        bins = unsure.any(0).nonzero()[:, 0]
        again = self._dereverberate(precise(X[:, bins]), lengths)[0].to(X.dtype)
        return dry.index_copy(
            3, bins, torch.where(unsure[:, None, None, bins], again, dry[..., bins])
        )

    def _dereverberate(self, X: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """(batch, mic, frame, freq), and per item and bin how far the loading has moved it."""
        (mics, count), heard = X.shape[2:], lay_out(X, lengths)
        C = heard.covariance()
        power = diagonal(C).mean(2, keepdim=True)
        D = cholesky(C, DEPENDENT * power.detach().expand(-1, -1, mics))[1]
        scale = inverse_root(power)[..., None]
        both = torch.cat([scale * identity_like(C), D], 2).to(X.dtype)
        now, white = heard.project(both).spectra().permute(0, 2, 3, 1).chunk(2, 1)
        white = pad(white, (0, 0, self.delay + self.taps - 1, 0))
        past = (white[:, :, tap : tap + count] for tap in range(self.taps))
        frames = lay_out(torch.cat([now, *past], 1).permute(0, 3, 1, 2), lengths)

        rows = pad(identity_like(C), (0, mics * self.taps)).to(X.dtype).expand(*C.shape[:2], -1, -1)
        doubt = X.real.new_zeros(*C.shape[:2], 1, 1)
        # For a few microphones on a CPU, a traced solve is several times as fast as LAPACK's.
        is_small = X.is_cpu and X.dtype == torch.complex64 and mics * self.taps <= TRACED_WEIGHTS
        for _ in range(self.n_iter):
            weight = 1 / (frames.project(rows).energy() / mics).clamp_min(self.floor)
            V, loading = frames.covariances(weight)[:, :, 0], LOADING[X.dtype]
            if is_small:
                G, doubt = _traced_prediction(rows[..., :mics], V, loading=loading)
            else:
                G, doubt = _prediction(V, mics, loading, _by_cholesky)
            rows = torch.cat([rows[..., :mics], -G.mH.to(X.dtype)], 3)
        rows = rows * inverse_root(scale**2)  # back at the input's level
        dry = frames.project(rows.to(X.dtype)).spectra().permute(0, 2, 3, 1)
        return dry, doubt.detach()[:, :, 0, 0].abs().sqrt()


def _prediction(V: Tensor, mics: int, loading: float, solver: Callable) -> tuple[Tensor, Tensor]:
    """From the folded covariance, the weights G, and the power by which loading moves them."""
    V = unfold(V)
    R, P = V[..., mics:, mics:], V[..., mics:, :mics]
    load = loading * diagonal(R) + ~(diagonal(R) > 0)
    solve = solver(R + load.diag_embed())
    G = solve(P)
    pull = load[..., None] * G.mean(3, keepdim=True) * mics**0.5  # One column stands for all.
    return G, (pull.conj() * solve(pull)).real.sum(2, keepdim=True)


def _by_cholesky(R: Tensor) -> Callable[[Tensor], Tensor]:
    factor = torch.linalg.cholesky_ex(precise(R))[0]
    return lambda B: torch.cholesky_solve(B.to(factor.dtype), factor)


@each_bin
def _traced_prediction(like: Tensor, V: Tensor, *, loading: float) -> tuple[Tensor, Tensor]:
    return _prediction(V, like.shape[3], loading, lambda R: partial(solve_positive, R))

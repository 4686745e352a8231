"""Dereverberation by weighted prediction error."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._util.branches import decline_graph, maybe, unreadable
from .._util.cache import fitting, groups
from .._util.checks import (
    Lengths,
    check_count,
    check_lengths,
    check_range,
    check_spectra,
    check_weights,
)
from .._util.eager import eager
from ..linalg import diagonal, identity_like, inverse, inverse_root, precise
from ..ops import backend_for, cleared, lay_out
from ..ops.matrices import cholesky
from ..ops.whole import define_whole

DEPENDENT = 1e-10  # A channel that adds less than this part of the power predicts nothing.
LOADING_ERROR = 5e-4  # the relative error that the guard against rounding may cause
FRAMES_PER_WEIGHT = 3  # With fewer, the prediction would take out the speech itself.
BAND = 32  # bins; fewer at a time would leave threads or lanes idle

# From lengths, spectra and perhaps weights to results (batch, mic, any, freq).
Solver = Callable[..., list[Tensor]]


@eager
def wpe(
    X: Tensor,
    lengths: Lengths = None,
    power: Tensor | None = None,
    *,
    taps: int = 5,
    delay: int = 3,
    n_iter: int = 3,
    floor: float = 1e-4,
) -> Tensor:
    """Take out the late echo, which earlier frames predict (Yoshioka and Nakatani, 2012).

    With x̃(t) the frames t − delay to t − delay − taps + 1 of all microphones:

        G = (Σₜ x̃ x̃ᴴ / λ)⁻¹ Σₜ x̃ xᴴ / λ        z = x − Gᴴx̃        λ = mean over mics of |z|²

    Args:
        X: (batch, freq, mic, frame). The result z has the same shape. An item that is not finite,
            or has under 3 · taps · mics frames, comes back as it is.
        power: λ, (batch, freq or 1, frame), as from a network. One solve then replaces iterating.
        floor: The least λ, relative to its mean over time.
    """
    return predict(check_spectra(X), lengths, power, taps, delay, n_iter, floor, keep=False)[0]


def predict(
    X: Tensor,
    lengths: Lengths,
    power: Tensor | None,
    taps: int,
    delay: int,
    n_iter: int,
    floor: float,
    keep: bool,
    tolerance: float = LOADING_ERROR,
) -> list[Tensor]:
    """z, then with `keep` the filters [I, −Gᴴ], then 1 / λ if the `power` is given."""
    check_count(taps, "taps", 1), check_count(delay, "delay", 1), check_range(floor, "floor")
    counts, (_, bins, mics, frames) = check_lengths(lengths, X, "frame"), X.shape
    given = [cleared(X, counts) if maybe(counts < frames) else X]
    if power is not None:
        power = cleared(check_weights(power, "power", X, several=False), counts)
        mean = power.sum(3, keepdim=True) / counts.clamp_min(1).view(-1, 1, 1, 1)
        weight = 1 / (power * inverse(mean)).clamp_min(floor)
        given, n_iter = [*given, weight.expand(-1, bins, -1, -1)], 1
    finite = torch.view_as_real(given[0].detach().resolve_conj()).sum((1, 2, 3, 4)).isfinite()
    usable = finite & (counts >= FRAMES_PER_WEIGHT * taps * mics)
    settings = taps, delay, check_count(n_iter, "n_iter"), floor, keep, tolerance

    # Spelt out, an exported program would do every bin again in double precision.
    whole = torch.compiler.is_exporting() and backend_for(X.device, X.dtype, mics) != "torch"
    found = (operator if whole else _predicted)(counts * usable, given, *settings)
    dry, *filters = (part.permute(0, 3, 1, 2) for part in found)
    dry = torch.where(usable.view(-1, 1, 1, 1), dry, given[0]) if maybe(~usable) else dry
    return [dry, *filters, *given[1:]]


def _predicted(
    lengths: Tensor,
    given: list[Tensor],
    taps: int,
    delay: int,
    n_iter: int,
    floor: float,
    keep: bool,
    tolerance: float,
) -> list[Tensor]:
    solve = partial(_solve, range(delay, delay + taps), n_iter, floor, keep)
    solve = partial(_accurately, solve, tolerance)
    if torch.compiler.is_compiling():  # The sizes may vary.
        return solve(lengths, *given)
    return _in_pieces(solve, taps, lengths, *given)


def _shapes(lengths: Tensor, given: list[Tensor], taps: int, *settings: Any) -> list[Tensor]:
    (batch, bins, mics, frames), (*_, keep, _) = given[0].shape, settings
    sizes = [frames, (taps + 1) * mics] if keep else [frames]
    return [given[0].new_empty(batch, mics, size, bins) for size in sizes]


operator = define_whole(
    "predict(Tensor lengths, Tensor[] given, int taps, int delay, int n_iter, float floor,"
    " bool keep, float tolerance)",
    _predicted,
    _shapes,
)


def _in_pieces(solve: Solver, taps: int, lengths: Tensor, *given: Tensor) -> list[Tensor]:
    """So many items and bins at a time as fit a CPU's cache, or bound a GPU's memory."""
    X, found = given[0], []
    batch, bins, mics, frames = X.shape
    copies = taps + 1 if backend_for(X.device, X.dtype, mics) == "torch" else 1  # Torch stacks.
    room = fitting(X, X.itemsize * mics * copies, shared=True)  # bins times frames
    items, longest = groups(lengths.tolist() if X.is_cpu else [frames] * batch, room // bins)
    for size, own, *part in zip(longest, *(t.split(items) for t in (lengths, *given)), strict=True):
        count = max(bins // max(room // size, BAND), 1)
        bands = (t[..., :size].split(-(-bins // count // BAND) * BAND, 1) for t in part)
        solved = (solve(own, *band) for band in zip(*bands, strict=True))
        dry, *filters = (torch.cat(pieces, 3) for pieces in zip(*solved, strict=True))
        found.append([pad(dry, (0, 0, 0, frames - size)), *filters])
    return [torch.cat(pieces) for pieces in zip(*found, strict=True)]


def _accurately(
    solve: Solver, tolerance: float, lengths: Tensor, X: Tensor, *weight: Tensor
) -> list[Tensor]:
    """Bins too predictable for single precision, as under a hum, are done again in double."""
    *results, error = solve(lengths, X, *weight)
    unsure = ~(error < tolerance)
    if precise(X[..., :0]).dtype == X.dtype or not maybe(unsure):
        return results
    decline_graph()  # It would do every bin again.
    if unreadable(unsure):
        pairs = zip(results, solve(lengths, precise(X), *weight), strict=False)
        return [torch.where(unsure, new.to(X.dtype), old) for old, new in pairs]
    items, bins = unsure[:, 0, 0].nonzero().unbind(1)  # Each such bin becomes an item of its own.
    x, *weights = (values[items, bins, None] for values in (X, *weight))
    return [
        old.movedim(3, 1).index_put((items, bins), new[..., 0].to(X.dtype)).movedim(1, 3)
        for old, new in zip(results, solve(lengths[items], precise(x), *weights), strict=False)
    ]


def _solve(
    lags: range, n_iter: int, floor: float, keep: bool, lengths: Tensor, X: Tensor, *given: Tensor
) -> list[Tensor]:
    """On white data, so that single precision is nearly always enough.

    The last result is how far the guard against rounding has moved each bin.
    """
    heard, mics = lay_out(X, lengths), X.shape[2]
    C = heard.covariance()
    power = diagonal(C).mean(2, keepdim=True)
    L, D = cholesky(C, DEPENDENT * power.detach().expand(-1, -1, mics))
    white, scale = heard.project(D), inverse_root(power)[..., None]
    colour, no_ridge = (scale * L).to(X.dtype), X.real.new_zeros(1)
    rows, error = pad(colour, (0, mics * len(lags))), X.real.new_zeros(C.shape[:2])
    z = None if given else white.project(colour)
    for k in range(n_iter):
        weight = given[0] if z is None else 1 / (z.energy() / mics).clamp_min(floor)
        G, error = white.regress(weight, no_ridge, lags)
        rows = torch.cat([colour, -colour @ G], 3)
        z = white.project_past(rows, [0, *lags]) if k + 1 < n_iter else None
    rows = rows * inverse(scale).to(rows.real.dtype)  # at the input's level
    results = [white.project_past(rows, [0, *lags]).spectra()]
    if keep:
        on_mics = [taps.to(D.dtype) @ D for taps in rows.split(mics, 3)[1:]]
        results.append(torch.cat([identity_like(C).expand_as(D), *on_mics], 3).to(X.dtype))
    error = (error[..., None, None] * heard.inverse_length.real).sqrt()
    return [part.permute(0, 2, 3, 1) for part in (*results, error)]

"""The filter of `OnlineSpeechExtractor`, from running sums.

These are the solves of `separators.speech`. The whitening changes from block to block, so the sums
are kept on the microphones.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...functional.solves import least_eigenvector, mean_diagonal
from ...linalg import abs2, diagonal, identity_like, pack_hermitian, precise, unfold, unit
from ...ops import fused
from ...ops.direct import launch, may_launch
from ...ops.matrices import cholesky
from ..speech import LOADING, distortionless, loaded, prediction_taps

ROUNDING = 1e-5  # of a covariance's diagonal: what single precision cannot resolve
EMPTY = 1e-12  # of its mean over the bins
TRUSTED = 1.0  # frames of speech in a bin, at which its filter is half used


class Beam(NamedTuple):
    """Zeros leave the reference microphone as it is. Matrices are (batch, freq, row, mic)."""

    rows: Tensor  # (batch, 1 + mic, lag, mic, freq): what it takes out, and what it rejects
    others: Tensor  # rows that give all but the reference, in white form
    whiten: Tensor  # rows that whiten the noise
    direction: Tensor  # the talker's there, as a unit row
    restraint: Tensor  # (batch, 1, 1, 1), from zero to one: how far the post-filter is given up


class White(NamedTuple):
    covariance: Tensor
    colour: Tensor
    whiten: Tensor


def taps_for(mics: int) -> int:
    return 0 if mics == 1 else max(prediction_taps(mics), 2)


def fresh(X: Tensor) -> Beam:
    batch, bins, mics, _ = X.shape
    rows, square = (1 + mics, 1 + taps_for(mics), mics, bins), (bins, mics, mics)
    filters = (X.new_zeros(batch, *size) for size in (rows, square, square, (bins, 1, mics)))
    return Beam._make([*filters, X.real.new_zeros(batch, 1, 1, 1)])


def applied(rows: Tensor, reference: Tensor, held: Tensor) -> tuple[Tensor, Tensor]:
    """The output, (batch, frame, 1, freq), and the three powers that the prior hears.

    The frames `held`, (batch, frame, mic, freq), come newest first, and end with those that only
    the lags reach. The row that selects the `reference` is (batch, mic).
    """
    batch, _, lags, _, bins = rows.shape
    count = held.shape[1] - lags + 1
    if may_launch(rows, held):
        y, heard = rows.new_empty(batch, count, 1, bins), reference.new_empty(batch, count, 3, bins)
        rows, held, out = (v.view(torch.float32) for v in (rows, held.contiguous(), y))
        launch("live.filtered", rows, reference, held, out, heard)
        return y, heard
    stacked = held.unfold(1, lags, 1).permute(0, 1, 4, 2, 3)
    found = (rows[:, None] * stacked[:, :, None]).sum((3, 4))
    y = (reference[:, None, :, None] * held[:, :count]).sum(2, keepdim=True) - found[:, :, :1]
    each = abs2(found)
    heard = torch.stack([abs2(y[:, :, 0]), each[:, :, 1:].sum(2), each[:, :, 0]], 2)
    return y.flip(1), heard.flip(1)


def whitening(packed: Tensor) -> White:
    C = unfold(packed * (1 + ROUNDING * identity_like(packed)))
    own = diagonal(packed)
    floor = EMPTY * own.mean((1, 2), keepdim=True).expand_as(own)
    return White(C, *(part.to(C.dtype) for part in cholesky(precise(C), floor)))


def solve(
    white: White,
    V: Tensor,
    P: Tensor,
    reference: Tensor,
    loading: Tensor,
    evidence: Tensor,
    clean: Tensor,
    restraint: Tensor,
) -> Beam:
    """From the packed sums V of the noise and the talker, after the prediction P = [I, −G].

    Args:
        reference: A row that selects that microphone, (batch, 1, 1, mic).
        loading: The factor on the usual one, over the number of frames; (batch, freq).
        evidence: Frames of speech, (batch, freq). The filter would cancel what it has not heard.
        clean: From zero to one, how far the microphone is left alone, (batch,).
    """
    D, mics = white.whiten, V.shape[-1]
    V, hiss, image = _on_white(D, V, white.covariance, white.colour, reference)
    v = unit(image)
    V = loaded(V, 1.0, hiss * (LOADING * loading[..., None, None]))
    w, a = distortionless(least_eigenvector(v, V), V, image)
    noise = unfold(V[:, :, 0])
    Q = cholesky(precise(noise), ROUNDING * diagonal(noise))[1].to(D.dtype)
    # The prior hears what is rejected per channel, at the level of the reference.
    level = (diagonal(white.covariance) * reference[:, 0]).sum(2).mean(1) / (mics - 1)
    trust = (evidence.square() / (evidence.square() + TRUSTED**2))[..., None, None]
    trust = trust * (1 - clean.view(-1, 1, 1, 1))
    scale = (level + EMPTY).sqrt().view(-1, 1, 1, 1)
    *parts, others, whiten, direction = _on_microphones(D, w, a, v, Q, scale, trust)
    rows = (torch.cat(parts, 2) @ P).permute(0, 2, 3, 1).unflatten(2, (-1, mics)).contiguous()
    rows[:, 0, 0] += (trust * reference)[:, :, 0].mT
    return Beam(rows, others, whiten, direction, restraint.view(-1, 1, 1, 1))


@fused(D="freq mic mic", packed="freq mic mic")
def mean_white_power(D: Tensor, packed: Tensor) -> Tensor:
    return mean_diagonal(D @ unfold(packed) @ D.mH)


@fused(
    D="freq mic mic",
    V="freq 2 mic mic",
    C="freq mic mic",
    colour="freq mic mic",
    reference="1 1 mic",
)
def _on_white(
    D: Tensor, V: Tensor, C: Tensor, colour: Tensor, reference: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The sums, hiss in proportion to each channel's own power, and the reference."""
    sums = pack_hermitian(D[:, :, None] @ unfold(V) @ D.mH[:, :, None])
    hiss = pack_hermitian((D * diagonal(C)[..., None, :]) @ D.mH)
    return sums, hiss, (reference.mT * colour).sum(2, keepdim=True)


@fused(
    D="freq mic mic",
    w="freq 1 mic",
    a="freq 1 mic",
    image="freq 1 mic",
    Q="freq mic mic",
    scale="1 1 1",
    trust="freq 1 1",
)
def _on_microphones(
    D: Tensor, w: Tensor, a: Tensor, image: Tensor, Q: Tensor, scale: Tensor, trust: Tensor
) -> tuple[Tensor, ...]:
    """The filter, what it rejects, and a `Beam`'s `others`, `whiten` and `direction`."""
    rejected, others = (scale * (D - row.mH @ (row @ D)) for row in (a, image))
    return -trust * (w @ D), rejected, others, Q @ D, unit(a @ Q.mH)

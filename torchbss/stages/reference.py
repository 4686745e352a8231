"""A channel's polarity against the reference, and the reference of each source."""

import torch
from torch import Tensor

from .._util.axes import positions
from ..linalg import abs2, diagonal, inverse_root, unit
from ..ops import fused
from ..ops.matrices import product
from .channels import reference_row
from .status import Status

LOW = 350.0  # Hz, below which an array's microphones are in phase
OPPOSED = -0.3  # the coherence there from which a channel is inverted
OWN, FAINT = 0.3, 0.05  # see `clearest`


def low_bins(bins: int, sample_rate: float | None) -> int:
    """How many above the first are low enough for `polarity`."""
    return int(min(2 * LOW / (sample_rate or 16000), 1) * (bins - 1))


def polarity(C: Tensor, selector: Tensor) -> Tensor:
    """−1 for the channels that are wired the other way round than the selected one, else 1.

    C is the covariance in the `low_bins`.
    """
    scale = inverse_root(diagonal(C))[:, :, None]
    coherence = (selector.mT * C * scale * scale.mT).real.sum(2).sum(1)
    return torch.where(coherence < OPPOSED * C.shape[1], -1, 1)


def clearest(
    rows: Tensor, colour: Tensor, emphasis: Tensor, usable: Tensor, usual: Tensor
) -> Tensor:
    """The reference of each output of filters on white data, (batch, source).

    It is the `usual` one, (batch,), unless the output is the share `OWN` of what another microphone
    hears, and only `FAINT` times that share of what the usual one does.
    """
    alike = abs2(unit(rows.detach()) @ unit(colour.detach()).mH)
    shares = (emphasis * alike).mean(1) * usable[:, None]
    most, usual = shares.amax(2), usual[:, None]
    at_usual = (shares * (positions(shares, 2) == usual[..., None])).sum(2)
    return torch.where((most > OWN) & (at_usual < FAINT * most), shares.argmax(2), usual)


@fused(L="freq mic mic", dropped="mic", unheard="mic", unusable="mic", status="")
def first_reference(
    L: Tensor,
    dropped: Tensor,
    unheard: Tensor,
    unusable: Tensor,
    status: Tensor,
    wanted: int,
    may_move: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The selector of the reference, its image, and the new status."""
    lost, deaf = unusable[:, wanted], (unheard & ~dropped)[:, wanted] & may_move
    masks = ~unusable & ~deaf[:, None], ~dropped & ~unheard
    usable, live = (mask[:, None, None].to(L.real.dtype) for mask in masks)
    selector = reference_row(wanted, usable, live).to(L.dtype)
    status = status | Status.DEAD_REFERENCE.where(lost) | Status.CLEARER_REFERENCE.where(deaf)
    return selector, selector @ L, status


@fused(
    W="freq source mic",
    L="freq mic mic",
    level="freq 1 1",
    dropped="mic",
    selector="1 1 mic",
    status="",
)
def own_references(
    W: Tensor, L: Tensor, level: Tensor, dropped: Tensor, selector: Tensor, status: Tensor
) -> tuple[Tensor, ...]:
    """Each output's, and with them the new selector, image and status."""
    usual = selector.real.argmax(3)[:, 0, 0]
    found = clearest(product(W, L), L, level.detach().square(), ~dropped, usual)
    selector = (positions(selector, 3) == found[:, 0, None, None, None]).to(L.dtype)
    moved = (found != usual[:, None]).any(1)
    return found, selector, selector @ L, status | Status.CLEARER_REFERENCE.where(moved)


@fused(colour="freq mic mic", references="source")
def images_at(colour: Tensor, references: Tensor) -> Tensor:
    """The filters on D x that give some microphones, (batch, source)."""
    return (positions(colour, 3) == references[:, None, :, None]).to(colour.dtype) @ colour

"""A channel's polarity against the reference, and the reference of each source."""

import torch
from torch import Tensor

from .._util.axes import positions
from ..linalg import abs2, diagonal, inverse_root, unit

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

"""Finding a device's own processed mix among its raw channels.

Noise suppression, gain control and latency make it no fixed filter of the talker, so a spatial
filter that used it would be misled. Its loudness runs apart from the microphones', as a headset's
does. But it is made from them, so unlike a headset's its phase follows from theirs.
"""

import torch
from torch import Tensor

from .._util.axes import ranked
from .._util.branches import maybe
from ..linalg import abs2, inverse, inverse_root
from ..ops import cleared, fused, lay_out
from .channels import Channels
from .loudness import Loudness

APART, UNLIKE = 1.0, 2.5  # dB from the other channels, and times their own distance
LAGS = range(5)  # frames of latency
BINS = 64  # that are looked at, in the lower half of the spectrum
PREDICTED = 0.68  # the share of its phase, beyond chance
OVERLAP = 2  # So many frames hold one frame's worth of independent data.


def processed_channels(X: Tensor, found: Channels, loudness: Loudness) -> Tensor:
    """A mask, (batch, mic), from spectra (batch, freq, mic, frame)."""
    if X.shape[2] < 3:
        return found.processed
    odd, lengths = _apart(loudness.distances, found.live, found.broken), found.frames.lengths
    if not maybe(odd):
        return odd
    X = cleared(X[:, 1 : X.shape[1] // 2 : max(X.shape[1] // (2 * BINS), 1)], lengths)
    X = X * inverse(X.abs().amax(3, keepdim=True))
    power, usual = abs2(X), (found.live & ~found.broken & ~odd)[:, None, :, None]
    together = (power * usual).sum(2, keepdim=True)
    frames = lay_out(X * inverse_root(torch.where(usual, together, power)), lengths)
    ridge = torch.where(usual[..., 0], 1e-3, 1e12).repeat(1, 1, len(LAGS))
    W = frames.regress(torch.ones_like(together[:, :1]), ridge, LAGS)[0]
    total, predicted = (
        abs2(f.spectra()).sum((1, 3)) for f in (frames, frames.project_past(W, LAGS))
    )
    chance = OVERLAP * len(LAGS) * usual.sum(2)[:, 0] / loudness.total[:, 0]
    beyond = predicted * inverse(total) - chance
    return odd & (chance < 0.5) & (beyond > PREDICTED * (1 - chance))


@fused(distances="mic mic", live="mic", broken="mic")
def _apart(distances: Tensor, live: Tensor, broken: Tensor) -> Tensor:
    """The channels whose loudness differs from that of the others, where those agree."""
    good = live & ~broken
    middle = good.sum(1, keepdim=True) // 2
    gaps = distances.masked_fill(~good[:, None], torch.inf)  # The nearest is itself.
    distance = ranked(gaps, 2, middle[..., None])[..., 0].masked_fill(~good, torch.inf)
    return good & (distance > APART) & (distance > UNLIKE * ranked(distance, 1, middle))

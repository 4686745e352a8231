"""Where the speech in each short step of a recording comes from, as a vector.

In each bin, the step's signature is Σₜ w (z zᴴ − I / mics). Here z is the frame as a unit vector,
whitened against the room's reverberation, and w weighs onsets of speech. Talkers who overlap add
their signatures. The mean over a band of bins tells the talker's *direction*, and changes little
as a seated talker moves. The rest is made by *echoes*, and is a fingerprint of the exact place.
"""

from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d, pad

from ..functional import covariance
from ..linalg import TINY, abs2, diagonal, identity_like, inverse, precise, unit, whitening
from ..priors.speech import FRAME_SECONDS, Speech
from ..stages import Mixture
from ..stages.clocks import Read
from ..stages.speech import Listener
from ..stages.stft import STFT, frame_length

LOWEST, HIGHEST = 180.0, 7500.0  # Hz
BAND, FRAMES = 8, 4  # bins in a band and frames in a step, of every second bin and frame
MOST_CHANNELS = 12
LOADING = 1e-3
CROWD = 64  # steps that the speech prior needs to hear
FAINT = 0.1  # Sound with this share of the usual power of speech counts half.


class Steps(NamedTuple):
    signatures: Tensor  # (step, entry): the direction's entries, and then the echoes'
    speech: Tensor  # (step,): the mean weight
    bands: int


def parts(signatures: Tensor) -> tuple[Tensor, Tensor]:
    """The direction and the echoes."""
    size = signatures.shape[-1] // (BAND + 1)
    return signatures[..., :size], signatures[..., size:]


class Signatures:
    """Makes signatures that can be compared across one recording.

    Args:
        sample: Some of the recording, (mic, sample), to choose and whiten the channels on.
        same_clock: (mic, mic). Phases between devices are left out, since they wander.
    """

    def __init__(self, sample: Tensor, rate: float, same_clock: Tensor | None = None) -> None:
        size = frame_length(FRAME_SECONDS, rate, exact=True)
        self.rate, self.stft, self.prior = rate, STFT(size, size // 4), Speech()
        self.step = 2 * FRAMES * self.stft.hop  # samples
        low, high = (int(min(hertz / rate, 0.47) * size) for hertz in (LOWEST, HIGHEST))
        self.bins = slice(low, low + max((high - low) // (2 * BAND), 1) * 2 * BAND, 2)

        X = self.stft(sample[None])
        good = (~Mixture.of(X, sample_rate=rate).dropped[0]).nonzero()[:, 0].tolist() or [0]
        count = min(max(len(good), 2), MOST_CHANNELS)  # One channel twice has one direction.
        self.channels = [good[len(good) * k // count] for k in range(count)]
        same = torch.ones(len(sample), len(sample)) if same_clock is None else same_clock
        self.same = same[self.channels][:, self.channels].to(sample)
        X = X[:, self.bins, self.channels, ::2]
        power = abs2(X).mean(2)
        C = covariance(X, (1 - _rise(power)) ** 4 * inverse(power), normalize=False)[0] * self.same
        # Smooth over frequency, so that whitening moves nothing between direction and echoes.
        flat = torch.view_as_real(C.contiguous()).flatten(1).T
        flat = avg_pool1d(flat, BAND - 1, 1, BAND // 2 - 1, count_include_pad=False)
        C = precise(torch.view_as_complex(flat.T.reshape(*C.shape, 2).contiguous()))
        C = C + (LOADING * diagonal(C)).diag_embed()
        self.whiten = whitening(C, C.dtype)[1].to(X.dtype)

    def __call__(self, wave: Tensor) -> Steps:
        """For the whole steps of a wave, (mic, sample)."""
        wave = wave[self.channels]
        wave = wave - wave.mean(1, keepdim=True)
        wave = wave * inverse(wave.abs().max())
        X = self.stft(wave[None])[..., : wave.shape[1] // self.step * 2 * FRAMES]
        power = reduce(torch.add, map(abs2, X.unbind(2))).mT
        lengths = torch.tensor(X.shape[3:], device=X.device)
        share = self.prior.gain(power, lengths, self.rate).mT[:, self.bins, ::2].square()
        power, z = power.mT[:, self.bins, ::2], self.whiten @ X[:, self.bins, :, ::2]
        usual = (power * share).mean(2, keepdim=True)
        weight = share * _rise(power) * power * inverse(power + FAINT * usual)
        E = covariance(z, weight * inverse(abs2(z).sum(2)), normalize=False, block=FRAMES)[0]
        E = (E.real + E.imag) * self.same  # as many real numbers as a Hermitian matrix has
        E = E - diagonal(E).mean(-1)[..., None, None] * identity_like(E)
        E = E.flatten(2).unflatten(1, (-1, BAND))
        direction = E.mean(2, keepdim=True)
        both = torch.cat([BAND**0.5 * direction.flatten(1), (E - direction).flatten(1)], 1)
        speech = weight[0].unflatten(1, (-1, FRAMES)).mean((0, 2))
        return Steps(both.float().cpu(), speech.float().cpu(), E.shape[1])

    def is_crowded(self, read: Read, steps: Tensor) -> bool:
        """Whether the speech prior hears several talkers at once in these steps."""
        starts = (self.step * steps[:CROWD]).tolist()
        wave = torch.cat([read(start, start + self.step)[self.channels] for start in starts], 1)
        mixture = Mixture.of(self.stft(wave[None]), sample_rate=self.rate, screen=False)
        listener = Listener(self.prior, mixture)
        heard = listener.hear(listener.reference, None, mixture.frames, unit(listener.image))
        return bool(heard.verdict.crowded())


def _rise(power: Tensor) -> Tensor:
    """Near one at an onset, where the direct sound is heard, and near zero as echoes die away."""
    before = torch.maximum(*(pad(power, (n, 0))[..., :-n] for n in (1, 2)))
    return power / (power + before + TINY**2)

"""What `OnlineSpeechExtractor` does after each block of frames: weigh it, add it up, and solve.

The prior's verdict on the output is the keener one. But it cannot hear a talker whom the filter
cancels, so its verdict on the reference microphone has a say as well.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...linalg import TINY, abs2, identity_like, inverse, inverse_root
from ...ops import lay_out, recursive
from ...priors.speech.verdict import FAINT, Verdict
from ..speech import ridges
from . import beam, focus
from .beam import Beam
from .focus import Aim, Focus

BLOCK = 16  # frames, a quarter of a second
# In blocks.
RECENT = 8  # that levels are taken over, so that a loud sound is gone for good two seconds later
MEMORY = 32.0  # of the prediction and the noise
TALKER_MEMORY = 12.0  # which counts only blocks of speech
FORGOTTEN = 0.4, 0.2, 0.6  # by the prediction, the noise and the talker, for a block from elsewhere

LOUDEST = 1000.0  # the most that a bin of one frame adds to a weighted sum; speech adds about one
UNHEARD = 0.1  # The talker's power is at least this share of that at the microphone.
SPEAKING = 0.04  # the mean share of speech in the bins under 4 kHz, from which a block counts fully
LEAST_GATE = 0.03
RIVAL = 1.0


class Sums(NamedTuple):
    """Covariances are packed, (batch, freq, 2, mic, mic)."""

    powers: Tensor  # (batch, RECENT, 4, freq): of the input, the output, and the talker in each
    prediction: Tensor  # see `ops.recursive`
    heard: Tensor  # the input's covariance, and the same with the weights of the prediction
    spatial: Tensor  # those of the noise and the talker, after the prediction
    frames: Tensor  # (batch, 2): how many are in the first three, and in the noise's
    evidence: Tensor  # (batch, freq): frames of speech in the talker's
    moved: Tensor  # (batch,): of the last block, as in `Attention`


class Block(NamedTuple):
    X: Tensor  # (batch, freq, mic, frame), after the frames that the prediction reaches back to
    reference: Tensor  # a row that selects that microphone, (batch, 1, 1, mic)
    mics: Tensor  # the number that are live, (batch,)
    output: Tensor  # its power, (batch, frame, freq)
    verdict: Verdict  # on the output
    plain: Verdict  # on the reference microphone


class Weights(NamedTuple):
    """For spectra times `scale`; (batch, frame, freq)."""

    scale: Tensor
    heard: Tensor
    past: Tensor
    noise: Tensor
    target: Tensor
    energy: Tensor  # the mean power of the microphones
    gain: Tensor
    sounding: Tensor  # (batch,), one or zero
    speaks: Tensor  # (batch,), from zero to one


def fresh(X: Tensor) -> Sums:
    batch, bins, mics, _ = X.shape
    pair, prediction = (bins, 2, mics, mics), recursive.sums_shape(bins, mics, beam.taps_for(mics))
    shapes = (RECENT, 4, bins), prediction, pair, pair, (2,), (bins,), ()
    return Sums(*(X.real.new_zeros(batch, *shape) for shape in shapes))


def refit(block: Block, sums: Sums, old: Beam, seen: Focus, aim: Aim) -> tuple[Sums, Beam, Focus]:
    size, free = block.X.shape[3], 1 - torch.maximum(seen.locked, aim.steering.flatten(1).any(1))
    taps, (found, powers) = size - BLOCK, _weights(block, sums.powers, free)
    X = block.X * found.scale[..., None]
    frames = lay_out(X, torch.full((len(X),), size, device=X.device))

    def laid_out(*weights: Tensor) -> Tensor:
        return pad(torch.stack(weights, 2), (0, 0, 0, 0, taps, 0)).transpose(1, 3)

    kept = 1 - found.sounding / MEMORY
    keep = kept * (1 - FORGOTTEN[0] * sums.moved)
    weights = laid_out(found.heard, _evened(found.past, found.energy))
    heard = _added(sums.heard, keep, size * frames.covariances(weights))
    count = _added(sums.frames[:, 0], keep, BLOCK * found.sounding)
    white = beam.whitening(heard[:, :, 0] * inverse(count).view(-1, 1, 1, 1))
    first, later, loading = block.verdict.loadings().unbind(1)
    mass = beam.mean_white_power(white.whiten, heard[:, :, 1])[..., 0]
    ridge = ridges(first, later, taps) * mass * inverse(count).view(-1, 1, 1)
    given = frames, weights[:, :, 1:], sums.prediction, keep, ridge, white.covariance
    G, prediction = recursive.regress(*given)
    P = torch.cat([identity_like(white.whiten).expand_as(white.whiten), -G], 3)
    z = frames.project_past(P, range(1 + taps))

    u = z.project(old.whiten)
    along, total = (v[:, :, 0, taps:].mT for v in (u.power(old.direction, False), u.energy()))
    chance = 1 / block.mics.clamp_min(2).view(-1, 1, 1)
    alignment = (along / (total + TINY) - chance) / (1 - chance)
    share = block.plain.bands.core * block.plain.gain().square() * total.sign()
    attention = focus.attend(seen, aim, X[..., taps:], alignment, share, found.speaks)

    gate, speaks = attention.gate[..., None], found.speaks.view(-1, 1, 1)
    noise, speech = _evened(found.noise / (gate + LEAST_GATE), found.energy), found.target * speaks
    new = size * z.covariances(laid_out(noise, speech * gate, speech))
    amount = found.gain.square() * speaks
    seen = seen._replace(fits=attention.fits)
    waking, seen = focus.wake(seen, aim.activity, new[:, :, 2], amount.sum(1))
    keep = kept * (1 - FORGOTTEN[1] * attention.moved)
    noise, noise_count = (
        _added(*pair[:1], keep, pair[1])
        for pair in ((sums.spatial[:, :, 0], new[:, :, 0]), (sums.frames[:, 1], BLOCK * found.sounding))
    )
    own = found.speaks * focus.share_of(attention.gate, share.sum(2))
    keep = (1 - own / TALKER_MEMORY) * (1 - FORGOTTEN[2] * attention.moved)
    talker = _added(sums.spatial[:, :, 1], keep, new[:, :, 1])
    evidence = _added(sums.evidence, keep, (amount * gate).sum(1))
    # Those who spoke before a wake word become noise. If it was the same talker, no harm is done.
    begins = waking.begins.view(-1, 1, 1, 1)
    noise = noise + RIVAL * begins * talker * _trace(noise) * inverse(_trace(talker) + _trace(waking.speech) + TINY)
    talker, evidence = talker.lerp(waking.speech, begins), evidence.lerp(waking.evidence, begins[..., 0, 0])

    V = torch.stack([noise, talker + seen.anchor * seen.locked.view(-1, 1, 1, 1)], 2)
    trusted = evidence * ((1 - attention.moved) * (block.mics > 1))[:, None]
    solved = beam.solve(white, V, P, block.reference, loading * inverse(noise_count)[:, None], trusted)
    spatial, counts = torch.stack([noise, talker], 2), torch.stack([count, noise_count], 1)
    return Sums(powers, prediction, heard, spatial, counts, evidence, attention.moved), solved, seen


def _weights(block: Block, earlier: Tensor, free: Tensor) -> tuple[Weights, Tensor]:
    """And `Sums.powers`. Only items that are `free` of a cue take any speech for the talker's."""
    X, verdict, plain = block.X[..., -BLOCK:], block.verdict, block.plain
    each, gain, plain_gain = abs2(X), verdict.gain(), plain.gain()
    energy = each.sum(2).mT / block.mics.clamp_min(1).view(-1, 1, 1)
    heard = plain_gain.square() * (each * block.reference.mT).sum(2).mT
    talker = torch.maximum(gain.square() * block.output, UNHEARD * free.view(-1, 1, 1) * heard)
    now = torch.stack([energy, block.output, heard, talker], 1).mean(2)
    powers = torch.cat([earlier[:, 1:], now[:, None]], 1)
    sounding = powers[:, :, 0].sum(2).sign().detach()
    share = (sounding * inverse(sounding.sum(1, keepdim=True)))[:, None]
    means = (share @ powers.flatten(2)).view_as(now)
    scale = inverse_root(means[:, :1].mean(2, keepdim=True))
    energy, talker, now, means = (v * scale * scale for v in (energy, talker, now, means))

    usual = means[:, 3:] + FAINT * means[:, 1:2] + TINY
    past, noise = (v / usual for v in verdict.inverse_powers(talker / usual, energy))
    loudness = (now[:, 2] + TINY).sqrt().sum(1) / (means[:, 2] + TINY).sqrt().sum(1)
    speech = plain_gain.square().mean(1) @ plain.bands.core
    speaks = ((speech / SPEAKING).clamp_max(1) * loudness.clamp_max(1)).square() * sounding[:, -1]
    even = (1 / (1 + energy.mean((1, 2), keepdim=True))).expand_as(energy)
    target, gain = (verdict.share() + plain.share()) / 2, (gain + plain_gain) / 2
    return Weights(scale, even, past, noise, target, energy, gain, sounding[:, -1], speaks), powers


def _evened(weight: Tensor, energy: Tensor) -> Tensor:
    """Weights under which no knock and no pause can outweigh the other blocks for long."""
    weight = weight / (1 + weight * energy / LOUDEST)
    return weight * ((weight * energy).mean(1, keepdim=True) + 1e-9).rsqrt()


def _added(old: Tensor, keep: Tensor, new: Tensor) -> Tensor:
    return new.addcmul(old, keep.view(-1, *[1] * (old.ndim - 1)))


def _trace(packed: Tensor) -> Tensor:
    return packed.diagonal(dim1=2, dim2=3).sum(2)[..., None, None]

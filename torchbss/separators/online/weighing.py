"""The weights with which a block of frames enters the sums of `OnlineSpeechExtractor`.

The prior's verdict on the output is the keener one. But it cannot hear a talker whom the filter
cancels, so its verdict on the reference microphone has a say as well.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...linalg import TINY, abs2, inverse, inverse_root, ramp
from ...priors.speech.verdict import FAINT, Verdict, inverse_powers
from .focus import Focus

BLOCK = 16  # frames, a quarter of a second
RECENT = 8  # blocks that levels are taken over, so that a loud sound is gone two seconds later
LOUDEST = 1000.0  # the most that a bin of one frame adds to a weighted sum; speech adds about one
UNHEARD = 0.1  # The talker's power is at least this share of the speech at the microphone.
CLEAN = -32.0, -25.0  # dB of noise and echoes, from leaving the microphone alone to filtering fully
PAUSE = 0.5  # of the talker's amplitude when they last spoke
LEAST_PACE = 0.1  # of the prediction, in a pause
SPEAKING = 0.04  # the mean share of speech in the power of a bin, from which a block counts fully


class Block(NamedTuple):
    X: Tensor  # (batch, freq, mic, frame), after the frames that the prediction reaches back to
    reference: Tensor  # a row that selects that microphone, (batch, 1, 1, mic)
    mics: Tensor  # the number that are live, (batch,)
    output: Tensor  # its power, (batch, frame, freq)
    verdict: Verdict  # on the output
    plain: Verdict  # on the reference microphone


class Weights(NamedTuple):
    """For spectra times `scale`. Unless said, they are (batch, frame, freq)."""

    scale: Tensor  # (batch, 1, 1)
    energy: Tensor  # the mean power of the microphones
    past: Tensor  # this and the next two as in `Verdict.weights`
    noise: Tensor
    target: Tensor
    amount: Tensor  # the talker's share of the power
    heard: Tensor  # the same at the microphone, over the number of bins that tell talkers apart
    sounding: Tensor  # (batch,), zero for digital silence
    speaks: Tensor  # (batch,), from zero to one
    sure: Tensor  # the same, unless the prior has heard too little
    clean: Tensor  # likewise, how far the microphone is too good to be improved
    pace: Tensor  # how much the prediction learns and forgets; little in a pause


class Spectra(NamedTuple):
    powers: Tensor  # (batch, RECENT, 5, freq), of each block, as `weigh` lists them
    held: Tensor  # (batch, 1, freq): the talker's when they last spoke


def weigh(block: Block, earlier: Spectra, focus: Focus) -> tuple[Weights, Spectra]:
    verdict, plain, each = block.verdict, block.plain, abs2(block.X[..., -BLOCK:])
    energy = each.sum(2).mT / block.mics.clamp_min(1).view(-1, 1, 1)
    gain, plain_gain = verdict.gain(), plain.gain()
    microphone = (each * block.reference.mT).sum(2).mT
    speech, rest = (share.square() * microphone for share in (plain_gain, 1 - plain_gain))
    least = ((UNHEARD + focus.doubt) * (1 - focus.locked)).view(-1, 1, 1)
    talker = torch.maximum(gain.square() * block.output, least * speech)

    now = torch.stack([energy, block.output, speech, talker, rest], 1).mean(2)
    powers = torch.cat([earlier.powers[:, 1:], now[:, None]], 1)
    sounding = powers[:, :, 0].sum(2).sign().detach()
    share = (sounding * inverse(sounding.sum(1, keepdim=True)))[:, None]
    means = (share @ powers.flatten(2)).view_as(now)
    scale = inverse_root(means[:, :1].mean(2, keepdim=True))
    own = means[:, 3:4] + FAINT * means[:, 1:2]
    parts = energy, talker, now, means, own.maximum(earlier.held)
    energy, talker, now, means, usual = (v * scale * scale for v in parts)
    usual = usual + TINY
    _, past, noise, target = verdict.factors()
    past, noise = (part / usual for part in inverse_powers(talker / usual, past, noise, energy))

    heard = plain.bands.core * plain_gain.square()
    # Echoes are taken for speech too, but they are quieter.
    loudness = _amplitude_ratio(now[:, 2], means[:, 2]).clamp_max(1)
    speaks = ((heard.sum(2).mean(1) / SPEAKING).clamp_max(1) * loudness).square() * sounding[:, -1]
    half = speaks.view(-1, 1, 1) / 2
    totals = (means + TINY) @ plain.bands.core + TINY
    decibels = 10 * (totals[:, 4] / totals[:, 2]).log10()
    pace = (_amplitude_ratio(means[:, 3], usual[:, 0]) / PAUSE).clamp(LEAST_PACE, 1)
    weights = Weights(
        scale,
        energy,
        past,
        noise,
        target=half * (target + plain.factors()[3]),
        amount=half * (gain + plain_gain).square() / 2,
        heard=heard,
        sounding=sounding[:, -1],
        speaks=speaks,
        sure=speaks * (sounding.sum(1) > RECENT / 2),
        clean=ramp(decibels, CLEAN[1], CLEAN[0]) * (1 - focus.locked),
        pace=pace * sounding[:, -1],
    )
    return weights, Spectra(powers, earlier.held.lerp(own, speaks.view(-1, 1, 1).square()))


def _amplitude_ratio(power: Tensor, other: Tensor) -> Tensor:
    """Over the bins, so that a few loud ones do not decide it."""
    return (power + TINY).sqrt().sum(1) / (other + TINY).sqrt().sum(1)


def evened(weight: Tensor, energy: Tensor) -> Tensor:
    """Weights under which no knock and no pause can outweigh the other blocks for long."""
    weight = weight / (1 + weight * energy / LOUDEST)
    return weight * ((weight * energy).mean(1, keepdim=True) + 1e-9).rsqrt()

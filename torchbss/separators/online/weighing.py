"""The weights with which a block of frames enters the sums of `OnlineSpeechExtractor`.

The prior's verdict on the output is the keener one. But it cannot hear a talker whom the filter
cancels, so its verdict on the reference microphone has a say as well.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...linalg import TINY, abs2, inverse, inverse_root
from ...priors.speech.verdict import FAINT, Verdict
from .focus import Focus

BLOCK = 16  # frames, a quarter of a second
RECENT = 8  # blocks that levels are taken over, so that a loud sound is gone two seconds later
LOUDEST = 1000.0  # the most that a bin of one frame adds to a weighted sum; speech adds about one
UNHEARD = 0.1  # The talker's power is at least this share of the speech at the microphone.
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


def weigh(block: Block, earlier: Tensor, focus: Focus) -> tuple[Weights, Tensor]:
    """And the next `earlier`: each recent block's mean powers, (batch, RECENT, 4, freq)."""
    verdict, plain, each = block.verdict, block.plain, abs2(block.X[..., -BLOCK:])
    energy = each.sum(2).mT / block.mics.clamp_min(1).view(-1, 1, 1)
    gain, plain_gain = verdict.gain(), plain.gain()
    speech = plain_gain.square() * (each * block.reference.mT).sum(2).mT
    least = ((UNHEARD + focus.doubt) * (1 - focus.locked)).view(-1, 1, 1)
    talker = torch.maximum(gain.square() * block.output, least * speech)

    now = torch.stack([energy, block.output, speech, talker], 1).mean(2)
    powers = torch.cat([earlier[:, 1:], now[:, None]], 1)
    sounding = powers[:, :, 0].sum(2).sign().detach()
    share = (sounding * inverse(sounding.sum(1, keepdim=True)))[:, None]
    means = (share @ powers.flatten(2)).view_as(now)
    scale = inverse_root(means[:, :1].mean(2, keepdim=True))
    energy, talker, now, means = (v * scale * scale for v in (energy, talker, now, means))

    usual = means[:, 3:] + FAINT * means[:, 1:2] + TINY
    past, noise = (v / usual for v in verdict.inverse_powers(talker / usual, energy))
    heard = plain.bands.core * plain_gain.square()
    # Echoes are taken for speech too, but they are quieter.
    loudness = (now[:, 2] + TINY).sqrt().sum(1) / (means[:, 2] + TINY).sqrt().sum(1)
    speaks = (heard.sum(2).mean(1) / SPEAKING).clamp_max(1) * loudness.clamp_max(1)
    speaks = speaks.square() * sounding[:, -1]
    half = speaks.view(-1, 1, 1) / 2
    target = half * (verdict.share() + plain.share())
    amount = half * (gain + plain_gain).square() / 2
    parts = energy, past, noise, target, amount, heard
    return Weights(scale, *parts, sounding[:, -1], speaks), powers


def evened(weight: Tensor, energy: Tensor) -> Tensor:
    """Weights under which no knock and no pause can outweigh the other blocks for long."""
    weight = weight / (1 + weight * energy / LOUDEST)
    return weight * ((weight * energy).mean(1, keepdim=True) + 1e-9).rsqrt()

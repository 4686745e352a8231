"""What an `OnlineSpeechExtractor` remembers, and what a cue does to that.

Stored states name the classes that are made `loadable` here, so those must stay where they are.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._util.checks import require
from ..._util.trees import map_tensors
from ...cues import Activity, Cue, talkers_in
from ...priors.speech.bands import BANDS
from ...priors.speech.causal import HEADS, SETTLED, Past
from . import beam, focus, refit
from .adaptive import has_turned, steering_for
from .beam import Beam, White
from .focus import REMEMBERED, Aim, Focus, Lately
from .refit import Knowledge, Prediction, Sums, Work
from .state import FORMAT, Streams, loadable, zeroed
from .weighing import BLOCK, Spectra, Weights


class Pending(NamedTuple):
    """The block in progress."""

    frames: Tensor  # (batch, frame, mic, freq), newest first, as far back as its filter reaches
    powers: Tensor  # of the output, (batch, frame, freq), from `SETTLED` frames before it
    logits: Tensor  # (batch, frame, 7, band)


class Wiring(NamedTuple):
    dead: Tensor  # (batch, mic), one for a microphone that is left out
    change: Tensor  # (batch, mic): the row that selects the reference, less that for the wanted one
    mics: Tensor  # (batch,): those that the filter has
    flags: Tensor  # (batch,)


class SpeechState(NamedTuple):
    """The state of an `OnlineSpeechExtractor`, with the methods of `OnlineState`."""

    format: int
    pending: Pending
    output: Past  # what the prior keeps of the output
    microphone: Past  # and of the reference
    wiring: Wiring
    known: Knowledge
    work: Work | None
    aim: Aim
    status: Tensor  # (batch,) flags of `Status`

    def detach(self) -> "SpeechState":
        return map_tensors(Tensor.detach, self)

    def to(self, device: torch.device | str) -> "SpeechState":
        return map_tensors(lambda tensor: tensor.to(device=device), self)

    def reset(self, streams: Streams) -> "SpeechState":
        return map_tensors(lambda tensor: zeroed(tensor, streams), self)._replace(aim=self.aim)


def fresh(X: Tensor) -> SpeechState:
    batch, bins, mics, _ = X.shape
    zeros, status = X.real.new_zeros, X.new_zeros(batch, dtype=torch.long)
    frames = X.new_zeros(batch, beam.taps_for(mics) + SETTLED, mics, bins)
    pending = Pending(frames, zeros(batch, SETTLED, bins), zeros(batch, 0, HEADS, BANDS))
    wiring = Wiring(zeros(batch, mics), zeros(batch, mics), zeros(batch), status)
    aim, past = Aim(zeros(batch, 1), X.new_zeros(batch, bins, mics)), partial(Past.fresh, X.real)
    return SpeechState(FORMAT, pending, past(), past(), wiring, refit.fresh(X), None, aim, status)


def aimed(state: SpeechState, cue: Cue, X: Tensor, sample_rate: float | None) -> SpeechState:
    """The state with a cue. If that is a direction of another talker, the old one is forgotten."""
    (activity, steering), (sums, seen, lately, _) = state.aim, state.known
    if not isinstance(cue, Activity):
        aim = Aim(torch.zeros_like(activity), steering_for(cue, X, sample_rate))
        turned, is_aimed = has_turned(steering, aim.steering), aim.steering.flatten(1).any(1)
        talker, evidence, word = map(partial(without, turned), (*sums[-2:], lately.word))
        seen = focus.locked_on(seen, turned.to(seen.locked.dtype))
        seen = seen._replace(locked=is_aimed.to(seen.locked.dtype))
        parts = sums._replace(talker=talker, evidence=evidence), seen, lately._replace(word=word)
        return state._replace(known=Knowledge(*parts, state.known.beam), aim=aim)
    if cue.rate is not None:
        raise ValueError("spectra have no clock: give activity per frame, or use StreamingFrontEnd")
    if talkers_in(cue) > 1 or len(cue.values) not in (1, len(X)):
        raise ValueError(f"a stream takes one talker's activity, for a batch of 1 or {len(X)}")
    values = cue.values.flatten(1).to(activity).expand(len(X), -1)
    # The verdicts of a block are on the frames `SETTLED` before it.
    values = pad(values, (SETTLED, BLOCK - (values.shape[1] + SETTLED) % BLOCK))
    values = values.unflatten(1, (-1, BLOCK)).mean(2)
    size = max(values.shape[1], activity.shape[1])
    is_new = pad(values, (0, size - values.shape[1])) > pad(activity, (0, size - activity.shape[1]))
    in_reach = torch.arange(size, device=X.device) > lately.blocks[:, None] - REMEMBERED
    rule = "the wake word lies too far back: give its times within 3 s, from the stream's start"
    require(~is_new.any(1) | (is_new & in_reach).any(1), rule)
    stays = values.any(1) & ~steering.flatten(1).any(1)
    known = state.known._replace(focus=seen._replace(locked=seen.locked * stays))
    return state._replace(known=known, aim=Aim(values, torch.zeros_like(steering)))


def without(items: Tensor, values: Tensor) -> Tensor:
    return values * ~items.view(-1, *[1] * (values.ndim - 1))


loadable(Aim, Beam, Focus, Knowledge, Lately, Spectra, Past, Pending, Prediction)
loadable(SpeechState, Sums, Weights, White, Wiring, Work)

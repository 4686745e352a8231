"""The causal form of `SpeechExtractor`.

Each frame goes through the present filter, and the prior hears the result and gives the gains of
the post-filter. After each block of frames, `refit` finds a new filter from those verdicts.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._util.branches import maybe
from ..._util.checks import check_count, check_range, check_reference, check_spectra, require
from ..._util.constants import constant
from ..._util.eager import without_autocast
from ..._util.trees import map_tensors
from ...cues import Activity, Cue, talkers_in
from ...linalg import abs2
from ...priors.speech import Speech
from ...priors.speech.bands import BANDS, Bands, bands_for
from ...priors.speech.causal import AHEAD, HEADS, SETTLED, Past
from ...priors.speech.network import Logits
from ...priors.speech.verdict import Verdict
from ...stages.channels import is_dead, reference_row
from ...stages.speech import LEAST_GAIN
from ...stages.status import Status
from ...stages.stft import frame_length
from ...stages.tracking import LOUDEST
from . import beam, focus, refit
from .adaptive import Adaptive, has_turned, steering_for
from .beam import Beam, White
from .focus import REMEMBERED, Aim, Focus, Lately
from .refit import Knowledge, Prediction, Sums, Work
from .state import FORMAT, Streams, check_fits, check_state, loadable, zeroed
from .weighing import BLOCK, Block, Levels, Weights

FRAME_SECONDS = 0.064
STAGES = 3  # of `refit`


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


class OnlineSpeechExtractor(Adaptive):
    """Extract whoever is speaking as the frames come, to (batch, freq, 1, frame).

    It takes out noise and late echoes, needs no geometry, and follows talkers who move or take
    turns. It was trained on frames of 64 ms with a hop of 16 ms.

    Besides a direction, its cue may be a `cues.Activity` that marks a wake word. From then on it
    keeps whoever said that. The times count from the start of the stream, and may lie up to 3 s in
    the past. Activity that is all zeros withdraws the cue.

    Args:
        prior: `priors.Speech(causal=True)` by default; with `learn=True` to train it.
        least_gain: The floor of the post-filter. At one there is none.
        reference: The microphone whose image of the talker is returned.
    """

    least_lead, takes_activity, n_src = -SETTLED, True, 1

    def __init__(
        self, *, prior: Speech | None = None, least_gain: float = LEAST_GAIN, reference: int = 0
    ) -> None:
        super().__init__()
        if prior is not None and not (isinstance(prior, Speech) and prior.causal):
            raise TypeError(f"prior must be a priors.Speech(causal=True), got {prior!r}")
        self.prior = Speech(causal=True) if prior is None else prior
        self.least_gain = check_range(least_gain, "least_gain", "[0, 1]")
        self.reference = check_count(reference, "reference")

    def frame_length(self, sample_rate: float) -> int:
        return frame_length(FRAME_SECONDS, sample_rate, exact=True)

    def lags(self, mics: int) -> int:
        return 1 + beam.taps_for(mics)

    def advance(
        self, X: Tensor, state: Any, cue: Cue | None, sample_rate: float | None, lead: float | None
    ) -> tuple[Tensor, SpeechState]:
        X = check_spectra(X, may_be_empty=True)
        batch, bins, mics, count = X.shape
        check_reference(self.reference, mics)
        if state is None:
            state = self._fresh(X)
        else:
            check_state(state, SpeechState)
            check_fits(state.aim.steering, X)
        state = state if cue is None else _aimed(state, cue, X, sample_rate)
        if not count:
            nothing = X.new_zeros(batch, 0, 1, self.lags(mics), mics, bins)
            return X[:, :, :1] if lead is None else nothing, state

        X, bands, outputs = X.permute(0, 3, 2, 1), bands_for(bins, sample_rate, X.real), []
        peaks = torch.view_as_real(X.detach().resolve_conj()).abs().amax((2, 3, 4))
        usable = peaks < LOUDEST**0.5
        X = torch.where(usable[..., None, None], X, 0) if maybe(~usable) else X
        sounding = (peaks > 0).any(1)
        status = Status.NONFINITE.where(~usable.all(1)) | Status.SILENT.where(~sounding)
        phase = state.pending.logits.shape[1]
        ends = [t for t in range(1, count) if (phase + t) % BLOCK < STAGES]
        with without_autocast(X):
            for frames in X.tensor_split(ends, 1) if ends else [X]:
                found, state = self._frames(frames, state, bands, lead)
                outputs.append(found)
                status = status | state.wiring.flags
        Y = outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)
        return Y.permute(0, 3, 2, 1) if lead is None else Y, state._replace(status=status)

    def _frames(
        self, X: Tensor, state: SpeechState, bands: Bands, lead: float | None
    ) -> tuple[Tensor, SpeechState]:
        """For frames (batch, frame, mic, freq) of one block: the outputs, or the filters."""
        (held, powers, logits), rows, count = state.pending, state.known.beam.rows, X.shape[1]
        held = torch.cat([X if count == 1 else X.flip(1), held], 1)
        reference = self._reference(state)
        y, heard = beam.applied(rows, reference, held[:, : count + rows.shape[2] - 1])
        given = bands.pool(heard), state.wiring.mics, state.output, logits.shape[1] % 2
        new, past = self.prior.network_for(heard)(*given)
        pending = Pending(held, torch.cat([powers, heard[:, :, 0]], 1), torch.cat([logits, new], 1))
        state = state._replace(pending=pending, output=past)

        gain = new[:, :, 1:2]
        if lead:
            other, reach = (new[:, :, 2:3], AHEAD) if lead > 0 else (new[:, :, :1], -SETTLED)
            gain = gain.lerp(other, min(lead / reach, 1))
        depth = (state.known.beam.clean - 1) * (1 - self.least_gain)
        gain = bands.spread((-gain).sigmoid() * depth + 1)
        if lead is None:
            result = gain * y
        else:
            result = -gain[:, :, :, None, None] * rows[:, None, :1]
            result.real[:, :, 0, 0].addcmul_(gain, reference[:, None, :, None])
        if pending.logits.shape[1] == BLOCK:
            return result, self._closed(state, bands)
        if state.work is None:
            return result, state
        if state.work.solved is None:
            work, known = refit.predict(state.work, state.known)
            return result, state._replace(work=work, known=known)
        known, mics = refit.finish(state.work, state.known, state.aim), state.work.mics
        if maybe(
            changed := mics != state.wiring.mics
        ):  # What the prior hears is then unlike before.
            pasts = map_tensors(partial(_without, changed), (state.output, state.microphone))
            wiring = state.wiring._replace(mics=mics)
            state = state._replace(output=pasts[0], microphone=pasts[1], wiring=wiring)
        return result, state._replace(work=None, known=known)

    def _closed(self, state: SpeechState, bands: Bands) -> SpeechState:
        """At the end of a block, the prior hears its reference microphone too."""
        held, powers, logits = state.pending
        state = state._replace(pending=Pending(held[:, :-BLOCK], powers[:, BLOCK:], logits[:, :0]))
        if held.shape[2] == 1:
            return state
        X = held.flip(1).permute(0, 3, 2, 1)
        state = self._rewired(state, abs2(X[..., -BLOCK:]).sum((1, 3)))
        live, reference = 1 - state.wiring.dead, self._reference(state)[:, None, None]
        X, mics = X * live[:, None, :, None], live.sum(1)

        newest, network = X[..., -BLOCK:], self.prior.network_for(powers)
        heard = abs2((reference.mT * newest).sum(2)), abs2(state.known.beam.others @ newest).sum(2)
        heard = pad(torch.stack(heard, 1).permute(0, 3, 1, 2), (0, 0, 0, 1))
        plain, past = network(bands.pool(heard), state.wiring.mics, state.microphone, 0)
        verdicts = (
            Verdict(Logits(v[:, :, 0], v[:, :, 3:].transpose(1, 2), *network.lately(kept)), bands)
            for v, kept in ((logits, state.output), (plain, past))
        )
        block = Block(X[..., :-SETTLED], reference, mics, powers[:, :BLOCK], *verdicts)
        work, known = refit.begin(block, state.known)
        return state._replace(microphone=past, known=known, work=work)

    def _rewired(self, state: SpeechState, power: Tensor) -> SpeechState:
        """From each microphone's power in a block. If one dies or returns, the sums start again."""
        typical = power.sort(1).values[:, power.shape[1] // 2, None]
        typical = torch.where(typical > 0, typical, power.amax(1, keepdim=True))
        dead = torch.where(typical > 0, is_dead(power, typical).to(power.dtype), state.wiring.dead)
        if not maybe(changed := (dead != state.wiring.dead).any(1)):
            return state
        live = (1 - dead)[:, None, None]
        change = reference_row(self.reference, live, live)[:, 0, 0] - self._wanted(dead)
        flags = Status.DEAD_CHANNEL.where(dead.any(1)) | Status.DEAD_REFERENCE.where(change.any(1))
        sums = map_tensors(partial(_without, changed), state.known.sums)
        wiring = Wiring(dead, change, state.wiring.mics, flags)
        return state._replace(wiring=wiring, known=state.known._replace(sums=sums))

    def _wanted(self, like: Tensor) -> Tensor:
        return constant(self.initial(like.shape[1], 1), like.dtype, like.device)

    def _reference(self, state: SpeechState) -> Tensor:
        return state.wiring.change + self._wanted(state.wiring.change)

    def _fresh(self, X: Tensor) -> SpeechState:
        batch, bins, mics, _ = X.shape
        real, status = X.real.detach(), X.new_zeros(batch, dtype=torch.long)
        frames = X.new_zeros(batch, beam.taps_for(mics) + SETTLED, mics, bins)
        pending = real.new_zeros(batch, SETTLED, bins), real.new_zeros(batch, 0, HEADS, BANDS)
        wiring = Wiring(*(real.new_zeros(batch, *size) for size in ([mics], [mics], [])), status)
        parts = wiring, refit.fresh(X), None
        aim = Aim(real.new_zeros(batch, 1), X.new_zeros(batch, bins, mics))
        pasts = Past.fresh(real), Past.fresh(real)
        return SpeechState(FORMAT, Pending(frames, *pending), *pasts, *parts, aim, status)


def _aimed(state: SpeechState, cue: Cue, X: Tensor, sample_rate: float | None) -> SpeechState:
    """The state with a cue. If that is a direction of another talker, the old one is forgotten."""
    (activity, steering), (sums, seen, lately, _) = state.aim, state.known
    if not isinstance(cue, Activity):
        aim = Aim(torch.zeros_like(activity), steering_for(cue, X, sample_rate))
        turned, is_aimed = has_turned(steering, aim.steering), aim.steering.flatten(1).any(1)
        talker, evidence, word = map(partial(_without, turned), (*sums[-2:], lately.word))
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


def _without(items: Tensor, values: Tensor) -> Tensor:
    return values * ~items.view(-1, *[1] * (values.ndim - 1))


loadable(Aim, Beam, Focus, Knowledge, Lately, Levels, Past, Pending, Prediction)
loadable(SpeechState, Sums, Weights, White, Wiring, Work)

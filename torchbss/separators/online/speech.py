"""The causal form of `SpeechExtractor`.

Each frame goes through the present filter, and the prior hears the result and gives the gains of
the post-filter. After each block of frames, `refit` finds a new filter from those verdicts.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._util.branches import maybe
from ..._util.checks import check_count, check_range
from ..._util.constants import constant
from ..._util.eager import without_autocast
from ..._util.trees import map_tensors
from ...cues import Cue
from ...linalg import abs2
from ...priors.speech import FRAME_SECONDS, Speech
from ...priors.speech.bands import Bands, bands_for
from ...priors.speech.causal import AHEAD, SETTLED
from ...priors.speech.network import Logits
from ...priors.speech.verdict import Verdict
from ...stages.channels import is_dead, reference_row
from ...stages.speech import LEAST_GAIN
from ...stages.status import Status
from ...stages.stft import frame_length
from ...stages.tracking import LOUDEST
from . import beam, refit
from .adaptive import Adaptive
from .speech_state import Pending, SpeechState, Wiring, aimed, fresh, without
from .state import check_fits, check_state
from .weighing import BLOCK, Block

STAGES = 3  # of `refit`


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

    def _advance(
        self, X: Tensor, state: Any, cue: Cue | None, sample_rate: float | None, lead: float | None
    ) -> tuple[Tensor, SpeechState]:
        batch, bins, mics, count = X.shape
        if state is None:
            state = fresh(X)
        else:
            check_state(state, SpeechState)
            check_fits(state.aim.steering, X)
        state = state if cue is None else aimed(state, cue, X, sample_rate)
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
        depth = (state.known.beam.restraint - 1) * (1 - self.least_gain)
        gain = bands.spread((-gain).sigmoid() * depth + 1)
        if lead is None:
            result = gain * y
        else:
            result = -gain[:, :, :, None, None] * rows[:, None, :1]
            result.real[:, :, 0, 0].addcmul_(gain, reference[:, None, :, None])
        is_whole = pending.logits.shape[1] == BLOCK
        return result, self._closed(state, bands) if is_whole else _worked_on(state)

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
        x, others = (reference.mT * newest).sum(2), state.known.beam.others @ newest
        heard = torch.stack([abs2(x), abs2(others).sum(2)], 1).permute(0, 3, 1, 2)
        heard = pad(heard, (0, 0, 0, 1))  # Nothing was taken out of it.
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
        sums = map_tensors(partial(without, changed), state.known.sums)
        wiring = Wiring(dead, change, state.wiring.mics, flags)
        return state._replace(wiring=wiring, known=state.known._replace(sums=sums))

    def _wanted(self, like: Tensor) -> Tensor:
        return constant(self.initial(like.shape[1], 1), like.dtype, like.device)

    def _reference(self, state: SpeechState) -> Tensor:
        return state.wiring.change + self._wanted(state.wiring.change)


def _worked_on(state: SpeechState) -> SpeechState:
    """After the next stage of `refit`, if one is due."""
    if state.work is None:
        return state
    if state.work.solved is None:
        work, known = refit.predict(state.work, state.known)
        return state._replace(work=work, known=known)
    known, mics = refit.finish(state.work, state.known, state.aim), state.work.mics
    # With other microphones, what the prior hears cannot be compared with what it has heard.
    if maybe(changed := mics != state.wiring.mics):
        pasts = map_tensors(partial(without, changed), (state.output, state.microphone))
        wiring = state.wiring._replace(mics=mics)
        state = state._replace(output=pasts[0], microphone=pasts[1], wiring=wiring)
    return state._replace(work=None, known=known)

"""Live waveforms in, live waveforms out."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .._util.cache import fitting
from .._util.checks import check_range, check_wave
from .._util.constants import constant
from .._util.eager import eager_with
from ..cues import Activity, Cue
from ..ops import fused
from ..separators import Adaptive, OnlineAuxIVA
from ..separators.online.state import FORMAT, check_kind, check_state
from ..stages.fir import FIR, lead_of
from ..stages.offset import without_frame_offsets
from ..stages.status import Status, joined
from ..stages.stft import STFT
from ..streaming import StreamState

_joined = fused(first="", then="")(joined)


@fused(pending="mic old_sample", piece="mic sample")
def _received(pending: Tensor, piece: Tensor, used: int) -> tuple[Tensor, Tensor, Tensor]:
    """Both with zeros for what is not finite, a copy of that from `used` on, and their status."""
    finite = piece.isfinite()
    signal = torch.cat([pending, torch.where(finite, piece, 0)], 2)
    left = signal.narrow(2, used, signal.shape[2] - used) + 0
    return signal, left, Status.NONFINITE.where((~finite).any((1, 2))) | Status.SILENT


class StreamingFrontEnd(nn.Module):
    """An online separator between an STFT and its inverse, for chunks of any size.

    Args:
        separator: `OnlineAuxIVA()` by default.
        sample_rate: In Hz.
        n_fft: The frame length. By default 64 ms for `OnlineSpeechExtractor`; for the others the
            power of two nearest to 128 ms, and at least 2048.
        hop: By default a quarter of the frame.
        max_latency: In seconds. Under a frame, the filters are applied to the waveform, without
            the part that looks further ahead. By default the latency is a frame.
    """

    def __init__(
        self,
        separator: Adaptive | None = None,
        sample_rate: float = 16000,
        *,
        n_fft: int | None = None,
        hop: int | None = None,
        max_latency: float | None = None,
    ) -> None:
        super().__init__()
        if separator is not None and not isinstance(separator, Adaptive):
            raise TypeError(f"separator must be a module such as OnlineAuxIVA(), got {separator!r}")
        self.sample_rate = check_range(sample_rate, "sample_rate")
        self.separator = OnlineAuxIVA() if separator is None else separator
        self.stft = STFT.with_defaults(self.separator.frame_length(sample_rate), n_fft, hop)
        if max_latency is not None:
            max_latency = check_range(max_latency, "max_latency", "[0, inf)")
        self.max_latency = max_latency

    @property
    def latency(self) -> int:
        """In samples: output n is returned by the time that input n + latency has been given."""
        return self.stft.n_fft - 1 if (delay := self._delay()) is None else delay

    def sizes(
        self, chunk: Tensor, state: StreamState | None = None, cue: Cue | None = None
    ) -> dict[str, int]:
        """Those of the results of `forward` that vary, for the compiler."""
        shared = self.stft.n_fft - self.stft.hop
        pending = shared if state is None else state.pending.shape[2]
        lead_in = self._lead_in() if state is None else state.lead_in
        total = pending + chunk.shape[2]
        done = (total - shared) // self.stft.hop * self.stft.hop
        made = done if self._delay() is None else chunk.shape[2]
        dropped = min(made, lead_in)
        return {".0": made - dropped, ".1.lead_in": lead_in - dropped, ".1.pending": total - done}

    @eager_with(sizes)
    def forward(
        self, chunk: Tensor, state: StreamState | None = None, cue: Cue | None = None
    ) -> tuple[Tensor, StreamState]:
        """From (batch, mic, sample) to the samples that are ready, (batch, source, sample).

        `state` is that of the last call, or None to start. A `cue` puts its talker first, and
        holds until the next one.
        """
        signal = check_wave(chunk, may_be_empty=True)
        state = self._fresh(signal) if state is None else self._checked(state, signal)
        if isinstance(cue, Activity) and self.separator.takes_activity:
            cue = self._on_frames(cue)
        frames = fitting(
            signal, len(signal) * signal.shape[1] * self.stft.n_fft * signal.itemsize, 16
        )
        outputs: list[Tensor] = []
        for piece in signal.split(frames * self.stft.hop, 2):
            y, after = self._advance(piece, state, None if outputs else cue)
            state = after._replace(status=_joined(state.status, after.status)) if outputs else after
            outputs.append(y)
        y = torch.cat(outputs, 2) if len(outputs) > 1 else y
        dtype = None if torch.compiler.is_exporting() else chunk.dtype
        return y.to(chunk.dtype), state._replace(dtype=dtype)

    def flush(self, state: StreamState) -> Tensor:
        """The output that is still owed, taking the input to end here. The state stays usable."""
        check_state(state, StreamState)
        owed = (state.pending.shape[2] if state.fir is None else self.latency) - state.lead_in
        offset = state.pending.mean(2, keepdim=True)  # Dropping to zero from it would click.
        return self(offset.expand(-1, -1, self.latency), state)[0][..., :owed].to(state.dtype)

    def extra_repr(self) -> str:
        limit = "" if self.max_latency is None else f", max_latency={self.max_latency:g}"
        frames = f"n_fft={self.stft.n_fft}, hop={self.stft.hop}"
        return f"sample_rate={self.sample_rate:g}, {frames}{limit}"

    def _on_frames(self, cue: Activity) -> Activity:
        """Its values at the middle of each frame. Without a rate, it has one for each sample."""
        rate, hop = cue.rate or self.sample_rate, self.stft.hop
        end = math.ceil(cue.values.shape[-1] * self.sample_rate / rate)
        middles = torch.arange(hop - self.stft.n_fft // 2, end + hop, hop, device=cue.values.device)
        return Activity(cue.values, rate).at(middles.clamp_min(0), self.sample_rate)

    def _delay(self) -> int | None:
        """That of the filter on the waveform, or None where the inverse STFT is as good."""
        if self.max_latency is None:
            return None
        most = max(math.floor(self.max_latency * self.sample_rate + 1e-6) - 1, 0)
        if (least := self.separator.least_lead) is not None:
            return min(most, round((lead_of(self.stft, 0) - least) * self.stft.hop))
        return most if most < self.stft.n_fft - 1 else None

    def _fir(self, mics: int) -> FIR | None:
        delay = self._delay()
        return None if delay is None else FIR(self.stft, delay, self.separator.lags(mics))

    def _lead_in(self) -> int:
        return self.stft.n_fft - self.stft.hop if (delay := self._delay()) is None else delay

    def _advance(
        self, piece: Tensor, state: StreamState, cue: Cue | None
    ) -> tuple[Tensor, StreamState]:
        shared, fir = self.stft.n_fft - self.stft.hop, self._fir(piece.shape[1])
        used = (state.pending.shape[2] + piece.shape[2] - shared) // self.stft.hop * self.stft.hop
        signal, pending, status = _received(state.pending, piece, used)
        found, separator = None, state.separator
        if signal.shape[2] >= self.stft.n_fft or cue is not None:
            X = self.stft.whole_frames(signal)
            X = without_frame_offsets(X) if X.shape[2] > 1 else X
            if fir is None:
                found, separator = self.separator(X, separator, cue, sample_rate=self.sample_rate)
            else:
                rate = self.sample_rate
                found, separator = self.separator.advance(X, separator, cue, rate, fir.lead)
        overlap, kept = state.overlap, state.fir
        if fir is not None and kept is not None:
            sizes = piece.shape[1], overlap.shape[1]
            initial = constant(self.separator.initial(*sizes), piece.dtype, piece.device)
            done = state.pending.shape[2] - shared
            y, kept = fir(kept, signal[..., shared:], done, found, initial)
        elif found is None:
            y = overlap[..., :0]
        else:
            y, overlap = self.stft.resume(found, overlap)
        return y[..., state.lead_in :], state._replace(
            lead_in=max(state.lead_in - y.shape[2], 0),
            pending=pending,
            overlap=overlap,
            status=_joined(status, separator.status),
            separator=separator,
            fir=kept,
        )

    def _fresh(self, signal: Tensor) -> StreamState:
        """Zeros go before the stream, so that its first sample is in as many frames as any."""
        n_fft, hop, fir = self.stft.n_fft, self.stft.hop, self._fir(signal.shape[1])
        pending = pad(signal[..., :0].detach(), (0, n_fft - hop))
        Y, separator = self.separator(self.stft.whole_frames(pending))
        overlap = pending[:, : Y.shape[2], : None if fir is None else 0]
        settings = self.sample_rate, n_fft, hop, signal.dtype, self._lead_in()
        kept = None if fir is None else fir.fresh(signal, Y.shape[2])
        return StreamState(FORMAT, *settings, pending, overlap, separator.status, separator, kept)

    def _checked(self, state: StreamState, signal: Tensor) -> StreamState:
        check_state(state, StreamState)
        ours, pending = (self.sample_rate, self.stft.n_fft, self.stft.hop), state.pending
        if state[1:4] != ours:
            raise ValueError(
                f"the state is for (sample_rate, n_fft, hop) = {state[1:4]}, not {ours}"
            )
        if (delay := state.fir and state.fir.delay) != self._delay():
            latency = self.stft.n_fft - 1 if delay is None else delay
            raise ValueError(f"the state is for another max_latency, of {latency} samples")
        if pending.shape[:2] != signal.shape[:2]:
            raise ValueError(
                f"the state is for (batch, mic) = {tuple(pending.shape[:2])}, "
                f"but the chunk has {tuple(signal.shape[:2])}"
            )
        check_kind(pending, signal)
        return state

"""Live waveforms in, live waveforms out."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .._util.cache import fitting
from .._util.checks import check_range, check_wave
from .._util.eager import eager_with
from ..cues import Cue
from ..separators import OnlineAuxIVA, OnlineSeparator
from ..separators.online.state import FORMAT, check_kind, check_state
from ..stages.offset import without_frame_offsets
from ..stages.status import Status, joined
from ..stages.stft import STFT, frame_length
from ..streaming import StreamState

# A filter must outlast most of the room's response to tell talkers apart.
FRAME_SECONDS, LEAST_FRAME = 0.128, 2048


class StreamingFrontEnd(nn.Module):
    """An online separator between an STFT and its inverse, for chunks of any size.

    Args:
        separator: `OnlineAuxIVA()` by default.
        sample_rate: In Hz.
        n_fft: The frame length. By default the power of two nearest to 128 ms, and at least 2048.
        hop: By default a quarter of the frame.
    """

    def __init__(
        self,
        separator: OnlineSeparator | None = None,
        sample_rate: float = 16000,
        *,
        n_fft: int | None = None,
        hop: int | None = None,
    ) -> None:
        super().__init__()
        if separator is not None and not isinstance(separator, OnlineSeparator):
            raise TypeError(f"separator must be a module such as OnlineAuxIVA(), got {separator!r}")
        self.sample_rate = check_range(sample_rate, "sample_rate")
        self.separator = OnlineAuxIVA() if separator is None else separator
        default = max(frame_length(FRAME_SECONDS, sample_rate), LEAST_FRAME)
        self.stft = STFT.with_defaults(default, n_fft, hop)

    @property
    def latency(self) -> int:
        """In samples: output n is returned by the time that input n + latency has been given."""
        return self.stft.n_fft - 1

    def sizes(
        self, chunk: Tensor, state: StreamState | None = None, cue: Cue | None = None
    ) -> dict[str, int]:
        """Those of the results of `forward` that vary, for the compiler."""
        shared = self.stft.n_fft - self.stft.hop
        pending, lead_in = (
            (shared,) * 2 if state is None else (state.pending.shape[2], state.lead_in)
        )
        total = pending + chunk.shape[2]
        done = (total - shared) // self.stft.hop * self.stft.hop
        dropped = min(done, lead_in)
        return {".0": done - dropped, ".1.lead_in": lead_in - dropped, ".1.pending": total - done}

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
        clean = signal.nan_to_num(0, 0, 0)
        frames = fitting(
            signal, len(signal) * signal.shape[1] * self.stft.n_fft * signal.itemsize, 16
        )
        status = Status.NONFINITE.where((clean != signal).flatten(1).any(1)) | Status.SILENT
        outputs: list[Tensor] = []
        for piece in clean.split(frames * self.stft.hop, 2):
            y, state = self._advance(piece, state, None if outputs else cue)
            status = joined(status, state.separator.status)
            outputs.append(y)
        y = torch.cat(outputs, 2) if len(outputs) > 1 else y
        dtype = None if torch.compiler.is_exporting() else chunk.dtype
        return y.to(chunk.dtype), state._replace(dtype=dtype, status=status)

    def flush(self, state: StreamState) -> Tensor:
        """The output that is still owed, taking the input to end here. The state stays usable."""
        check_state(state, StreamState)
        owed = state.pending.shape[2] - state.lead_in
        offset = state.pending.mean(2, keepdim=True)  # Dropping to zero from it would click.
        return self(offset.expand(-1, -1, self.latency), state)[0][..., :owed].to(state.dtype)

    def extra_repr(self) -> str:
        return f"sample_rate={self.sample_rate:g}, n_fft={self.stft.n_fft}, hop={self.stft.hop}"

    def _advance(
        self, piece: Tensor, state: StreamState, cue: Cue | None
    ) -> tuple[Tensor, StreamState]:
        signal = torch.cat([state.pending, piece], 2)
        if signal.shape[2] < self.stft.n_fft and cue is None:
            return state.overlap[..., :0], state._replace(pending=signal)
        X = without_frame_offsets(self.stft.whole_frames(signal))
        Y, separator = self.separator(X, state.separator, cue, sample_rate=self.sample_rate)
        y, overlap = self.stft.resume(Y, state.overlap)
        done = y.shape[2]
        return y[..., state.lead_in :], state._replace(
            lead_in=max(state.lead_in - done, 0),
            pending=signal[..., done:].clone(),
            overlap=overlap.clone(),
            separator=separator,
        )

    def _fresh(self, signal: Tensor) -> StreamState:
        """Zeros go before the stream, so that its first sample is in as many frames as any."""
        n_fft, hop = self.stft.n_fft, self.stft.hop
        pending = pad(signal[..., :0].detach(), (0, n_fft - hop))
        Y, separator = self.separator(self.stft.whole_frames(pending))
        overlap = pending[:, : Y.shape[2]]
        settings = self.sample_rate, n_fft, hop, signal.dtype, n_fft - hop
        return StreamState(FORMAT, *settings, pending, overlap, separator.status, separator)

    def _checked(self, state: StreamState, signal: Tensor) -> StreamState:
        check_state(state, StreamState)
        ours, pending = (self.sample_rate, self.stft.n_fft, self.stft.hop), state.pending
        if state[1:4] != ours:
            raise ValueError(
                f"the state is for (sample_rate, n_fft, hop) = {state[1:4]}, not {ours}"
            )
        if pending.shape[:2] != signal.shape[:2]:
            raise ValueError(
                f"the state is for (batch, mic) = {tuple(pending.shape[:2])}, "
                f"but the chunk has {tuple(signal.shape[:2])}"
            )
        check_kind(pending, signal)
        return state

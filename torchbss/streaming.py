"""Live waveforms in, live waveforms out."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .checks import check_range, check_wave
from .cues import Cue
from .eager import eager
from .separators import OnlineAuxIVA, OnlineSeparator, OnlineState, Status
from .separators.fit import joined
from .separators.online.state import (
    FORMAT,
    Streams,
    check_kind,
    check_state,
    cleared,
    loadable,
    map_tensors,
)
from .stft import STFT, frame_length

# A filter must outlast most of the room's response to tell talkers apart.
FRAME_SECONDS, LEAST_FRAME = 0.128, 2048
# A long chunk is taken in pieces of this many frame entries, which stay in cache on a CPU.
PIECE = {"cpu": 1 << 18}
PIECE_ELSEWHERE = 1 << 27


class StreamState(NamedTuple):
    """The state of a `StreamingFrontEnd`. A call returns a new one, and leaves the old one be."""

    format: int
    sample_rate: float
    n_fft: int
    hop: int
    dtype: torch.dtype  # of the last chunk
    lead_in: int  # output samples still to drop, since they lie before the stream's start
    pending: Tensor  # input that later frames need, (batch, mic, sample)
    overlap: Tensor  # output that later frames add to, (batch, source, n_fft - hop)
    status: Tensor  # (batch,) flags of `Status`, for the last chunk
    separator: OnlineState

    def detach(self) -> "StreamState":
        """The state without its autograd history."""
        return map_tensors(Tensor.detach, self)

    def to(self, device: torch.device | str) -> "StreamState":
        return map_tensors(lambda tensor: tensor.to(device=device), self)

    def reset(self, streams: Streams) -> "StreamState":
        """Start some streams afresh: an index, a list of them, or a mask. They keep their cue.

        Their output that was not ready becomes silence, so `flush` first if it is wanted.
        """
        return self._replace(
            pending=cleared(self.pending, streams),
            overlap=cleared(self.overlap, streams),
            status=cleared(self.status, streams),
            separator=self.separator.reset(streams),
        )


loadable(StreamState)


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

    @eager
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
        entries = len(signal) * signal.shape[1] * self.stft.n_fft
        frames = max(PIECE.get(signal.device.type, PIECE_ELSEWHERE) // entries, 16)
        status = Status.NONFINITE.where((clean != signal).flatten(1).any(1)) | Status.SILENT
        outputs: list[Tensor] = []
        for piece in clean.split(frames * self.stft.hop, 2):
            y, state = self._advance(piece, state, None if outputs else cue)
            status = joined(status, state.separator.status)
            outputs.append(y)
        y = torch.cat(outputs, 2) if len(outputs) > 1 else y
        return y.to(chunk.dtype), state._replace(dtype=chunk.dtype, status=status)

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
        X = _without_offset(self.stft.whole_frames(signal))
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


def _without_offset(X: Tensor) -> Tensor:
    """Take each frame's DC offset out, in place. The Hann window puts it in the lowest two bins."""
    if X.shape[2] > 1:  # With one channel there is nothing to separate, so leave it as it is.
        X[:, 1].add_(X[:, 0], alpha=0.5)
        X[:, 0] = 0
    return X

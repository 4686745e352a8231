"""The state of a live stream. Stored states name this module, so it must stay here."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._util.trees import map_tensors
from .separators.online.speech_state import SpeechState
from .separators.online.state import OnlineState, Streams, loadable, zeroed
from .stages.fir import FIRState


class StreamState(NamedTuple):
    """The state of a `StreamingFrontEnd`. A call returns a new one, and leaves the old one be."""

    format: int
    sample_rate: float
    n_fft: int
    hop: int
    dtype: torch.dtype | None  # of the last chunk
    lead_in: int  # output samples still to drop, since they lie before the stream's start
    pending: Tensor  # input that later frames need, (batch, mic, sample)
    overlap: Tensor  # output that later frames add to, (batch, source, n_fft - hop)
    status: Tensor  # (batch,) flags of `Status`, for the last chunk
    separator: OnlineState | SpeechState
    fir: FIRState | None = None  # in the place of `overlap`, where the latency calls for it

    def detach(self) -> "StreamState":
        """The state without its autograd history."""
        return map_tensors(Tensor.detach, self)

    def to(self, device: torch.device | str) -> "StreamState":
        return map_tensors(lambda tensor: tensor.to(device=device), self)

    def exportable(self) -> "StreamState":
        """The state for `torch.export`, which takes no dtype and needs every call to be alike.

        The output that lies before the stream's start is then not dropped.
        """
        return self._replace(dtype=None, lead_in=0)

    def reset(self, streams: Streams) -> "StreamState":
        """Start some streams afresh: an index, a list of them, or a mask. They keep their cue.

        Their output that was not ready becomes silence, so `flush` first if it is wanted.
        """
        return self._replace(
            pending=zeroed(self.pending, streams),
            overlap=zeroed(self.overlap, streams),
            status=zeroed(self.status, streams),
            separator=self.separator.reset(streams),
            fir=map_tensors(lambda tensor: zeroed(tensor, streams), self.fir),
        )


loadable(FIRState, StreamState)

"""What a stream remembers between calls. Stored states name this module, so it must stay here."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import _register_namedtuple

from ..._util.trees import map_tensors

FORMAT = 1  # of stored states: their fields, in order, and what those mean

Streams = int | Sequence[int] | Tensor


def zeroed(tensor: Tensor, streams: Streams) -> Tensor:
    """A copy with zeros for the streams given by an index, a list of them, or a mask."""
    tensor = tensor.clone()
    tensor[list(streams) if isinstance(streams, Sequence) else streams] = 0
    return tensor


class Memory(NamedTuple):
    """What changes from frame to frame. A stream starts from zeros."""

    filters: Tensor  # (batch, freq, row, mic), at any scale
    moments: Tensor  # the algorithm's running means, (batch, freq, ...)
    spectrum: Tensor  # the normalised power of each bin, (batch, freq, 1, 1)
    level: Tensor  # the input's power, (batch, 1, 1, 1)
    variability: Tensor  # of that power, (batch, 1, 1, 1)
    frames: Tensor  # how many the past counts for, (batch, 1, 1, 1)
    agreement: Tensor  # how well frames usually fit the cue, (batch, 1, 1, 1)
    shares: Tensor  # the normalised power of each microphone lately, (batch, 1, mic, 1)
    usual_shares: Tensor  # the same in the long run, (batch, 1, mic, 1)
    dead: Tensor  # one for a microphone that is left out, (batch, 1, mic, 1)


class OnlineState(NamedTuple):
    """The state of an online separator. Calls return a new one and leave the old one as it was."""

    format: int
    memory: Memory
    steering: Tensor  # the last cue, or zeros; (batch, freq, mic, 1)
    status: Tensor  # (batch,) flags of `Status`

    def detach(self) -> "OnlineState":
        """The state without its autograd history."""
        return map_tensors(Tensor.detach, self)

    def to(self, device: torch.device | str) -> "OnlineState":
        return map_tensors(lambda tensor: tensor.to(device=device), self)

    def reset(self, streams: Streams) -> "OnlineState":
        """Start some streams afresh: an index, a list of them, or a mask. They keep their cue."""
        fresh = map_tensors(lambda tensor: zeroed(tensor, streams), self)
        return fresh._replace(steering=self.steering)


def check_state(state: Any, kind: Any) -> None:
    if not isinstance(state, kind):
        got = type(state).__name__
        raise TypeError(f"state must be the {kind.__name__} that the last call returned, got {got}")
    if state.format != FORMAT:
        raise ValueError(f"the state has format {state.format}; upgrade torchbss to read it")


def check_fits(kept: Tensor, X: Tensor) -> None:
    """Spectra must match what the state keeps for each (batch, freq, mic)."""
    if kept.shape[:3] != X.shape[:3]:
        raise ValueError(
            f"the state is for (batch, freq, mic) = {tuple(kept.shape[:3])}, "
            f"but the input has {tuple(X.shape[:3])}"
        )
    check_kind(kept, X)


def check_kind(kept: Tensor, given: Tensor) -> None:
    """The input must have the device and the precision of what the state kept of earlier input."""
    if kept.device != given.device:
        raise ValueError(f"the state is on {kept.device}: pass state.to('{given.device}')")
    if kept.dtype != given.dtype:
        raise ValueError(f"the stream began as {kept.dtype}, and cannot go on as {given.dtype}")


def loadable(*kinds: type) -> None:
    """Let `torch.load(weights_only=True)` and `torch.export.load` build these, by their names."""
    torch.serialization.add_safe_globals([*kinds])
    for kind in kinds:
        _register_namedtuple(kind, serialized_type_name=f"{kind.__module__}.{kind.__name__}")


loadable(Memory, OnlineState)

"""A scan as a Python loop. This is the definition that the kernels must match."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..._util.branches import decline_graph
from ..._util.eager import tracked

# (state, frame, *settings) to (state, output). A frame is (batch, freq, channel, 1).
Transition = Callable[..., tuple[Sequence[Tensor], Tensor]]


def segment_length(X: Tensor) -> int:
    """Frames between checkpoints: the square root of their number keeps the fewest states."""
    return max(math.isqrt(X.shape[3]), 16)


def loop(
    step: Transition, state: Sequence[Tensor], X: Tensor, settings: Sequence[Tensor]
) -> tuple[Sequence[Tensor], Tensor]:
    def segment(X: Tensor, *state: Tensor) -> tuple[Sequence[Tensor], Tensor]:
        outputs, after = [], list(state)
        for x in X.split(1, 3):
            (*after,), y = step(after, x, *settings)
            outputs.append(y)
        return after, torch.cat(outputs, 3)

    decline_graph()  # A step may upload its constants.
    outputs = []
    for piece in X.split(segment_length(X), 3):
        if tracked(X, *state, *settings):
            state, Y = checkpoint(segment, piece, *state, use_reentrant=False)
        else:
            state, Y = segment(piece, *state)
        outputs.append(Y)
    return state, torch.cat(outputs, 3)

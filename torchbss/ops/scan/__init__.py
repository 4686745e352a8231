"""Run a step over the frames of a stream, carrying its state.

The step is written once, in torch. For the kernels it is called on stand-ins that record its
arithmetic, and that record is compiled, as is its derivative.
"""

from collections.abc import Sequence

from torch import Tensor

from ...eager import tracked
from .. import backend_for
from . import fused
from .bins import each_bin
from .layout import Field
from .loop import Step, loop

__all__ = ["Step", "each_bin", "loop", "scan"]


def scan(
    step: Step, state: Sequence[Tensor], X: Tensor, settings: Sequence[Tensor]
) -> tuple[Sequence[Tensor], Tensor]:
    """The state after the last frame of X, and the outputs (batch, freq, source, frame).

    All tensors are (batch, freq or 1, ...), and a setting's batch axis may be one. The step must be
    hashable, and may use what `Symbols` has. Its only link between bins is a sum or mean over them.
    """
    (batch, size, mics, _), given = X.shape, [*state, *settings]
    if (backend := backend_for(X.device, X.dtype, mics)) == "torch":
        return loop(step, state, X, settings)
    ready = fused.prepare(step, tuple(Field.of(t, size) for t in given), len(state), size, mics)
    training = tracked(X, *given)
    if not ready.plan.fits(backend, X.device, training):
        return loop(step, state, X, settings)
    if training:
        given = [tensor.expand(batch, size, *tensor.shape[2:]) for tensor in given]
    run = fused.Checkpointed.apply if training else fused.forward
    Y, *after = run(backend, ready, X, *given)
    pairs = zip(state, after, strict=False)
    return [new if old.shape[1] > 1 else new[:, :1] for old, new in pairs], Y

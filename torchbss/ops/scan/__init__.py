"""Run a step over the frames of a stream, carrying its state.

The step is written once, in torch. For the kernels it is called on stand-ins that record its
arithmetic, and that record is compiled, as is its derivative.
"""

from collections.abc import Sequence
from importlib import import_module

from torch import Tensor

from .. import backend_for
from ..frames import tracked
from . import fused
from .layout import Field
from .loop import Step, loop

__all__ = ["Step", "loop", "scan"]


def scan(
    step: Step, state: Sequence[Tensor], X: Tensor, settings: Sequence[Tensor]
) -> tuple[Sequence[Tensor], Tensor]:
    """The state after the last frame of X, and the outputs (batch, freq, source, frame).

    All tensors are (batch, freq or 1, ...), and a setting's batch axis may be one. The step must be
    hashable, and may use what `Symbols` has. Its only link between bins is a sum or mean over them.
    """
    batch, bins, mics, _ = X.shape
    backend, given = backend_for(X.device, X.dtype, mics), [*state, *settings]
    if backend == "torch":
        return loop(step, state, X, settings)
    kernels = import_module(".cpu" if backend == "numba" else ".gpu", __name__)
    traced = fused.trace(step, tuple(Field.of(t, bins) for t in given), len(state), bins, mics)
    training = tracked(X, *given)
    fits = kernels.fits(traced.program, X.device)
    if not fits or (training and not kernels.fits(traced.program.adjoint, X.device)):
        return loop(step, state, X, settings)
    if training:
        given = [tensor.expand(batch, bins, *tensor.shape[2:]) for tensor in given]
    Y, *after = (fused.Checkpointed.apply if training else fused.forward)(
        kernels, traced, X, *given
    )
    return [
        new if old.shape[1] > 1 else new[:, :1] for old, new in zip(state, after, strict=False)
    ], Y

"""Run a step over the frames of a stream, carrying its state.

The step is written once, in torch. For the kernels it is called on stand-ins that record its
arithmetic, and that record is compiled, as is its derivative.
"""

from collections.abc import Callable, Sequence
from importlib import import_module
from types import ModuleType

from torch import Tensor

from .. import backend_for
from ..frames import tracked
from . import bins, fused
from .layout import Field
from .loop import Step, loop
from .program import Program

__all__ = ["Step", "each_bin", "loop", "scan"]


def scan(
    step: Step, state: Sequence[Tensor], X: Tensor, settings: Sequence[Tensor]
) -> tuple[Sequence[Tensor], Tensor]:
    """The state after the last frame of X, and the outputs (batch, freq, source, frame).

    All tensors are (batch, freq or 1, ...), and a setting's batch axis may be one. The step must be
    hashable, and may use what `Symbols` has. Its only link between bins is a sum or mean over them.
    """
    (batch, size, mics, _), given = X.shape, [*state, *settings]
    if (kernels := _kernels(X, mics)) is None:
        return loop(step, state, X, settings)
    traced = fused.trace(step, tuple(Field.of(t, size) for t in given), len(state), size, mics)
    training = tracked(X, *given)
    if not _fits(kernels, traced.program, X, training):
        return loop(step, state, X, settings)
    if training:
        given = [tensor.expand(batch, size, *tensor.shape[2:]) for tensor in given]
    run = fused.Checkpointed.apply if training else fused.forward
    Y, *after = run(kernels, traced, X, *given)
    pairs = zip(state, after, strict=False)
    return [new if old.shape[1] > 1 else new[:, :1] for old, new in pairs], Y


def each_bin(function: Callable[..., Tensor], W: Tensor, *others: Tensor) -> Tensor:
    """function(W, *others), for one that gives new filters from each bin's own values alone."""
    if (kernels := _kernels(W, W.shape[3])) is None:
        return function(W, *others)
    traced = bins.trace(function, tuple(Field.of(t, 0) for t in (W, *others)))
    training = tracked(W, *others)
    if not _fits(kernels, traced.program, W, training):
        return function(W, *others)
    return (bins.Differentiable.apply if training else bins.forward)(kernels, traced, W, *others)


def _kernels(like: Tensor, mics: int) -> ModuleType | None:
    module = {"numba": ".cpu", "triton": ".gpu"}.get(backend_for(like.device, like.dtype, mics))
    return None if module is None else import_module(module, __name__)


def _fits(kernels: ModuleType, program: Program, like: Tensor, training: bool) -> bool:
    fits = kernels.fits(program, like.device)
    return fits and (not training or kernels.fits(program.adjoint, like.device))

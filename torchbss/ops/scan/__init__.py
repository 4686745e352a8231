"""Run a step over the frames of a stream, carrying its state.

The step is written once, in torch. For the kernels it is called on stand-ins that record its
arithmetic, and that record is compiled, as is its derivative.
"""

from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor

from ..._util.eager import tracing, tracked
from .. import backend_for
from ..whole import define_whole
from . import fused, names
from .layout import Field
from .loop import Transition, loop

__all__ = ["loop", "scan"]


def scan(
    step: Transition, state: Sequence[Tensor], X: Tensor, settings: Sequence[Tensor]
) -> tuple[Sequence[Tensor], Tensor]:
    """The state after the last frame of X, and the outputs (batch, freq, source, frame).

    All tensors are (batch, freq or 1, ...), and a setting's batch axis may be one. The step must be
    hashable and pure. One that `Symbols` cannot trace runs as a torch loop, with a warning.
    """
    batch, size, mics, given = X.shape[0], int(X.shape[1]), int(X.shape[2]), [*state, *settings]
    backend = backend_for(X.device, X.dtype, mics, traced=True)
    if backend == "torch" or {t.dtype for t in given} - {torch.float32, torch.complex64}:
        return loop(step, state, X, settings)
    fields = tuple(Field.of(t, size) for t in given)
    ready = fused.prepare(step, fields, len(state), size, mics, backend)
    if tracing():  # The kernel's own operator means nothing to another process.
        if ready is None or ready.plan.name is None or not torch.compiler.is_exporting():
            return loop(step, state, X, settings)
        *after, Y = operator(names.written(step), ready.plan.outputs // 2, state, X, settings)
        return after, Y
    training = tracked(X, *given)
    if ready is None or not ready.plan.fits(backend, X.device, training):
        return loop(step, state, X, settings)
    if training:
        given = [tensor.expand(batch, size, *tensor.shape[2:]) for tensor in given]
    run = fused.Checkpointed.apply if training else fused.forward
    Y, *after = islice(run(backend, ready, X, *given), 1 + len(state))
    pairs = zip(state, after, strict=True)
    return [new if old.shape[1] > 1 else new[:, :1] for old, new in pairs], Y


def _by_name(step: str, _: int, state: list, X: Tensor, settings: list) -> list[Tensor]:
    after, Y = scan(names.read(step), state, X, settings)
    return [*after, Y]


def _shapes(_: str, sources: int, state: list, X: Tensor, settings: list) -> list[Tensor]:
    after = [old.new_empty(X.shape[0], *old.shape[1:]) for old in state]
    return [*after, X.new_empty(*X.shape[:2], sources, X.shape[3])]


operator = define_whole(
    "steps(str step, int sources, Tensor[] state, Tensor X, Tensor[] settings)", _by_name, _shapes
)

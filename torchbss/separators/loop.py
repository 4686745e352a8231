"""The one loop: iteration, stopping, history and checkpointing."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._util.branches import maybe, unreadable
from .._util.constants import constant
from ..linalg import abs2
from ..ops import Frames, backend, chosen_backend
from ..ops.naming import is_ours
from ..priors.weighting import State, Weighting
from ..rules import Rate, Rule, RuleState

# Asking an accelerator whether every item has stopped makes the host wait, so ask rarely.
POLL = 20
SEGMENT = 10  # The backward pass holds this many iterations, and recomputes the earlier ones.

# From W, the rule's state and a step size to the next W and state, and the gradient behind them.
# A step that follows no gradient gives None, and the change of W then stands for it.
Step = Callable[[Tensor, RuleState, Rate], tuple[Tensor, RuleState, Tensor | None]]
# The same over one or more step sizes, which a kernel can do without coming back to Python.
Steps = Callable[[Tensor, RuleState, Sequence[Rate]], tuple[Tensor, RuleState, Tensor | None]]


def repeated(step: Step) -> Steps:
    def steps(
        W: Tensor, memory: RuleState, rates: Sequence[Rate]
    ) -> tuple[Tensor, RuleState, Tensor | None]:
        for rate in rates:
            before, (W, memory, gradient) = W, step(W, memory, rate)
            if W.shape != before.shape:
                shapes = f"{(*before.shape,)}, got {(*W.shape,)}"
                raise ValueError(f"a step must keep the shape of its filters, {shapes}")
        return W, memory, gradient

    return steps


def for_rule(update: Callable, rule: Rule) -> Callable:
    """A `fused` update as it is, or in plain torch if the rule is a user's own."""
    return update if is_ours(rule) else inspect.unwrap(update)


def fused_rate(rate: Rate, like: Tensor) -> Rate:
    """A step size as a `fused` update takes it: a number, or a tensor of shape (1, 1, 1, 1)."""
    return rate.to(like).view(1, 1, 1, 1) if isinstance(rate, Tensor) else rate


class Iteration(NamedTuple):
    """An algorithm, set up for one mixture."""

    start: Tensor  # its parameter W, (batch, freq, source, mic)
    memory: RuleState
    steps: Steps
    rows: Callable[[Tensor], Tensor]  # from W to filters on the whitened data, at any scale


class Outcome(NamedTuple):
    path: list[Tensor]  # the last W, after all the earlier ones if they are kept
    residuals: list[Tensor]
    iterations: Tensor
    stopped: Tensor
    # The data for later passes. The graph can reach the old object, which must not hold the graph.
    frames: Frames


class Progress(NamedTuple):
    W: Tensor
    memory: RuleState
    stopped: Tensor
    iterations: Tensor
    residual: Tensor
    path: tuple[Tensor, ...] = ()  # the earlier W, if they are kept
    residuals: tuple[Tensor, ...] = ()


def iterate(
    iteration: Iteration,
    rates: Sequence[Rate],
    tol: float | None,
    keep: bool,
    weighting: Weighting,
    training: bool,
) -> Outcome:
    """One step per rate. An item stops once its gradient's norm is under `tol` in every bin."""

    def advance(now: Progress, rates: Sequence[Rate]) -> Progress:
        if tol is None and not keep:
            W, memory, _ = iteration.steps(now.W, now.memory, rates)
            return Progress(W, memory, now.stopped, now.iterations + len(rates), now.residual)
        for rate in rates:
            now = _watched_step(iteration, now, rate, tol, keep)
            if now.W.is_cpu and not maybe(~now.stopped):
                break
        return now

    W, batch = iteration.start, iteration.start.shape[0]
    stopped, residual = (constant(0, kind, W.device) for kind in (torch.bool, W.dtype.to_real()))
    counts = W.new_zeros(batch, dtype=torch.long)
    now = Progress(W, iteration.memory, stopped.expand(batch), counts, residual.expand(batch))
    training, state = training and not unreadable(W), weighting.state
    size = SEGMENT if training else POLL if tol is not None else max(len(rates), 1)
    for first in range(0, len(rates), size):
        segment = partial(advance, now, rates[first : first + size])
        now, state = _run(segment, weighting, state, training and first + size < len(rates))
        if tol is not None and not maybe(~now.stopped):
            break
    skipped = len(rates) - len(now.path) if keep else 0
    path = [*now.path, *[now.W] * (1 + skipped)]
    residuals, frames = (
        [*now.residuals, *[now.residual] * skipped],
        replace(weighting.frames, data=state[1]),
    )
    return Outcome(path, residuals, now.iterations, now.stopped, frames)


def _watched_step(
    iteration: Iteration, now: Progress, rate: Rate, tol: float | None, keep: bool
) -> Progress:
    W, memory, gradient = iteration.steps(now.W, now.memory, [rate])
    gradient = W - now.W if gradient is None else gradient
    norm = abs2(gradient.detach()).sum((2, 3)).amax(1).sqrt()
    residual = torch.where(now.stopped, now.residual, norm)
    stopped, kept = now.stopped, ((*now.path, now.W), (*now.residuals, residual)) if keep else ()
    if tol is not None:
        W, stopped = torch.where(stopped[:, None, None, None], now.W, W), residual < tol
    return Progress(W, memory, stopped, now.iterations + ~now.stopped, residual, *kept)


def _run(
    segment: Callable[[], Progress], weighting: Weighting, state: State, recompute: bool
) -> tuple[Progress, State]:
    """With `recompute`, only its start is kept, and it runs again in the backward pass."""
    name = chosen_backend()

    def run(_: Tensor) -> tuple[Progress, State]:
        # The graph holds this function, so what that can reach must not be left holding the graph.
        before, weighting.state = weighting.state, state
        try:
            with backend(name) if recompute else nullcontext():
                return segment(), weighting.state
        finally:
            weighting.state = before

    anchor = weighting.frames.lengths  # It tells on which device to keep the random state.
    return checkpoint(run, anchor, use_reentrant=False) if recompute else run(anchor)

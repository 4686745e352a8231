"""The module around an online algorithm: arguments and state in, spectra and state out."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..._util.checks import (
    check_count,
    check_range,
    check_sources,
)
from ..._util.constants import stacked
from ...cues import Cue
from ...ops.scan import loop, scan
from ...priors import Laplace, Speech, check_prior, coefficients_of
from ...rules import Rate
from .adaptive import Adaptive, has_turned, steering_for
from .state import FORMAT, Memory, OnlineState, check_fits, check_state
from .step import SEEN, Adapted, OnlineStep, status_of


class OnlineSeparator(Adaptive):
    """Base of the blind online separators. A subclass supplies `update`, `shapes` and `options`.

    Args:
        n_src: The number of outputs, by default one per microphone.
        prior: A module from power to weight, `Laplace()` by default; see `torchbss.priors`.
        reference: The microphone whose image of each source is returned.
        masking: How far the outputs move towards a ratio mask made of them. It takes out leaked
            reverberation. At zero they are linear filters of the input.
    """

    update: ClassVar[Callable[..., Adapted]]  # see `OnlineStep`
    own_level: ClassVar[float] = 0.0

    def __init__(
        self, n_src: int | None, prior: nn.Module | None, reference: int, masking: float
    ) -> None:
        super().__init__()
        self.n_src = None if n_src is None else check_count(n_src, "n_src", least=1)
        self.prior = Laplace() if prior is None else check_prior(prior)
        if isinstance(prior, Speech):
            raise TypeError(
                "priors.Speech looks ahead: use a batch separator, or OnlineSpeechExtractor"
            )
        self.reference = check_count(reference, "reference")
        self.masking = check_range(masking, "masking", "[0, 1]")

    def shapes(self, mics: int, sources: int) -> tuple[int, tuple[int, ...]]:
        """The number of filter rows, and the shape of one bin's moments."""
        raise NotImplementedError

    def options(self, bins: int) -> tuple[Rate, ...]:
        """The last arguments of `update`."""
        raise NotImplementedError

    def _advance(
        self, X: Tensor, state: Any, cue: Cue | None, sample_rate: float | None, lead: float | None
    ) -> tuple[Tensor, OnlineState]:
        batch, bins, mics, frames = X.shape
        sources = check_sources(self.n_src, mics)
        state = self._fresh(X, sources) if state is None else self._checked(state, X, sources)
        step, values = self._step(bins, sources, cue is not None)
        step = step if lead is None else replace(step, gives_filters=True)
        if cue is not None:
            state = _aimed(state, steering_for(cue, X, sample_rate))
        if not frames:
            nothing = X.new_zeros(batch, 0, sources, 1, mics, bins)
            return X[:, :, :sources] if lead is None else nothing, state

        run = loop if step.prior is self.prior else scan
        before = *state.memory, stacked([0] * len(SEEN), X).view(1, 1, -1, 1)
        (*memory, seen), Y = run(step, before, X, (state.steering, stacked(values, X)[None, None]))
        status = status_of(seen)
        Y = Y if lead is None else Y.transpose(1, 3).unflatten(2, (sources, 1, mics))
        return Y, OnlineState(FORMAT, Memory(*memory), state.steering, status)

    def _step(self, bins: int, sources: int, cued: bool) -> tuple[Any, tuple[Rate, ...]]:
        """The step and its settings. A power law becomes g(r) / g(F) = (c + (1 − c) r / F)^-γ."""
        offset, slope, exponent = coefficients_of(self.prior, bins) or (0.0, 1.0, self.prior)
        prior = self.prior if isinstance(exponent, Tensor) else exponent
        step = OnlineStep(type(self).update, self.own_level, sources, self.reference, prior)
        return step, (offset / (offset + slope * bins), self.masking, *self.options(bins))

    def _shapes(self, X: Tensor, sources: int) -> list[tuple[int, ...]]:
        """Those of the fields of `Memory`."""
        batch, bins, mics, _ = X.shape
        rows, moments = self.shapes(mics, sources)
        per_bin = [(batch, bins, *shape) for shape in ((rows, mics), moments, (1, 1))]
        return per_bin + [(batch, 1, 1, 1)] * 4 + [(batch, 1, mics, 1)] * 3

    def _fresh(self, X: Tensor, sources: int) -> OnlineState:
        filters, *others = self._shapes(X, sources)
        memory = Memory(X.new_zeros(filters), *map(X.real.new_zeros, others))
        status = X.new_zeros(len(X), dtype=torch.long)
        return OnlineState(FORMAT, memory, X.new_zeros(*X.shape[:3], 1), status)

    def _checked(self, state: OnlineState, X: Tensor, sources: int) -> OnlineState:
        check_state(state, OnlineState)
        check_fits(state.steering, X)
        if [field.shape for field in state.memory] != self._shapes(X, sources):
            raise ValueError(
                f"the state is not that of {type(self).__name__} with {sources} sources"
            )
        return state


def _aimed(state: OnlineState, vectors: Tensor) -> OnlineState:
    """The state with a cue. If that names another talker, the past stops counting."""
    turned = has_turned(state.steering[..., 0], vectors)
    frames = state.memory.frames.masked_fill(turned.view(-1, 1, 1, 1), 0)
    return state._replace(memory=state.memory._replace(frames=frames), steering=vectors[..., None])

"""A program before it is traced. Tracing can take seconds, and a cached kernel needs none of it."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import torch

from ..library import kernels_of
from .program import Program


@dataclass(frozen=True, eq=False)
class Plan:
    name: str | None  # the same in every process, if there is one
    trace: Callable[[], Program]
    state: int  # slots
    inputs: int
    outputs: int

    @cached_property
    def program(self) -> Program:
        return self.trace()

    @cached_property
    def recording(self) -> "Plan":
        given = self.inputs + self.outputs
        return self._derived("recording", given, self.state + given)

    @cached_property
    def adjoint(self) -> "Plan":
        return self._derived("adjoint", self.recording.outputs, self.inputs)

    def fits(self, backend: str, device: torch.device, training: bool) -> bool:
        """Whether the backend can run it, and for training its adjoint."""
        fits = kernels_of(backend, __package__).fits
        return fits(self, device) and (not training or fits(self.adjoint, device))

    def _derived(self, kind: str, inputs: int, outputs: int) -> "Plan":
        name = self.name and f"{kind} of {self.name}"
        return Plan(name, lambda: getattr(self.program, kind), self.state, inputs, outputs)


def declinable(prepare: Callable) -> Any:
    """Cache what `prepare` makes of some code. Give None if that code cannot be traced."""

    @lru_cache(maxsize=256)
    def attempt(code: Any, *arguments: Any, **keywords: Any) -> Any:
        try:
            ready = prepare(code, *arguments, **keywords)
            if ready.plan.name is None:  # Only our own code is known to trace.
                _ = ready.plan.program
            return ready
        except Exception as error:  # If the code itself is at fault, torch will say so.
            warnings.warn(f"a step runs as plain torch, which is slower: {error}", stacklevel=1)
            return None

    return attempt

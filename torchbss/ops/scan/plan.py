"""A program before it is traced. Tracing can take seconds, and a cached kernel needs none of it."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from functools import cache, cached_property
from pathlib import Path
from types import FunctionType

import torch

from ..library import kernels_of
from .program import Program

PACKAGE = Path(__file__).parents[2]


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


def name_of(thing: object) -> str | None:
    """Text that settles what it does; None if it holds code from outside this package."""
    try:
        return f"{_describe(thing)} in {_sources()}"
    except LookupError:
        return None


def _describe(thing: object) -> str:
    if thing is None or isinstance(thing, int | float | str):
        return repr(thing)
    if isinstance(thing, tuple):
        return f"({', '.join(map(_describe, thing))})"
    code = thing if isinstance(thing, FunctionType) else type(thing)
    if code.__module__.partition(".")[0] != PACKAGE.name or "<" in code.__qualname__:
        raise LookupError
    if code is thing:
        return f"{code.__module__}.{code.__qualname__}"
    if not is_dataclass(thing):
        raise LookupError
    return code.__qualname__ + _describe(tuple(getattr(thing, f.name) for f in fields(thing)))


@cache
def _sources() -> str:
    paths = sorted(PACKAGE.rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()

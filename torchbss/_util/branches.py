"""Branches on data. The host cannot take them in a traced program or a CUDA graph.

Work behind `maybe` must change nothing where its mask is false, so doing it is always right.
"""

import sys
from collections.abc import Hashable, Iterator, Set
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

Site = Hashable  # a place in the source that asks `maybe`


class Forecast:
    """Answers `maybe` in advance: yes at the `taken` sites, and no at the others.

    Attributes:
        unchecked: For each no that could not be checked, whether it was wrong, on the device.
        missed: The other sites at which the host found that the answer was yes.
        declined: Whether the call did work that `decline_graph` marks.
    """

    def __init__(self, taken: Set[Site]) -> None:
        self.taken, self.unchecked, self.missed = taken, list[Tensor](), set[Site]()
        self.declined = False

    @contextmanager
    def answering(self) -> Iterator["Forecast"]:
        token = _forecast.set(self)
        try:
            yield self
        finally:
            _forecast.reset(token)

    def answer(self, site: Site, mask: Tensor) -> bool:
        if site in self.taken:
            return True
        if capturing(mask):
            self.unchecked.append(mask.flatten())
            return False
        if found := bool(mask.any()):
            self.missed.add(site)
        return found


_forecast = ContextVar[Forecast | None]("forecast", default=None)


def decline_graph() -> None:
    """Say that the call in progress is better left out of a graph."""
    if not torch.compiler.is_compiling() and (forecast := _forecast.get()):
        forecast.declined = True


def capturing(like: Tensor) -> bool:
    """Whether work on this tensor is being recorded in a CUDA graph."""
    return like.is_cuda and torch.cuda.is_current_stream_capturing()


def unreadable(values: Tensor) -> bool:
    """Whether the host cannot look at them now."""
    return torch.compiler.is_compiling() or capturing(values)


def maybe(mask: Tensor) -> bool:
    """Whether any entry may be true."""
    if torch.compiler.is_compiling() or (forecast := _forecast.get()) is None:
        return unreadable(mask) or bool(mask.any())
    caller = sys._getframe(1)
    return forecast.answer((caller.f_code, caller.f_lineno), mask)


def worth_doing(mask: Tensor) -> bool:
    """`maybe`, for work so small that a GPU would rather do it than wait to be asked."""
    return not mask.is_cpu or maybe(mask)


def violated(mask: Tensor, rule: str) -> bool:
    """Whether any entry is true. A traced program finds out when it runs, and fails with `rule`."""
    if not unreadable(mask):
        return bool(mask.any())
    if not torch.compiler.is_compiling() and (forecast := _forecast.get()):
        return forecast.answer(None, mask)
    torch._assert_async(~mask.any(), rule)
    return False

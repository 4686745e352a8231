"""The kernels as operators of torch, `torch.ops.torchbss`, which torch's tools can see.

Each method of `Passes` is one. It takes the fields of `Launcher`, and then the method's arguments.
"""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._util.eager import tracked, watched
from .passes import Passes

# `torch.library.custom_op` would import the compiler, which takes a second.
LIBRARY = torch.library.Library("torchbss", "DEF")

PASSES = {
    "pack": "Tensor X) -> Tensor",
    "unpack": "Tensor Z) -> Tensor",
    "correlate": "Tensor Y, Tensor Z) -> Tensor",
    "covariance": "Tensor Z) -> Tensor",
    "covariances": "Tensor weight, Tensor Z) -> Tensor",
    "covariances_adjoint": "Tensor H, Tensor weight, Tensor Z, Tensor(a!) total) -> Tensor",
    "energy": "Tensor Z) -> Tensor",
    "project": "Tensor W, Tensor Z) -> Tensor",
    "project_": "Tensor W, Tensor(a!) Z) -> ()",
    "project_add": "Tensor W, Tensor Z, Tensor(a!) total) -> ()",
    "power": "Tensor W, bool pooled, Tensor Z) -> Tensor",
    "cross_power": "Tensor W, Tensor Q, bool pooled, Tensor Z) -> Tensor",
    "forms": "Tensor H, bool pooled, Tensor Z) -> Tensor",
    "moment": "Tensor W, Tensor weight, Tensor Z) -> Tensor",
    "power_law_moment": "Tensor W, Tensor coeffs, Tensor Z) -> Tensor",
    "power_law_adjoint": "Tensor Q, Tensor W, Tensor coeffs, Tensor Z, Tensor(a!)? total)"
    " -> Tensor",
    "spread": "Tensor A, Tensor weight, Tensor W, Tensor Z, Tensor(a!) total) -> ()",
    "spread_forms": "Tensor H, Tensor weight, Tensor Z, Tensor(a!) total) -> ()",
    "correlate_past": "Tensor Y, int[] lags, Tensor Z) -> Tensor",
    "project_past": "Tensor W, int[] lags, Tensor Z) -> Tensor",
    "regress": "Tensor weight, Tensor ridge, int[] lags, Tensor? B, Tensor Z) -> Tensor",
    "ogive_steps": "Tensor W, Tensor? q, Tensor? basis, Tensor coeffs, Tensor rates,"
    " Tensor Z) -> (Tensor, Tensor, Tensor)",
}


def define(schema: str, run: Callable, fake: Callable) -> Any:
    """Register an operator, with a form of it that gives only the shapes of its results."""
    name = LIBRARY.define(schema)
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"torchbss::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.torchbss, name).default


def first_order_only() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "the kernels have first derivatives only: for create_graph=True, run the forward "
            "pass inside `with torchbss.ops.backend('torch'):`"
        )


@cache
def kernels_of(backend: str, package: str) -> Any:
    """The module of a package that holds a backend's kernels. It is imported on first use."""
    return import_module({"numba": ".cpu", "triton": ".gpu"}[backend], package)


class Launcher(NamedTuple):
    """What every pass is told."""

    lengths: Tensor
    bins: int
    frames: int
    backend: str

    def kernels(self, dry: bool) -> Passes:
        return kernels_of(self.backend, __package__).Kernels(*self[:3], dry)

    def __getattr__(self, name: str) -> Callable:
        """The methods of `Passes`."""
        return partial(self._call, name) if name in PASSES else getattr(self.kernels(True), name)

    def _call(self, name: str, *arguments: Any) -> Any:
        """On short inputs an operator costs as much as its kernel, so use it only if need be."""
        if tracked(*arguments) or watched():
            return OPERATORS[name](*self, *arguments)
        return getattr(self.kernels(dry=False), name)(*arguments)


FIELDS = len(Launcher._fields)


def _run(name: str, dry: bool, *arguments: Any) -> Any:
    return getattr(Launcher(*arguments[:FIELDS]).kernels(dry), name)(*arguments[FIELDS:])


OPERATORS = {
    name: define(
        f"{name}(Tensor lengths, SymInt bins, SymInt frames, str backend, {rest}",
        partial(_run, name, False),
        partial(_run, name, True),
    )
    for name, rest in PASSES.items()
}

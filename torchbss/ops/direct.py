"""Calling a CPU kernel that has no derivative, in the place of its torch form."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from .._util.eager import tracked, watched
from .backends import KERNEL_MICS, backend_for


def may_launch(*tensors: Tensor) -> bool:
    """Whether nothing needs to see the work on these, and Numba can do it."""
    first = tensors[0]
    if not first.is_cpu or tracked(*tensors) or watched():
        return False
    kind = torch.complex64 if first.dtype == torch.float32 else first.dtype
    return backend_for(first.device, kind, KERNEL_MICS[0]) == "numba"


def launch(name: str, *arguments: Any) -> None:
    """Run `ops.cpu`'s module.function. Tensors that it writes must be contiguous."""
    function, threads = _found(name)
    function(threads(), *arrays(arguments))


def arrays(tree: Any) -> Any:
    """Nested tuples with NumPy's arrays for tensors. A list holds what is already so."""
    if isinstance(tree, list):
        return tuple(tree)
    if isinstance(tree, Tensor):
        return tree.contiguous().numpy(force=True)
    return tuple(map(arrays, tree)) if isinstance(tree, tuple) else tree


@cache
def _found(name: str) -> tuple[Callable, Callable]:
    module, function = name.split(".")
    own, openmp = (import_module(f".cpu.{each}", __package__) for each in (module, "openmp"))
    return getattr(own, function), openmp.count

"""Operators for work that an exported program cannot spell out, and so calls as a whole."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .._util.eager import tracked
from .library import LIBRARY, define


def define_whole(schema: str, function: Callable, shapes: Callable) -> Any:
    """Register a function that gives several tensors. Autograd follows it as it runs."""

    def run(*arguments: Any) -> list[Tensor]:
        return [part.clone(memory_format=torch.contiguous_format) for part in function(*arguments)]

    def with_autograd(*arguments: Any) -> list[Tensor]:
        if tracked(*tree_leaves(arguments)) and not torch.compiler.is_exporting():
            return run(*arguments)
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*arguments)

    operator = define(f"{schema} -> Tensor[]", run, shapes)
    LIBRARY.impl(operator, with_autograd, "Autograd")
    return operator

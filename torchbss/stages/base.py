"""How a stage is chosen and called. Any module can be one."""

from collections.abc import Callable
from functools import cache
from inspect import signature
from itertools import takewhile
from typing import Any

from torch import Tensor, nn

Choice = bool | nn.Module  # the library's stage, none, or a module in its place
PARALLEL = nn.DataParallel, nn.parallel.DistributedDataParallel


class Stage(nn.Module):
    """A module that prints its settings."""

    def extra_repr(self) -> str:
        public = (name for name in vars(self) if name != "training" and not name.startswith("_"))
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in public)


def check_stage(choice: Choice, name: str) -> Choice:
    if not isinstance(choice, Choice):
        raise ValueError(f"{name} must be true or false, or a module, got {choice!r}")
    return choice


def chosen(choice: Choice, default: nn.Module) -> nn.Module | None:
    return default if choice is True else None if choice is False else choice


def unwrapped(module: nn.Module) -> nn.Module:
    """What `torch.compile` or a parallel wrapper was given."""
    if isinstance(module, PARALLEL):
        return unwrapped(module.module)
    inner = module._modules.get("_orig_mod")
    return module if inner is None else unwrapped(inner)


def call(stage: nn.Module, *arguments: Any) -> Any:
    """Call a module with as many of the arguments as its `forward` asks for."""
    forward: Any = unwrapped(stage).forward
    return stage(*arguments[: _most_arguments(getattr(forward, "__func__", None))])


def transformed(name: str, stage: nn.Module, signal: Tensor, *others: Any, axis: int = 2) -> Tensor:
    """`call` a stage that maps a signal to another like it, perhaps with other channels."""
    found = call(stage, signal, *others)
    if not isinstance(found, Tensor) or found.is_complex() != signal.is_complex():
        kind = "complex" if signal.is_complex() else "real"
        got = getattr(found, "dtype", type(found).__name__)
        raise TypeError(f"{name} must return a {kind} tensor, got {got}")
    if found.ndim != signal.ndim or found.select(axis, 0).shape != signal.select(axis, 0).shape:
        raise ValueError(
            f"{name} may change only the channel axis of {tuple(signal.shape)}, "
            f"but returned shape {tuple(found.shape)}"
        )
    return found.to(signal.dtype)


@cache
def _most_arguments(method: Callable | None) -> int | None:
    found = [*signature(method).parameters.values()][1:] if method else []
    if not found or any(p.kind is p.VAR_POSITIONAL for p in found):
        return None
    positional = (p for p in found if p.kind.name.startswith("POSITIONAL"))
    # An argument with a default other than None is a setting of the module's own.
    return len([*takewhile(lambda p: p.default is p.empty or p.default is None, positional)])

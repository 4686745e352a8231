"""Blind extraction and separation of speech from microphone arrays, in PyTorch."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ._util.imports import import_with_torch

if TYPE_CHECKING:
    from .api import *  # noqa: F403

# `torchbss --help` must not wait for torch. But `torch.load` needs what the API registers with it.
import_with_torch(f"{__name__}.api")


def __getattr__(name: str) -> Any:
    if name in ("__all__", "enhance", "load", "save") or name[:1].isupper():
        return getattr(import_module(".api", __name__), name)
    if name.isidentifier() and name[0] != "_" and find_spec(f"{__name__}.{name}"):
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__getattr__("__all__"), *globals()]

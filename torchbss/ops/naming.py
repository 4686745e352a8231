"""Names under which compiled code is kept on disk."""

import hashlib
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from types import FunctionType

PACKAGE = Path(__file__).parents[1]


def name_of(thing: object) -> str | None:
    """Text that settles what it does; None if it holds code from outside this package."""
    try:
        return f"{_describe(thing)} in {_sources()}"
    except LookupError:
        return None


def is_ours(thing: object) -> bool:
    """Whether it is a plain value, or a function or instance of this package."""
    code = thing if isinstance(thing, FunctionType) else type(thing)
    return (
        code.__module__.partition(".")[0] in (PACKAGE.name, "builtins")
        and "<" not in code.__qualname__
    )


def _describe(thing: object) -> str:
    if thing is None or isinstance(thing, int | float | str):
        return repr(thing)
    if isinstance(thing, tuple):
        return f"({', '.join(map(_describe, thing))})"
    if is_ours(thing) and isinstance(thing, FunctionType):
        return f"{thing.__module__}.{thing.__qualname__}"
    if is_ours(thing) and is_dataclass(thing):
        values = tuple(getattr(thing, field.name) for field in fields(thing))
        return type(thing).__qualname__ + _describe(values)
    raise LookupError


@cache
def _sources() -> str:
    paths = sorted(PACKAGE.rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()

"""A step of this package as text, from which another process can make it again."""

import json
from dataclasses import fields, is_dataclass
from functools import lru_cache
from pkgutil import resolve_name
from types import FunctionType
from typing import Any

from ..naming import PACKAGE


def written(step: object) -> str:
    """For a step that `plan.name_of` can name."""
    return json.dumps(step, default=_as_entry)


@lru_cache(maxsize=256)
def read(text: str) -> Any:
    return json.loads(text, object_hook=_from_entry)


def _as_entry(thing: Any) -> dict:
    code = thing if isinstance(thing, FunctionType) else type(thing)
    values = [getattr(thing, f.name) for f in fields(thing)] if is_dataclass(thing) else None
    return {"name": f"{code.__module__}:{code.__qualname__}", "fields": values}


def _from_entry(entry: dict) -> Any:
    code = resolve_name(entry["name"]) if entry["name"].startswith(f"{PACKAGE.name}.") else None
    if isinstance(code, FunctionType):
        return code
    if not isinstance(code, type) or not is_dataclass(code):
        raise ValueError(f"{entry['name']} is not a step of torchbss")
    return code(*entry["fields"])

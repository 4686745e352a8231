"""Nested arguments and results as an outline and the parts that fill it.

Dynamo can trace both directions, and an outline is a constant to it.
"""

from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from torch import Tensor, nn

# A form alone, ("constant", value), or a form with its parts' names and their outlines.
Outline = tuple
FORMS = "tensor", "number", "module", "class"


def taken_apart(
    tree: Any, fixed: Callable[[float], Any] = float, without: str = ""
) -> tuple[Outline, dict[str, dict[str, Any]]]:
    """The outline, and the parts of each of the `FORMS` by their paths, such as ".1.pending".

    Floats pass through `fixed`, and a field called `without` becomes None.
    """
    found: dict[str, dict] = {form: {} for form in FORMS}

    def visit(value: Any, path: str) -> Outline:
        form, parts = _form_of(value)
        if form in found:
            found[form][path] = value
            return (form,)
        if form == "constant":
            return form, fixed(value) if isinstance(value, float) else value
        inner = [visit(None if k == without else v, f"{path}.{k}") for k, v in parts.items()]
        found["class"][path] = type(value)
        return form, tuple(parts), tuple(inner)

    return visit(tree, ""), found


def _form_of(value: Any) -> tuple[str, dict]:
    if isinstance(value, (Tensor, nn.Module)):
        return "tensor" if isinstance(value, Tensor) else "module", {}
    if isinstance(value, (int, float)):
        return "constant" if isinstance(value, (bool, float)) else "number", {}
    if isinstance(value, dict):
        return "dict", value
    if value is None or isinstance(value, (str, torch.dtype)):
        return "constant", {}
    if type(value) in (tuple, list):
        return "sequence", dict(enumerate(value))
    if isinstance(value, tuple):
        return "fields", {name: getattr(value, name) for name in cast(Any, value)._fields}
    if hasattr(value, "__match_args__"):  # a data class or a cue
        return "object", {name: getattr(value, name) for name in value.__match_args__}
    raise TypeError(f"a call that is compiled whole cannot take or give a {type(value).__name__}")


def assembled(outline: Outline, *parts: Iterable) -> Any:
    """The inverse of `taken_apart`, given the parts of each of the `FORMS`."""
    sources = {form: iter(each) for form, each in zip(FORMS, parts, strict=True)}

    def visit(outline: Outline) -> Any:
        form = outline[0]
        if len(outline) < 3:
            return outline[1] if form == "constant" else next(sources[form])
        inner, kind = [visit(part) for part in outline[2]], next(sources["class"])
        if form in ("fields", "sequence"):
            return kind(*inner) if form == "fields" else kind(inner)
        if form == "dict":
            return dict(zip(outline[1], inner, strict=True))
        made = object.__new__(kind)  # Its parts have been checked.
        for name, part in zip(outline[1], inner, strict=True):
            object.__setattr__(made, name, part)
        return made

    return visit(outline)

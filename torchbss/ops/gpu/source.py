"""Triton kernels whose source is written at run time."""

import linecache
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import triton
import triton.language as tl


def jit_source(source: str, function: str, general: Sequence[str], **modules: ModuleType) -> Any:
    """One compiled kernel serves all values of the `general` arguments."""
    # Triton reads a kernel's source back through `inspect`.
    name, scope = f"<torchbss {hash(source)}>", {"__name__": __name__, "tl": tl, **modules}
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    exec(compile(source, name, "exec"), scope)
    return triton.jit(scope[function], do_not_specialize=general)

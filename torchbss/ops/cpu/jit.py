"""The ways in which a function here is compiled.

Kernels spell their work out as loops. Assigning one array to another costs seconds to compile.
"""

import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from llvmlite import ir
from numba import njit
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

from .simd import FLAGS, LANES

_HERE = Path(__file__).parent
_FILES = *sorted(_HERE.glob("*.py")), _HERE.parent / "plain.py", _HERE.parents[1] / "linalg.py"
_SOURCES = zlib.crc32(b"".join(map(Path.read_bytes, _FILES)))


class _Unbuilt(JITCodeLibrary):
    """Code that only ever runs inside a kernel, which is where it is optimised and built."""

    def add_ir_module(self, module: ir.Module) -> None:
        for function in module.functions:
            if not function.is_declaration and "alwaysinline" not in function.attributes:
                function.attributes.add("noinline")
        super().add_ir_module(module)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_specific(self) -> None:
        self._finalized = True
        self._get_module_for_linking()  # a copy, which Numba keeps for the callers
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = "available_externally"
        super()._finalize_specific()


class _TaskCompiler(Compiler):
    def __init__(self, typing: Any, target: Any, _: None, *others: Any) -> None:
        super().__init__(typing, target, _Unbuilt(target.codegen(), "task"), *others)


inline = njit(inline="always")
_part = partial(
    njit,
    fastmath=set(FLAGS),
    error_model="numpy",
    no_cpython_wrapper=True,
    no_cfunc_wrapper=True,
    pipeline_class=_TaskCompiler,
)
task = _part(forceinline=True)
routine = _part(forceinline=False)  # never inlined, for what a kernel calls from many places


def kernel(function: Callable) -> Any:
    """An entry point from Python, cached on disk.

    Numba notices a change only in the function's own file, so the name carries all the others.
    """
    function.__qualname__ += f"_{LANES}_{_SOURCES:08x}"
    compiled = njit(nogil=True, no_cfunc_wrapper=True)(function)
    with suppress(RuntimeError):  # no writable folder for the cache, as in a read-only container
        compiled._cache = FunctionCache(function)
        compiled._cache._cache_file.__class__ = _Checked
        compiled._cache._guard_against_spurious_io_errors = lambda: suppress(OSError)
    return compiled


class _Checked(IndexDataCacheFile):
    """Numba's files with a checksum. What is damaged or cannot be read counts as missing."""

    def _load_index(self) -> dict:
        try:
            return super()._load_index()
        except Exception:  # Unpickling can raise anything.
            return {}

    def save(self, key: object, data: object) -> None:
        content = self._dump(data)
        super().save(key, (zlib.crc32(content), content))

    def load(self, key: object) -> object:
        with suppress(Exception):
            checksum, content = super().load(key)
            return pickle.loads(content) if checksum == zlib.crc32(content) else None
        return None

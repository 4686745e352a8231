"""From LLVM's text form to a function in memory, and a cache on disk for what was compiled."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from llvmlite import binding
from numba.core.compiler_lock import global_compiler_lock

_engines: list[binding.ExecutionEngine] = []  # A function lives as long as its engine.


@global_compiler_lock  # LLVM's shared context is not safe under threads.
def compiled(text: str) -> bytes:
    module = binding.parse_assembly(text)
    module.verify()
    target, passes = _machine(), binding.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    options = binding.create_pipeline_tuning_options()
    passes.run(module, binding.create_pass_builder(target, options))
    return target.emit_object(module)


@global_compiler_lock
def loaded(code: bytes, name: str) -> int:
    """The address of the function `name` in compiled code."""
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine())
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    return engine.get_function_address(name)


def cached(name: str | None, build: Callable[[], bytes]) -> bytes:
    """What was built under this name on such a processor. Without a name nothing is kept.

    An entry starts with the hash of its content, so a damaged one is built again.
    """
    if name is None:
        return build()
    path = _folder() / _hash(repr((name, _host(), binding.llvm_version_info)).encode()).hex()
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == _hash(stored[32:]):
            return stored[32:]
    built = build()
    with suppress(OSError):  # no writable folder, as in a read-only container
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_hash(built) + built)
    return built


def _machine() -> binding.TargetMachine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(*_host(), opt=2, jit=True)


def _host() -> tuple[str, str]:
    return binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()


def _folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("NUMBA_CACHE_DIR") or home, "torchbss")


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()

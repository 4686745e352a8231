"""The choice of what runs the kernels."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module

import torch
from torch import Tensor

from .._util.checks import check_choice
from .._util.eager import in_forward_mode, real_builtins

BACKENDS = ("auto", "torch", "numba", "triton")
KERNEL_MICS = range(2, 33)
TRACED_MICS = 16  # A traced kernel unrolls its matrices.

_chosen = "auto"
_numba_works: dict[bool, bool] = {}  # by `traced`


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Use one backend throughout the process; `torch` is the plain definition."""
    global _chosen
    before, _chosen = _chosen, check_choice(name, "backend", BACKENDS)
    try:
        yield
    finally:
        _chosen = before


def chosen_backend() -> str:
    return _chosen


def backend_for(device: torch.device, dtype: torch.dtype, mics: int, traced: bool = False) -> str:
    """What runs passes or `traced` steps on such spectra: `numba`, `triton` or `torch`."""
    if dtype != torch.complex64 or mics not in KERNEL_MICS or (traced and mics > TRACED_MICS):
        return "torch"
    if in_forward_mode():
        return "torch"
    if _chosen != "auto":
        return _chosen
    if device.type == "cuda" and _triton_runs_on(device):
        return "triton"
    return "numba" if device.type == "cpu" and _numba_runs(traced) else "torch"


def for_loops(like: Tensor) -> str:
    """What runs a kernel that loops over all its axes, and so takes any size."""
    is_usual = _chosen == "auto" and like.is_cpu and not in_forward_mode()
    if is_usual and _numba_works.get(True):  # sooner
        return "numba"
    return backend_for(like.device, torch.complex64, KERNEL_MICS[0], traced=True)


def _numba_runs(traced: bool) -> bool:
    """Passes need all of Numba, and `traced` steps only its LLVM, which starts sooner."""
    if traced not in _numba_works and all(_numba_works.values()):  # One failure settles both.
        try:
            with real_builtins():
                probe = import_module(".cpu.probe", __package__)
                (probe.try_llvm if traced else probe.try_numba)()
            _numba_works[traced] = True
        except Exception as error:
            _numba_works[traced] = False
            _warn_of("Numba", error)
    return _numba_works.get(traced, False)


# `torch.compiler.assume_constant_result`, without its second of imports.
vars(_numba_runs)["_dynamo_marked_constant"] = True


@cache
def _triton_runs_on(device: torch.device) -> bool:
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    try:  # Starting the driver builds a C extension, so it needs a compiler and Python's headers.
        import_module("triton").runtime.driver.active.get_current_target()
    except Exception as error:
        _warn_of("Triton", error)
        return False
    return True


def _warn_of(compiler: str, error: Exception) -> None:
    warnings.warn(f"{compiler} cannot start, so torchbss uses plain torch: {error}", stacklevel=1)

"""torch's own OpenMP threads, for compiled code to borrow.

Numba's `prange` may start a second pool that competes with torch's for the cores, and its
threading layers abort either in forked processes or under concurrent callers. Borrowing torch's
pool avoids all three and obeys `torch.set_num_threads`.
"""

import ctypes
from typing import Any

import torch
from llvmlite import binding

_TORCH = ctypes.CDLL(torch._C.__file__)

Work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def _link() -> bool:
    """Make the OpenMP entry points that torch uses known to LLVM; say whether it has them."""
    found = True
    for name in ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads", "sched_yield"):
        address = ctypes.cast(getattr(_TORCH, name, 0), ctypes.c_void_p).value
        binding.add_symbol(f"torchbss_{name}", address or 1)  # with one thread it is never called
        found = found and address is not None
    return found


_HAS_OPENMP = _link()


def count() -> int:
    """The threads to use now: one where torch was built without a GNU-compatible OpenMP."""
    return torch.get_num_threads() if _HAS_OPENMP else 1


def together(work: Any, job: ctypes.Array, tasks: int) -> None:
    """Call the compiled `Work` on every thread, for them to share out a job among themselves."""
    if tasks > 1 and count() > 1:
        _TORCH.GOMP_parallel(work, job, count(), 0)
    else:
        work(job)

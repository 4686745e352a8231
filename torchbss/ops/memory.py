"""Large buffers. On a CPU, touching fresh memory page by page costs more than a pass over it."""

import ctypes
import mmap
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

HUGE_PAGE = 2 << 20
ALWAYS_FRESH = 32 << 20  # The C library reuses the memory of smaller buffers.

_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)  # on Linux
_LIBC = ctypes.CDLL(None) if _ADVICE else None


def keep_freed_memory() -> None:
    """Have glibc keep up to 64 MB that was freed, as it does once it has seen a large buffer go.

    Until then it hands a call's memory back to the system, and the next call faults it in again.
    """
    np.empty(ALWAYS_FRESH - HUGE_PAGE // 2, np.uint8)


def empty(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, order: Sequence[int] = ()
) -> Tensor:
    """Like `torch.empty`, with its axes in this `order` in memory. It asks for huge pages."""
    if order:
        buffer = torch.empty_permuted(shape, [*order], dtype=dtype, device=device)
    else:
        buffer = torch.empty(shape, dtype=dtype, device=device)
    if _LIBC and type(buffer) is Tensor and buffer.is_cpu and buffer.nbytes >= ALWAYS_FRESH:
        start = buffer.data_ptr() + -buffer.data_ptr() % HUGE_PAGE
        size = buffer.data_ptr() + buffer.nbytes - start
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size - size % HUGE_PAGE), _ADVICE)
    return buffer

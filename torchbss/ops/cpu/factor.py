"""`linalg.cholesky` in Numba, one matrix at a time."""

import numpy as np
from numpy.typing import NDArray

from .jit import kernel, task
from .threads import parallel_for

SHARED = 20_000  # products, from which more threads save more than they cost


@kernel
def cholesky(threads: int, floor: NDArray, C: NDArray, L: NDArray, D: NDArray) -> None:
    threads = threads if C.size * C.shape[1] > SHARED else 1
    parallel_for(threads, len(C), _cholesky, (floor, C, L, D))


@task
def _cholesky(n: int, floor: NDArray, C: NDArray, L: NDArray, D: NDArray) -> None:
    """Row k of [Lᴴ, D] is that of [C, I] less its share of each earlier row."""
    size = floor.shape[1]
    for k in range(size):
        for j in range(size):
            L[n, j, k], D[n, k, j] = np.conj(C[n, k, j]) if j >= k else 0, j == k
        for m in range(k):
            share = L[n, k, m]
            for j in range(k, size):
                L[n, j, k] -= np.conj(share) * L[n, j, m]
            for j in range(m + 1):
                D[n, k, j] -= share * D[n, m, j]
        pivot = L[n, k, k].real
        scale = 1 / np.sqrt(pivot) if pivot > max(floor[n, k], 0.0) else 0.0
        for j in range(size):
            L[n, j, k] *= scale
            D[n, k, j] *= scale

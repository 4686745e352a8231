"""Small runs that raise where the kernels cannot be built.

They use no tensors, since the caller may be tracing.
"""

import numpy as np

from . import kernels, machine, openmp
from .simd import FRAMES, LANES


def try_numba() -> None:
    """Sum a covariance. Every batch separator needs that kernel, so nothing more is compiled."""
    Z = np.zeros((1, 1, 1, 1, 2, FRAMES, LANES), np.float32)
    lengths, out = np.ones(1, np.int64), np.zeros((1, 1, 1, 1), np.complex128)
    kernels.correlate(1, lengths, Z, Z, True, out)


def try_llvm() -> None:
    """Compile, load and call an empty function."""
    code = machine.compiled("define void @probe(ptr %job) {\n  ret void\n}")
    openmp.Work(machine.loaded(code, "probe"))(None)

"""Whole OGIVE iterations in one call. As torch ops, their small part adds half the time again."""

import numpy as np

from .jit import kernel, task
from .layout import Array, aligned
from .power_law import power_law_moment


@kernel
def steps(
    threads: int, spans: Array, rates: Array,
    W: Array, q: Array, delta: Array, basis: Array, coeffs: Array, Z: Array,
) -> None:  # fmt: skip
    """Updates W and q in place, and leaves the last gradient in delta. q and basis may be empty."""
    mics = W.shape[3]
    A, rows, gradient = basis.reshape(-1, mics, mics), W.reshape(-1, mics), delta.reshape(-1, mics)
    v = aligned(rows.shape, np.complex64) if basis.size else rows
    for lr in rates:
        _times(rows, A, v)
        power_law_moment(threads, spans, v.reshape(W.shape), coeffs, Z, delta)
        _to_gradient(gradient, v)
        _times_adjoint(gradient, A)
        _descend(W.ravel(), q.ravel(), delta.ravel(), lr)


@task
def _times(rows: Array, A: Array, out: Array) -> None:
    for f in range(len(A)):
        for j in range(rows.shape[1]):
            total = np.complex64(0)
            for i in range(j, rows.shape[1]):
                total += rows[f, i] * A[f, i, j]
            out[f, j] = total


@task
def _times_adjoint(rows: Array, A: Array) -> None:
    """In place, last entry first, which is safe since A is lower triangular."""
    for f in range(len(A)):
        for i in range(rows.shape[1] - 1, -1, -1):
            total = np.complex64(0)
            for j in range(i + 1):
                total += rows[f, j] * np.conj(A[f, i, j])
            rows[f, i] = total


@task
def _to_gradient(moment: Array, v: Array) -> None:
    """`separators.ogive.gradient` in place, on (bin, mic)."""
    for f in range(len(v)):
        weighted = plain = np.float32(1e-20)
        for m in range(v.shape[1]):
            weighted += (moment[f, m] * np.conj(v[f, m])).real
            plain += (v[f, m] * np.conj(v[f, m])).real
        for m in range(v.shape[1]):
            re = moment[f, m].real / weighted - v[f, m].real / plain
            moment[f, m] = complex(re, moment[f, m].imag / weighted - v[f, m].imag / plain)


@task
def _descend(w: Array, q: Array, d: Array, lr: float) -> None:
    """`rules.AdaGrad`, or `rules.Gradient` if q is empty."""
    for n in range(len(w)):
        rate = lr
        if len(q):
            q[n] += d[n].real ** 2 + d[n].imag ** 2
            rate /= np.sqrt(q[n])
        w[n] -= complex(rate * d[n].real, rate * d[n].imag)

"""Small matrices, batched over (batch, freq)."""

import torch
from torch import Tensor

TINY = 1e-12  # keeps quotients of normalised quantities, and their gradients, finite
LOADING = 1e-6  # against rounding, relative to a matrix's diagonal
ELIMINATED = 16  # rows; with more, a CPU's own solver is several times faster
SQUARINGS, STEPS = 3, 8  # of inverse iteration, which make 64 plain steps


def abs2(z: Tensor) -> Tensor:
    """|z|², with a finite gradient at zero."""
    return (z * z.conj()).real


def dot(a: Tensor, b: Tensor) -> Tensor:
    """a bᴴ for each pair of rows, keeping the summed axis."""
    return (a * b.conj()).sum(-1, keepdim=True)


def norm2(rows: Tensor) -> Tensor:
    """The squared norm of each row, keeping the summed axis."""
    return dot(rows, rows).real


def unit(rows: Tensor) -> Tensor:
    """Rows scaled to a norm of one. Zero rows stay zero."""
    return rows * inverse_root(norm2(rows))


def diagonal(matrices: Tensor) -> Tensor:
    """The real part of the diagonal."""
    return matrices.diagonal(dim1=-2, dim2=-1).real


def identity_like(matrices: Tensor) -> Tensor:
    return matrices.new_ones(matrices.shape[-1]).diag_embed()


def off_diagonal(matrices: Tensor) -> Tensor:
    return matrices * (1 - identity_like(matrices))


def precise(z: Tensor) -> Tensor:
    """A complex tensor in double precision, on every device that has it."""
    return z if z.device.type == "mps" else z.to(torch.complex128)


def inverse_root(value: Tensor, floor: Tensor | float = 0.0) -> Tensor:
    """value^-½ above the floor, and zero, with a zero gradient, elsewhere."""
    return torch.where(value > floor, value, torch.inf).rsqrt()


def inverse(value: Tensor) -> Tensor:
    """Likewise 1 / value, where it is positive."""
    return torch.where(value > 0, value, torch.inf).reciprocal()


def ramp(value: Tensor, first: float, full: float) -> Tensor:
    """From zero at `first` to one at `full` in a straight line, and constant beyond them."""
    return ((value - first) / (full - first)).clamp(0, 1)


def cholesky(C: Tensor, floor: Tensor) -> tuple[Tensor, Tensor]:
    """Factor semidefinite matrices C, (..., n, n), skipping what is numerically absent.

    Returns lower triangular L and D with L Lᴴ = C and D C Dᴴ = I, except that where pivot k is at
    most floor[..., k], column k of L and row k of D are zero.
    """
    size = C.shape[-1]
    rest, rows = torch.cat([C, identity_like(C).expand_as(C)], -1), []
    for k in range(size):  # Gaussian elimination turns [C, I] into [Lᴴ, D].
        pivot = rest[..., 0, k].real
        rows.append(rest[..., 0, :] * inverse_root(pivot, floor[..., k])[..., None])
        rest = rest[..., 1:, :] - rows[k][..., k + 1 : size, None].conj() * rows[k][..., None, :]
    upper, D = torch.stack(rows, -2).chunk(2, -1)
    return upper.triu().mH, D


def whitening(C: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """`cholesky`, skipping only what rounding to this precision may have made."""
    return cholesky(C, 4 * torch.finfo(dtype).eps * diagonal(C.detach()))


def solve_positive(A: Tensor, B: Tensor) -> Tensor:
    """A⁻¹ B for positive definite A, by elimination."""
    if isinstance(A, Tensor) and A.is_cpu and A.shape[-1] > ELIMINATED:
        return torch.linalg.solve_ex(A, B)[0]
    pivot = 1 / A[..., :1, :1].real
    first = B[..., :1, :] * pivot
    if A.shape[-1] == 1:
        return first
    column = A[..., 1:, :1]
    row = column.mH * pivot
    rest = solve_positive(A[..., 1:, 1:] - column * row, B[..., 1:, :] - column * first)
    return torch.cat([first - row @ rest, rest], -2)


def pack_hermitian(H: Tensor) -> Tensor:
    """Hermitian matrices as real ones: real parts up to the diagonal, imaginary parts above it."""
    return H.real.tril() + H.imag.triu(1)


def unfold(packed: Tensor) -> Tensor:
    """Hermitian matrices from their packed form, in which the passes give covariances."""
    above = packed.triu(1)
    return torch.complex(packed.tril() + packed.tril(-1).mT, above - above.mT)


def orthonormalise(rows: Tensor, floor: Tensor) -> Tensor:
    """Gram-Schmidt, which equals decorrelating by a Cholesky factor.

    Row k becomes zero if the squared norm left of it is at most floor[..., k, :].
    """
    done = []
    for limit in floor.split(1, -2):
        first, rows = rows[..., :1, :], rows[..., 1:, :]
        done.append(first * inverse_root(norm2(first), limit))
        rows = rows - dot(rows, done[-1]) * done[-1]
    return torch.cat(done, -2)

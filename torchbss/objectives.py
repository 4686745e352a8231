"""What a front end is trained on. Values and gradients are finite on padding and silence."""

import torch
from torch import Tensor
from torch.fft import rfft

from ._util.checks import Lengths, check_count, check_lengths, check_signal
from ._util.fft import irfft
from .linalg import unit
from .ops import valid

__all__ = ["best_sdr", "sdr"]

LIMIT = 1e-6  # SDR stays within ±60 dB.


def sdr(outputs: Tensor, references: Tensor, lengths: Lengths = None, taps: int = 512) -> Tensor:
    """SDR in dB of each output against each reference, (batch, output, reference).

    Both are (batch, source, sample). What a filter of `taps` makes of the reference counts as
    signal: 512 is BSS Eval's measure, and 1 is SI-SDR.
    """
    axes = "batch", "source", "sample"
    y = check_signal(outputs, "outputs", axes, complex_=False, may_be_empty=False)
    x = check_signal(references, "references", axes, complex_=False, may_be_empty=False)
    if x.shape[::2] != y.shape[::2]:
        raise ValueError(
            f"outputs {tuple(y.shape)} and references {tuple(x.shape)} differ in batch or length"
        )
    inside = valid(check_lengths(lengths, y, "sample"), y.shape[2])[:, None]
    size = 1 << (y.shape[2] + check_count(taps, "taps", least=1)).bit_length()
    Y, X = (rfft(unit(torch.where(inside, z, 0).double()), size) for z in (y, x))
    lags = torch.arange(taps, device=y.device)
    gram = irfft(X * X.conj(), size)[..., (lags[:, None] - lags).abs()]
    factor = torch.linalg.cholesky_ex(gram + LIMIT**2 * (lags[:, None] == lags))[0]
    cross = irfft(Y[:, None] * X[:, :, None].conj(), size)[..., :taps]
    signal = torch.linalg.solve_triangular(factor, cross.mT, upper=False).square().sum(2).mT
    return (10 * ((signal + LIMIT) / ((1 - signal).clamp_min(0) + LIMIT)).log10()).to(y.dtype)


def best_sdr(
    outputs: Tensor, references: Tensor, lengths: Lengths = None, taps: int = 512
) -> Tensor:
    """The mean `sdr` of each item, (batch,), with a different output for each reference.

    Outputs are taken in their best order. One output alone is held to the first reference.
    """
    scores = sdr(outputs, references[:, :1] if outputs.shape[1] == 1 else references, lengths, taps)
    if scores.shape[1] == 1:
        return scores[:, 0, 0]
    return torch.stack([item[best_pairs(item)].mean() for item in scores])


def best_pairs(scores: Tensor) -> tuple[list[int], list[int]]:
    """Rows in order, and a different column for each, whose scores have the largest sum."""
    from scipy.optimize import linear_sum_assignment

    rows, columns = linear_sum_assignment(scores.nan_to_num().numpy(force=True), maximize=True)
    return rows.tolist(), columns.tolist()

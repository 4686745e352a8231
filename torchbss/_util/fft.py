"""An inverse real transform that means the same on every device."""

import torch
from torch import Tensor

from .constants import kept
from .eager import tracing


def irfft(spectra: Tensor, size: int | None = None) -> Tensor:
    """`torch.fft.irfft` of the last axis, ignoring the imaginary parts at 0 and at half the rate.

    A CPU does so by itself. cuFFT's result is undefined unless they are zero.
    """
    if tracing() or not spectra.is_cpu:  # A traced program may be moved to a GPU.
        parts, bins = torch.view_as_real(spectra.resolve_conj()), spectra.shape[-1]
        last = bins - 1 if size is None else 0 if size % 2 else size // 2
        mask = _mask(bins, last, parts.dtype, parts.device)
        spectra = torch.view_as_complex(parts * mask)
    return torch.fft.irfft(spectra, size)


@kept
def _mask(bins: int, last: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """(bins, 2): ones, but for the imaginary parts of bins 0 and `last`."""
    mask = torch.ones(bins, 2, dtype=dtype, device=device)
    mask[: last + 1 : max(last, 1), 1].zero_()
    return mask

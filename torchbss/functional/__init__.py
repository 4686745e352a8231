"""The field's operations on plain tensors. Each is batched, and differentiable in every tensor.

Spectra X are complex, (batch, freq, mic, frame), and `lengths` counts each item's valid frames.
Filters W are rows, (batch, freq, source, mic): the output is W @ X, so a row is a paper's wᴴ.
"""

from .beamformers import gev, mvdr, wpd
from .clustering import cacgmm
from .dereverberation import wpe
from .filters import Filters, apply_filters, covariance, projection_back, stack_frames
from .updates import ip2_update, ip_update, iss_update

__all__ = [
    "Filters",
    "apply_filters",
    "cacgmm",
    "covariance",
    "gev",
    "ip2_update",
    "ip_update",
    "iss_update",
    "mvdr",
    "projection_back",
    "stack_frames",
    "wpd",
    "wpe",
]

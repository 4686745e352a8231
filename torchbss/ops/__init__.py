"""The few passes over the big tensor, and the choice of what runs them."""

from torch import Tensor

from .backends import KERNEL_MICS, backend, backend_for, chosen_backend
from .frames import Frames, cleared, counted, valid
from .fusion import fused
from .library import Launcher
from .memory import empty
from .plain import power_law

__all__ = ["Frames", "backend", "backend_for", "chosen_backend", "cleared", "empty", "fused"]
__all__ += ["lay_out", "power_law", "valid"]


def lay_out(X: Tensor, lengths: Tensor) -> Frames:
    """Copy spectra (batch, freq, mic, frame) to the layout that their backend reads fastest."""
    _, bins, mics, frames = X.shape
    name = backend_for(X.device, X.dtype, min(mics, KERNEL_MICS[-1]))
    if name == "triton" and mics not in KERNEL_MICS:  # Registers run out.
        name = "torch"
    own, inverse_length = counted(lengths, X.dtype)
    launcher = Launcher(own, bins, frames, name)
    return Frames(X, lengths, inverse_length, launcher, mics).holding(X)

"""Signals, priors and comparisons that several test files use."""

from importlib.util import find_spec

import pytest
import torch
from torch import nn

from torchbss import NGIVA, OGIVE

SEPARATORS = [OGIVE, NGIVA]
GPU = torch.cuda.is_available()
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")
BACKENDS = ["numba", pytest.param("triton", marks=needs_triton)]


def device_for(backend):
    return "cuda" if backend == "triton" and GPU else "cpu"


def mixture(batch=2, bins=9, mics=3, frames=60, dtype=torch.complex128):
    """Sources with their own loudness over time, mixed so that the first is roughly in front."""
    sources = torch.randn(batch, bins, mics, frames, dtype=dtype)
    sources *= 0.2 + torch.rand(batch, 1, mics, frames) ** 3
    mixing = torch.randn(batch, bins, mics, mics, dtype=dtype)
    mixing[..., 0] = 2 + 0.3 * mixing[..., 0]
    return mixing @ sources * (0.3 + torch.rand(batch, bins, 1, 1))


def assert_close(actual, expected, tolerance):
    """The error's norm is small beside the expected norm. NaN never passes."""
    actual, expected = (torch.as_tensor(t).detach().cpu() for t in (actual, expected))
    assert actual.shape == expected.shape
    error, size = (torch.linalg.vector_norm(t.cdouble()) for t in (actual - expected, expected))
    assert error <= tolerance * size, f"relative error {error / size:.2e}"


def gradient(function, x):
    """The output, and the gradient of its distance to a fixed pattern."""
    x = x.detach().clone().requires_grad_()
    y = function(x)
    pattern = torch.arange(y.shape[-1], device=y.device).cos()
    (y.real * pattern).nan_to_num().sum().backward()
    return y.detach(), x.grad


class Smoothed(nn.Module):
    """A user's prior with a weight per bin, a parameter, and a look at the whole recording."""

    def __init__(self):
        super().__init__()
        self.blend = nn.Parameter(torch.tensor(0.3))

    def forward(self, power):
        variance = self.blend * power + (1 - self.blend) * power.mean(1, keepdim=True)
        return 1 / (variance + 0.1 * power.mean((1, 3), keepdim=True) + 1e-6)


class Pooled(nn.Module):
    pooled = True

    def forward(self, power):
        assert power.shape[1] == 1
        return (1 + power).rsqrt()

"""Signals, priors and comparisons that several test files use."""

import os
import subprocess
import sys
from importlib.util import find_spec
from itertools import permutations
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

from torchbss import FIVE, NGIVA, OGIVE, AuxIVA, OnlineAuxIVA, OnlineNGIVA
from torchbss.app.cli import main
from torchbss.priors import Neural

STEPPING = [OGIVE, NGIVA]  # those with a step size
SEPARATORS = [*STEPPING, FIVE, AuxIVA]
ONLINE = [OnlineAuxIVA, OnlineNGIVA]
GPU = torch.cuda.is_available()
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")
# Recomputing iterations doubles a test's time, and `test_learning` shows that it changes nothing.
without_recomputing = mock.patch("torchbss.separators.loop.SEGMENT", 1000)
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


def talkers(seconds, mics=2, count=2, rate=8000, seed=0):
    """Images (source, mic, sample) of noises that come and go like syllables, by short echoes."""
    generator, samples = torch.Generator().manual_seed(seed), seconds * rate
    syllables = torch.rand(1, count, 3 * seconds + 1, generator=generator) ** 4
    loudness = nn.functional.interpolate(syllables, samples, mode="linear")[0]
    sources = torch.randn(count, samples, generator=generator) * loudness
    responses = 0.05 * torch.randn(count, mics, 16, generator=generator)
    for source in range(count):  # The first is in front.
        for mic in range(mics):
            responses[source, mic, (2 * source * mic) % 16] += 1
    spectra = torch.fft.rfft(sources)[:, None] * torch.fft.rfft(responses, samples)
    return 0.1 * torch.fft.irfft(spectra, samples)


def separation(outputs, images, start=0, end=None, mic=0):
    """The worst source's ratio of signal to error in dB, in the outputs' best order."""
    outputs, wanted = outputs[:, start:end], images[: len(outputs), mic, start:end]
    orders = permutations(range(len(outputs)))
    errors = torch.stack([(outputs[list(order)] - wanted).square().sum(1) for order in orders])
    return float(10 * (wanted.square().sum(1) / errors).amin(1).max().log10())


def streamed(stream, wave, size=None, cue=None, state=None):
    """All the output for a wave, given in chunks of one size or of a list of sizes."""
    outputs = []
    for chunk in wave.split(size or wave.shape[2], 2):
        y, state = stream(chunk, state, cue)
        outputs.append(y)
    return torch.cat([*outputs, stream.flush(state)], 2)


def with_step(kind, size):
    """The keyword for a step size, if the separator has one."""
    return {"step_size": size} if kind in STEPPING else {}


def trained_prior(channels=4, layers=2):
    """A `Neural` prior that does something."""
    prior = Neural(channels, layers)
    nn.init.normal_(prior.out_of_bands.weight, std=0.3)
    return prior


class TinyRecogniser(nn.Module):
    tokens = "_ abcdefghijklmnopqrstuvwxyz'"

    def __init__(self, seed=0):
        super().__init__()
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            self.layers = nn.Sequential(nn.Conv1d(1, 16, 160, 160), nn.Tanh(), nn.Conv1d(16, 29, 1))

    def forward(self, wave, lengths):
        return self.layers(30 * wave[:, None]).mT, lengths // 160


def run(capsys, *arguments):
    """The command's exit status, and all that it printed."""
    status = main([*map(str, arguments)])
    printed = capsys.readouterr()
    return status, printed.out + printed.err


def command(*arguments, **options):
    """The command as a process of its own, which can import this file."""
    paths = os.pathsep.join(map(str, Path(__file__).parents[:2]))
    environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    line = [sys.executable, "-m", "torchbss", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(line, env=environment, **pipes, **options)


def humming():
    """Spectra whose first bin is too predictable to dereverberate in single precision."""
    X = mixture(2, 5, 2, 60).cfloat()
    X[:, 0] += 1e4 * torch.exp(0.3j * torch.arange(60))
    return X

"""The inverse real transform, as a GPU or a traced program runs it."""

from pathlib import Path

import pytest
import torch
from common import assert_close
from torch import nn
from torch.autograd import gradcheck

import torchbss
from torchbss._util import fft
from torchbss.stages import fourier

IRFFT = torch.fft.irfft


@pytest.fixture
def _like_cufft(monkeypatch):
    """The branch for a GPU, and a transform that accepts only what cuFFT defines."""

    def strict(spectra, size=None):
        wave = IRFFT(spectra, size)
        given = spectra[..., : wave.shape[-1] // 2 + 1].detach()
        assert_close(torch.fft.rfft(wave)[..., : given.shape[-1]], given, 1e-12)
        return wave

    monkeypatch.setattr(fft, "tracing", lambda: True)
    monkeypatch.setattr(torch.fft, "irfft", strict)


@pytest.mark.usefixtures("_like_cufft")
@pytest.mark.parametrize("size", [None, 1, 2, 4, 7, 8, 9, 20])
def test_the_outer_bins_are_made_real_in_a_copy(size):
    X = torch.randn(5, 3, dtype=torch.cdouble)
    for spectra in (X.mT, X.mH, X[0, 0].expand(2, 5)):
        before = spectra.clone()
        assert_close(fft.irfft(spectra, size), IRFFT(before, size), 1e-12)
        assert torch.equal(spectra, before)


@pytest.mark.usefixtures("_like_cufft")
def test_the_adjoints_stay_exact():
    window, wave = torch.rand(8).double(), torch.randn(1, 2, 16).double().requires_grad_()
    Y = torch.randn(1, 5, 2, 3, dtype=torch.cdouble, requires_grad=True)
    assert gradcheck(lambda wave: fourier.analyse(wave, window, 4), wave)
    assert gradcheck(lambda Y: fourier.synthesise(Y, window, 4), Y)
    assert gradcheck(fft.irfft, Y)


def test_an_exported_program_clears_them_too():
    class Inverse(nn.Module):
        def forward(self, Y):
            return fft.irfft(Y.mT)

    Y = torch.randn(5, 3, dtype=torch.cfloat)
    program = torch.export.export(Inverse(), (Y,))
    assert "view_as_real" in str(program.graph)
    assert_close(program.module()(Y), IRFFT(Y.mT), 1e-6)


def test_nothing_else_calls_the_transform_of_torch():
    for path in set(Path(torchbss.__file__).parent.rglob("*.py")) - {Path(fft.__file__)}:
        text = path.read_text()
        assert "fft.irfft" not in text, path
        assert "irfft(" not in text or "_util.fft import irfft" in text, path

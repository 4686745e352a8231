"""Outputs that hold one talker below some frequency and another above it."""

import pytest
import torch
from common import assert_close, gradient

from torchbss import AuxIVA, ops
from torchbss.separators import auxiva
from torchbss.separators.alignment import aligned


def white_talkers(batch, bins, sources, frames=200):
    S = torch.randn(batch, bins, sources, frames, dtype=torch.cfloat)
    S *= torch.rand(batch, 1, sources, frames) ** 3
    return S / S.abs().square().mean(3, keepdim=True).sqrt()


@pytest.mark.parametrize("bins", [33, 257])
def test_each_item_has_its_own_seam_mended(bins):
    frames = ops.lay_out(white_talkers(4, bins, 3), torch.tensor([200, 120, 200, 0]))
    right = torch.eye(3, dtype=torch.cfloat).repeat(4, bins, 1, 1)
    W = right.clone()
    W[0, :8], W[1, -9:] = right[0, 0, [1, 0, 2]], right[0, 0, [2, 1, 0]]
    assert torch.equal(aligned(W, frames, torch.ones(4, bins, 1, 1)), right)


def test_a_talker_is_never_swapped_with_an_empty_output():
    S = white_talkers(1, 16, 2)
    S[:, 8:, 0], S[:, :, 1] = S[:, :8, 0].abs() < 0.02, 0  # The two halves take turns.
    W = torch.tensor([[1, 0], [0, 0j]]).repeat(1, 16, 1, 1)
    assert torch.equal(aligned(W, ops.lay_out(S, torch.tensor([200])), torch.ones(1, 16, 1, 1)), W)


def test_auxiva_keeps_whole_the_talkers_that_its_prior_would_split(monkeypatch):
    # Each talker's lowest bins are loud when the other's highest are.
    angle = torch.linspace(0, torch.pi, 32)[:, None, None] + torch.tensor([[0], [torch.pi]])
    loudness = (angle.cos() * torch.randn(600) + 0.5 * angle.sin() * torch.randn(600)).exp()
    S = torch.randn(1, 32, 3, 600, dtype=torch.cdouble)
    S[:, :, :2] *= 10 * loudness
    mixing = torch.eye(3) + 0.2 * torch.randn(32, 3, 3, dtype=torch.cdouble)
    mixing[16:] = mixing[16:, [1, 0, 2]]  # So the start is split too.
    mixing[:, 0, :2] = mixing[:, 0, :2].sgn()
    X, images = mixing @ S, mixing[:, 0, :2, None] * S[:, :, :2]

    def error(Y):
        return min((order - images).norm() / images.norm() for order in (Y, Y.flip(2)))

    separator, direction = AuxIVA(12, n_src=2), 1e-6 * torch.randn_like(X)
    Y, grad = gradient(separator, X)
    assert error(Y) < 0.15
    change = (separator(X + direction) - separator(X - direction)).real * torch.arange(600).cos()
    assert_close((grad * direction.conj()).real.sum(), change.sum() / 2, 1e-3)
    monkeypatch.setattr(auxiva, "ALIGNED_AFTER", ())
    assert error(separator(X)) > 0.5

"""Time a training step against torchiva's T_ISS, and measure how its memory grows with iterations.

    python -m benchmarks.training [--device cuda] [--batch 4]

Both sides run iterative source steering with the same prior and iterations, forward and backward,
and get the gradient of the input and of the prior's weights. Needs torchiva.
"""

import argparse
from functools import partial

import torch
import torchiva
from torch import nn

from torchbss import FIVE, NGIVA, OGIVE, AuxIVA, priors

from .memory import peak_bytes
from .peers import Model
from .timing import median_seconds, start

BINS = 257


class Network(nn.Module):
    """A small prior of the kind that torchiva trains: bins are the channels of convolutions."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv1d(BINS, 64, 3, padding=1), nn.GLU(1), nn.Conv1d(32, BINS, 3, padding=1)
        )

    def forward(self, power):
        features = power.transpose(1, 2).flatten(0, 1).add(1).log()
        return self.layers(features).sigmoid().unflatten(0, (len(power), -1)).transpose(1, 2)


def spectra(batch, mics, frames, device):
    sources = torch.randn(batch, BINS, mics, frames, dtype=torch.cfloat, device=device)
    sources *= 0.1 + torch.rand(batch, 1, mics, frames, device=device) ** 2
    mixing = torch.randn(batch, BINS, mics, mics, dtype=torch.cfloat, device=device)
    return (mixing + 2 * torch.eye(mics, device=device)) @ sources


def step(module, X):
    X = X.detach().requires_grad_()
    torch.view_as_real(module(X)).square().mean().backward()
    assert X.grad.isfinite().all()


def speed(batch, frames, n_iter, device, rounds):
    print(f"\nBatch {batch}, {BINS} bins, {frames} frames, {n_iter} iterations; ms per utterance\n")
    print("| Prior | Mics | torchbss | T_ISS with use_dmc | Speed-up |\n|---|--:|--:|--:|--:|")
    network = Network().to(device)
    pairs = {
        "Laplace": (priors.Laplace(), torchiva.models.LaplaceModel()),
        "Network": (network, Model(network)),
    }
    for name, (ours, theirs) in pairs.items():
        for mics in (2, 4, 6):
            X = spectra(batch, mics, frames, device)
            jobs = [
                partial(step, AuxIVA(n_iter, update="iss", prior=ours), X),
                partial(
                    step,
                    torchiva.T_ISS(n_iter, model=theirs, use_dmc=True),
                    X.transpose(1, 2).contiguous(),
                ),
            ]
            own, peer = (1e3 * time / batch for time in median_seconds(jobs, device, rounds))
            print(f"| {name} | {mics} | {own:.0f} | {peer:.0f} | {peer / own:.1f}× |", flush=True)


def memory(frames, device):
    X = spectra(1, 6, frames, device)
    print(f"\nPeak tensor memory of a step on 6 mics, in sizes of X ({X.nbytes / 1e6:.1f} MB)\n")
    print("| | 10 iterations | 200 | Ratio |\n|---|--:|--:|--:|")
    modules = {
        "OGIVE, learned steps": partial(OGIVE, learn_steps=True),
        "NGIVA": NGIVA,
        "AuxIVA": AuxIVA,
        "FIVE": FIVE,
        "FIVE, Neural": partial(FIVE, prior=priors.Neural()),
    }
    for name, make in modules.items():
        few, many = (
            peak_bytes(partial(step, make(n).to(device), X), device) / X.nbytes for n in (10, 200)
        )
        print(f"| {name} | {few:.1f} | {many:.1f} | {many / few:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, nargs="*", default=[1, 4])
    parser.add_argument("--frames", type=int, default=1000)
    parser.add_argument("--iterations", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-memory", action="store_true")
    args = start(parser)
    for batch in args.batch:
        speed(batch, args.frames, args.iterations, args.device, args.rounds)
    if not args.no_memory:
        memory(args.frames, args.device)


if __name__ == "__main__":
    main()

"""Time the online separators against a loop over frames, and streams against real time.

    python -m benchmarks.stream_speed [--device cuda]

Needs torch and Numba, and Triton on a GPU.
"""

import argparse
import statistics
from functools import partial

import numpy as np
import torch

import torchbss
from torchbss import OnlineAuxIVA, OnlineNGIVA, StreamingFrontEnd

from .timing import describe, median_seconds, seconds

PLAIN_FRAMES = 40  # A loop costs the same for every frame, so these are enough to time it.


def _weights(y):
    return (y.real**2 + y.imag**2).sum(1, keepdim=True).add(1e-6).rsqrt()


def plain_ngiva(X, step_size=0.5, smoothing=0.5):
    """The paper's update and a projection back, with none of our guards or normalisation."""
    eye = torch.eye(X.shape[2], dtype=X.dtype, device=X.device)
    W, xi, off_diagonal, outputs = eye.expand(*X.shape[:2], -1, -1), 0, 1 - eye, []
    for x in X.permute(3, 0, 1, 2).contiguous()[..., None]:
        y = W @ x
        xi = smoothing * xi + (1 - smoothing) * (x.real**2 + x.imag**2).mean(2, keepdim=True)
        W = W - step_size * xi.rsqrt() * (off_diagonal * (_weights(y) * y) * y.mH) @ W
        outputs.append(torch.linalg.inv_ex(W)[0][..., :1, :].mT * y)
    return torch.cat(outputs, 3)


def plain_auxiva(X, forgetting=0.995):
    """Online AuxIVA by iterative source steering, which needs no solve, as bare as above."""
    mics = X.shape[2]
    eye = torch.eye(mics, dtype=X.dtype, device=X.device)
    W, V, outputs = eye.expand(*X.shape[:2], -1, -1), eye, []
    for x in X.permute(3, 0, 1, 2).contiguous()[..., None]:
        V = (
            forgetting * V
            + ((1 - forgetting) * _weights(W @ x))[..., None] * (x * x.mH)[:, :, None]
        )
        for k in range(mics):
            w = W[:, :, k, None]
            Vw = torch.einsum("bfsmn,bfn->bfsm", V, w[:, :, 0].conj())
            power = (w * Vw).sum(3, keepdim=True).real
            W = W - ((W * Vw).sum(3, keepdim=True) / power - eye[:, k, None] * power.rsqrt()) * w
        outputs.append(torch.linalg.inv_ex(W)[0][..., :1, :].mT * (W @ x))
    return torch.cat(outputs, 3)


def with_backward(run, X):
    torch.view_as_real(run(X.detach().requires_grad_())).square().sum().backward()


def check(module, X):
    """Refuse to time a wrong answer."""
    fused = module(X)[0]
    with torchbss.ops.backend("torch"):
        error = torch.dist(fused, module(X)[0]) / fused.norm()
    if not error < 1e-2:
        raise SystemExit(f"{type(module).__name__} differs from its torch form by {error:.1e}")


def scans(device, shapes, rounds):
    print("\nµs per frame of the whole batch, 1025 bins\n")
    print(
        "| | Mics | Batch | Fused | Plain loop | Speed-up | With backward | Plain loop | Speed-up |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    for kind, plain in ((OnlineNGIVA, plain_ngiva), (OnlineAuxIVA, plain_auxiva)):
        for mics, batch, frames in shapes:
            X = torch.randn(batch, frames, mics, 1025, dtype=torch.cfloat, device=device)
            X = (X * (0.1 + torch.rand_like(X.real[..., :1]))).transpose(1, 3)
            module, few = kind(), X[..., :PLAIN_FRAMES]
            check(module, few[:1, ..., :20])
            cells = []
            for call in (lambda run, X: run(X), with_backward):
                jobs = partial(call, lambda X, m=module: m(X)[0], X), partial(call, plain, few)
                ours, theirs = np.divide(
                    median_seconds(jobs, device, rounds), (frames, PLAIN_FRAMES)
                )
                cells += [f"{1e6 * ours:.3g}", f"{1e6 * theirs:.0f}", f"{theirs / ours:.0f}×"]
            print(f"| {kind.__name__} | {mics} | {batch} |", " | ".join(cells), "|", flush=True)


@torch.inference_mode()
def streams(device):
    print("\nOne stream on one thread, waveform to waveform, times real time\n")
    print("| | Mics | kHz | Chunks of 10 s | Hop by hop | Hop, ms | Median | 99th percentile |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    cases = [(OnlineAuxIVA(), 2, 8000), (OnlineNGIVA(), 2, 8000)]
    cases += [(OnlineAuxIVA(), 6, 16000), (OnlineAuxIVA(1), 6, 16000), (OnlineNGIVA(), 6, 16000)]
    for separator, mics, rate in cases:
        stream, state = StreamingFrontEnd(separator, rate), None
        wave, hop = torch.randn(1, mics, 120 * rate, device=device), stream.stft.hop

        def feed(chunk, stream=stream):
            nonlocal state
            state = stream(chunk, state)[1]

        feed(wave[..., :rate])
        long, short = (
            [seconds(partial(feed, chunk), device) for chunk in wave.split(size, 2)]
            for size in (10 * rate, hop)
        )
        print(
            f"| {type(separator).__name__}({separator.n_src or ''}) | {mics} | {rate // 1000} "
            f"| {10 / statistics.median(long):.0f}× | {120 / sum(short):.0f}× "
            f"| {1e3 * hop / rate:.0f} "
            f"| {1e3 * statistics.median(short):.2f} | {1e3 * np.percentile(short, 99):.2f} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    device = torch.device(args.device)
    print(describe(device))
    torch.manual_seed(0)
    many = 64 if device.type == "cuda" else 8
    scans(device, [(2, 1, 2000), (2, many, 1000), (6, 1, 1000)], args.rounds)
    torch.set_num_threads(1)
    streams(device)


if __name__ == "__main__":
    main()

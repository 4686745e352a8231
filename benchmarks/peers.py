"""Time FIVE, AuxIVA and the whole front end against the libraries that do the same.

    python -m benchmarks.peers [--device cuda] [--batch 1 8]

Needs torchiva. On a CPU, pyroomacoustics and ssspy are timed if they are installed.
"""

import argparse
from functools import partial
from importlib.util import find_spec

import torch
import torchiva

import torchbss

from .timing import describe, median_seconds

RATE, SECONDS, MICS = 16000, 8, 6


def torchiva_chain(wave, n_fft=1024, **options):
    """Its fastest accurate set-up: torch's STFT, five iterations, and the inverse."""
    frames = {"n_fft": n_fft, "window": torch.hann_window(n_fft, device=wave.device)}
    X = torch.stft(30 * wave.flatten(0, 1), **frames, return_complex=True)
    five = torchiva.FIVE(5, model=torchiva.models.GaussModel(), **options)
    Y = five(X.unflatten(0, wave.shape[:2]).contiguous())
    return torch.istft(Y[:, 0], **frames, length=wave.shape[2])[:, None] / 30


def five_jobs(X, n_iter):
    theirs = X.transpose(1, 2).contiguous()
    peer = partial(torchiva.FIVE, n_iter, model=torchiva.models.GaussModel())
    ours = {
        f"FIVE({n_iter})": partial(torchbss.FIVE(n_iter), X),
        f"FIVE({n_iter}), steady": partial(torchbss.FIVE(n_iter, background="steady"), X),
    }
    return ours, {"torchiva": partial(peer(), theirs)}


def auxiva_jobs(X, n_src, n_iter=20):
    theirs, square = X.transpose(1, 2).contiguous(), n_src == X.shape[2]
    options = {"n_src": n_src, "model": torchiva.models.GaussModel()}
    peers = {
        "torchiva IP": partial(torchiva.AuxIVA_IP(n_iter, **options), theirs),
        "torchiva ISS": partial(torchiva.T_ISS(n_iter, **options), theirs),
    }
    if X.is_cpu and find_spec("pyroomacoustics"):
        from pyroomacoustics.bss import auxiva

        items = X.permute(0, 3, 1, 2).contiguous().numpy()
        peers["pyroomacoustics"] = lambda: [auxiva(x, n_src, n_iter, model="gauss") for x in items]
    if X.is_cpu and square and find_spec("ssspy"):
        from ssspy.bss.iva import AuxLaplaceIVA

        ssspy = partial(AuxLaplaceIVA, "ISS", record_loss=False)
        peers["ssspy"] = lambda: [ssspy()(x, n_iter=n_iter) for x in theirs.numpy()]
    name = f"AuxIVA({n_iter}), {n_src} of {X.shape[2]}"
    return {name: partial(torchbss.AuxIVA(n_iter, n_src=n_src), X)}, peers


@torch.inference_mode()
def report(batch, device, rounds):
    """Two talkers' worth of coming and going, in steady noise."""
    loudness = torch.rand(batch, 2, 4 * SECONDS, device=device).repeat_interleave(RATE // 4, 2) ** 2
    wave = (1 + torch.rand(batch, MICS, 2, device=device)) @ (loudness * torch.randn_like(loudness))
    wave = 0.03 * (wave + torch.randn_like(wave))
    X = torchbss.STFT(512, 128)(wave)[..., :1000].contiguous()
    whole = (
        {"FrontEnd()": partial(torchbss.FrontEnd(), wave)},
        {"torchiva": partial(torchiva_chain, wave)},
    )
    cases = [whole, five_jobs(X, 5), five_jobs(X, 10), auxiva_jobs(X, MICS), auxiva_jobs(X, 2)]
    cases.append(auxiva_jobs(X[:, :, :2].contiguous(), 2))

    print(f"\nBatch {batch}, whole calls in ms per utterance\n")
    print(
        "| | torchbss | Real time | Fastest peer | Its time | Speed-up |\n|---|--:|--:|---|--:|--:|"
    )
    for ours, peers in cases:
        jobs = ours | peers
        times = dict(zip(jobs, median_seconds([*jobs.values()], device, rounds), strict=True))
        peer = min(peers, key=times.get)
        for name in ours:
            own, theirs = times[name] / batch, times[peer] / batch
            print(
                f"| {name} | {1e3 * own:.3g} | {SECONDS / own:,.0f}× | {peer} "
                f"| {1e3 * theirs:.3g} | {theirs / own:.1f}× |",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--batch", type=int, nargs="+", help="1, and on a GPU 64")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    device = torch.device(args.device)
    print(describe(device))
    torch.manual_seed(0)
    for batch in args.batch or [1, 64][: 1 + (device.type == "cuda")]:
        report(batch, device, args.rounds)


if __name__ == "__main__":
    main()

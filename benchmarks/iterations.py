"""Time one iteration of OGIVE and NGIVA against plain torch, ssspy and one read of the input.

    python -m benchmarks.iterations [--device cuda] [--batch 1 16] [--shape 257 6 1000]

Needs torch and Numba, and Triton on a GPU. ssspy is timed if it is installed.
"""

import argparse
import statistics
from functools import partial
from importlib.util import find_spec

import torch

import torchbss
from torchbss.priors import Laplace

from . import plain
from .timing import seconds, start


def ssspy_ngiva(items, n_iter):
    from ssspy.bss.iva import NaturalGradLaplaceIVA

    peer = partial(NaturalGradLaplaceIVA, record_loss=False, scale_restoration=False)
    return [peer()(item, n_iter=n_iter) for item in items]


def ours(kind, X, n_iter, **options):
    return kind(n_iter, **options)(X, sample_rate=16000)


def with_backward(run, X, n_iter):
    torch.view_as_real(run(X.detach().requires_grad_(), n_iter)).square().sum().backward()


def measure(jobs, device, rounds):
    """Per job, the median seconds of one iteration and of everything else in a call.

    A job is (function of n_iter, n). An iteration is the difference between n + 1 iterations and
    one, over n. Jobs take turns, so that a busy spell on the machine falls on all of them.
    """
    samples = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, (run, n) in jobs.items():
            run(1)
            samples[name].append([seconds(partial(run, k), device) for k in (1, n + 1)])
    result = {}
    for name, pairs in samples.items():
        one, many = map(statistics.median, zip(*pairs, strict=True))
        iteration = (many - one) / jobs[name][1]
        result[name] = iteration, max(one - iteration, 0)
    return result


def report(X, rounds):
    ogive, ngiva = partial(ours, torchbss.OGIVE), partial(ours, torchbss.NGIVA)
    paper = {"preconditioner": "none", "rule": "gradient", "prior": Laplace()}
    textbook = {"prior": Laplace(), "momentum": 0}
    flat = torch.view_as_real(X)
    # name: (function of n_iter, iterations timed, the row it is compared with)
    rows = {
        "read X once": (lambda n: [flat.sum() for _ in range(n)], 50, None),
        "plain torch OGIVE": (partial(plain.ogive, X), 20, None),
        "OGIVE()": (partial(ogive, X), 100, "plain torch OGIVE"),
        "OGIVE, none, gradient, Laplace": (partial(ogive, X, **paper), 100, "plain torch OGIVE"),
        "OGIVE, natural": (partial(ogive, X, preconditioner="natural"), 100, "plain torch OGIVE"),
        "plain torch, with backward": (partial(with_backward, plain.ogive, X), 5, None),
        "OGIVE(), with backward": (
            partial(with_backward, ogive, X),
            20,
            "plain torch, with backward",
        ),
        "NGIVA()": (partial(ngiva, X), 50, "ssspy"),
        "NGIVA, Laplace, no momentum": (partial(ngiva, X, **textbook), 50, "ssspy"),
        "NGIVA(), with backward": (partial(with_backward, ngiva, X), 10, None),
    }
    if X.is_cpu and find_spec("ssspy"):
        rows["ssspy"] = partial(ssspy_ngiva, X.transpose(1, 2).contiguous().numpy()), 2, None
    times = measure({name: row[:2] for name, row in rows.items()}, X.device, rounds)

    print(f"\nBatch {len(X)}, in ms per utterance\n")
    print("| | Iteration | Rest of the call | Reads of X | Speed-up |\n|---|--:|--:|--:|---|")
    for name, (iteration, rest) in times.items():
        rival = rows[name][2]
        gain = f"{times[rival][0] / iteration:.1f}x {rival}" if rival in times else ""
        reads = iteration / times["read X once"][0]
        iteration, rest = (1e3 * value / len(X) for value in (iteration, rest))
        print(f"| {name} | {iteration:.4g} | {rest:.3g} | {reads:.2f} | {gain} |")


def check(X):
    """Refuse to time a wrong answer."""
    for module in (torchbss.OGIVE(5), torchbss.NGIVA(5)):
        tuned = module(X[:1])
        with torchbss.ops.backend("torch"):
            error = torch.dist(tuned, module(X[:1])) / tuned.norm()
        if not error < 1e-3:
            raise SystemExit(f"{type(module).__name__} differs from its torch form by {error:.1e}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, nargs="+", help="1 and 16, and 64 on a GPU")
    parser.add_argument(
        "--shape", type=int, nargs=3, default=[257, 6, 1000], metavar=("F", "M", "T")
    )
    parser.add_argument("--rounds", type=int, default=9)
    args = start(parser)
    device, on_gpu = args.device, args.device.type == "cuda"
    for batch in args.batch or [1, 16, 64][: 2 + on_gpu]:
        X = torch.randn(batch, *args.shape, dtype=torch.cfloat, device=device)
        X *= 0.1 + torch.rand(batch, 1, *args.shape[1:], device=device)
        check(X)
        report(X, args.rounds)


if __name__ == "__main__":
    main()

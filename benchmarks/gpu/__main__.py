"""Check every kernel against its torch form, then time the modules. Needs torch, Triton and Numba.

    python -m benchmarks.gpu [--out FOLDER] [--only FIVE AuxIVA] [--seconds 450]

Each result is printed, and added to FOLDER/gpu.jsonl, as soon as it is known. Each case has a
process of its own, so one that fails or hangs costs only itself. The checks run side by side, since
compiling takes most of their time; the timings then run alone, on the kernels that those compiled.
"""

import argparse
import json
import os
import sys
import time
from collections import Counter
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch

from ..timing import describe, start
from . import checks, timings
from .inputs import Setup
from .runner import run

CHECKING = 0.55  # the most that the checks may take of the time
BYTES_PER_CHECK = 9 << 30  # The driver reserves a kernel's spills for every thread of the card.
TIMING_SECONDS = 60  # the most for one module


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results"), help="a folder")
    parser.add_argument("--only", nargs="+", metavar="WORD", help="cases whose names hold one")
    parser.add_argument("--seconds", type=float, default=450, help="the limit for the whole run")
    parser.add_argument("--shape", type=int, nargs=3, default=(257, 6, 1000), metavar="N")
    parser.add_argument("--batches", type=int, nargs="+", default=(1, 64))
    parser.add_argument("--recordings", type=Path, help="to time on: (item, mic, sample) as .npy")
    parser.add_argument("--backend", choices=("auto", "numba", "triton"), default="auto")
    began, args = time.monotonic(), start(parser)
    setup, workers = (
        Setup(args.device, args.backend, *args.shape, args.recordings),
        os.cpu_count() or 1,
    )
    if args.device.type == "cuda":
        workers = max(min(workers, torch.cuda.mem_get_info()[0] // BYTES_PER_CHECK), 1)
    else:
        print("There is no GPU in this run, so its figures say nothing of one.")
    parts = [
        [case for case in cases if not args.only or any(word in case.name for word in args.only)]
        for cases in (checks.cases(setup), timings.cases(setup, args.batches))
    ]
    if not any(parts):
        parser.error("--only matches no case")
    results = (
        run(parts[0], workers, began + CHECKING * args.seconds),
        run(parts[1], 1, began + args.seconds, TIMING_SECONDS),
    )
    args.out.mkdir(parents=True, exist_ok=True)
    outcomes, path = Counter(), args.out / "gpu.jsonl"
    with path.open("a", encoding="utf-8", buffering=1) as file:
        versions = {n: import_module(n).__version__ for n in ("triton", "numba") if find_spec(n)}
        print(json.dumps({"machine": describe(args.device), **versions}), file=file)
        for records in results:
            for record in records:
                outcomes[record["status"]] += 1
                print(json.dumps(record), file=file)
                print(f"{time.monotonic() - began:4.0f} s  {_line(record)}", flush=True)
    print(", ".join(f"{count} {status}" for status, count in outcomes.items()), f"in {path}")
    sys.exit(outcomes.keys() != {"ok"})


def _line(record):
    rest = {key: value for key, value in record.items() if key not in ("case", "status", "trace")}
    shown = (f"{k}={v:.3g}" if isinstance(v, float) else f"{k}={v}" for k, v in rest.items())
    return f"{record['status']:8} {record['case']:34} {'  '.join(shown)}"


if __name__ == "__main__":
    main()

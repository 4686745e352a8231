"""Time torchbss against torchiva, pyroomacoustics and ssspy, and write tables and a plot.

    python -m benchmarks [PART ...] [--jobs FIVE OGIVE] [--shapes standard mics=2,seconds=1]

The parts, all of which run by default:

    cells        every job at every shape, forward and backward
    corpora      `torchbss enhance` on folders of files
    processes    the time and memory of whole commands
    first-calls  imports and compilation
    plot         SDR against time
"""

import argparse
import sys
import tempfile
from itertools import product
from pathlib import Path

from .suite import cells, commands, first_call, report, tradeoff
from .suite.inputs import FEW_SHAPES, SHAPES, Shape
from .suite.jobs import JOBS, VARIANTS
from .timing import describe, start


def _cells(args):
    for shape, name, direction in product(args.shapes or SHAPES, args.jobs, args.directions):
        if name in VARIANTS and not args.shapes and shape not in FEW_SHAPES:
            continue
        try:
            yield cells.measure(name, shape, direction == "backward", args.device, args.budget)
        except (ArithmeticError, MemoryError) as error:
            args.untimed[f"Not timed: {name}, {shape}, {direction}: {error}"] = type(error)
            print([*args.untimed][-1], flush=True)


def _corpora(args):
    for shape in commands.CORPORA:
        with tempfile.TemporaryDirectory() as folder:
            yield commands.corpus(Path(folder), shape, args.device, rounds=2)


def _processes(args):
    with tempfile.TemporaryDirectory() as folder:
        yield from commands.processes(Path(folder), args.device)


def _first_calls(args):
    for job, mics, direction in product(first_call.CALLS, (6, 16), args.directions):
        yield first_call.measure(job, mics, direction == "backward", args.device)


PARTS = {
    "cells": _cells,
    "corpora": _corpora,
    "processes": _processes,
    "first-calls": _first_calls,
    "plot": lambda args: tradeoff.points(args.device),
}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument(
        "--jobs", nargs="+", choices=JOBS, default=JOBS, metavar="JOB", help=", ".join(JOBS)
    )
    parser.add_argument("--shapes", nargs="+", type=Shape.parse, help=f"changes to {Shape()!r}")
    both = "forward", "backward"
    parser.add_argument("--directions", nargs="+", choices=both, default=both)
    parser.add_argument("--budget", type=float, default=0.5, help="seconds of timing per contender")
    parser.add_argument("--out", type=Path, default=Path("results"), help="a folder")
    args = start(parser)
    if unknown := [part for part in args.parts if part not in PARTS]:
        parser.error(f"no part is called {unknown[0]!r}; choose from {', '.join(PARTS)}")
    args.out.mkdir(parents=True, exist_ok=True)
    args.untimed, sections = {}, [f"# Benchmarks\n\n{describe(args.device)}\n"]
    for part in args.parts or PARTS:
        records = []
        for record in PARTS[part](args):
            print(report.row(record) if records else report.listing([record]).rstrip(), flush=True)
            records.append(record)
            report.write_csv(records, args.out / f"{part}.csv")
        if part == "plot":
            tradeoff.plot(records, args.out / "sdr_time.png")
        if records:
            sections += (
                f"## {part}\n",
                (report.summary if part == "cells" else report.listing)(records),
            )
        failures = (f"- {line}" for line in args.untimed)
        (args.out / "report.md").write_text("\n".join([*sections, *failures]), encoding="utf-8")
    print(f"Wrote {args.out / 'report.md'}")
    if ArithmeticError in args.untimed.values():
        sys.exit("Some cells failed their check")


if __name__ == "__main__":
    main()

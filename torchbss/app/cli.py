"""The `torchbss` command. Each part is imported when it is needed, so that --help is quick."""

import atexit
import gc
import sys
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from .arguments import parse
lazy from ..data.corpus import is_corpus
lazy from .config import Settings, load
lazy from .corpus.command import run
lazy from .demo import demo
lazy from .evaluate.command import evaluate
lazy from .memory import as_memory_error
lazy from .pipe import pipe
lazy from .recording import enhance, separate
lazy from .train.command import train


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(sys.argv[1:] if argv is None else argv)
    if argv is None:  # The process is ours, and its imports would set off many vain collections.
        gc.set_threshold(100_000)
        atexit.register(_skip_the_last_collection)
    try:
        with as_memory_error():
            return _run(args) or 0
    except (ValueError, OSError, EOFError, MemoryError) as error:
        print("torchbss: error:", *(str(error) or "out of memory").split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _skip_the_last_collection() -> None:
    if "triton" not in sys.modules:  # It would report frozen objects as leaks.
        gc.freeze()


def _run(args: Namespace) -> int | None:
    paths = {key: value for key, value in vars(args).items() if "." in key and value}
    paths |= {"checkpoint": args.checkpoint} if args.checkpoint else {}
    if args.command == "train":
        return train(args.out, args.overrides, paths, args.multirun)
    settings = partial(load, args.overrides, mask=args.mask, steering=args.steering, paths=paths)
    if args.command == "demo":
        demo(args.out, settings())
    elif args.command == "evaluate":
        return evaluate(args, settings("evaluate"))
    elif _is_pipe(args):
        name, outputs = ("live", 1) if args.command == "enhance" else ("pipe", None)
        pipe(args.rate, args.channels, args.encoding or "s16le", settings(name), outputs)
    else:
        return _run_on_files(args, settings(args.command))
    return None


def _run_on_files(args: Namespace, settings: Settings) -> int | None:
    source, destination, target = Path(args.input), Path(args.output), getattr(args, "target", None)
    if args.rttm or is_corpus(source):
        if target is not None:
            raise ValueError("--target is for one recording")
        return run(args.command, source, destination, args.rttm, settings, args.channel_pattern)
    if args.channel_pattern is not None:
        raise ValueError("--channel-pattern is for a folder")
    if args.command == "enhance":
        enhance(source, destination, target, settings)
    else:
        separate(source, destination, settings)
    return None


def _is_pipe(args: Namespace) -> bool:
    piped = args.input == "-"
    if piped != (args.output == "-"):
        raise ValueError("for a pipe, both the input and the output must be -")
    if piped and None in (args.rate, args.channels):
        raise ValueError("raw samples need --rate and --channels")
    if piped and (args.rttm or getattr(args, "target", None)):
        raise ValueError(f"{'--rttm' if args.rttm else '--target'} is for files")
    if not piped and (args.rate, args.channels, args.encoding) != (None,) * 3:
        raise ValueError("--rate, --channels and --encoding are for a pipe; a file states its own")
    return piped

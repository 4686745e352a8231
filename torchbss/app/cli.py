"""The `torchbss` command. Each part is imported when it is needed, so that --help is quick."""

import atexit
import gc
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .arguments import parse
lazy from ..data.corpus import is_corpus
lazy from .config import Settings, built
lazy from .corpus.command import run
lazy from .demo import demo
lazy from .evaluate.command import evaluate
lazy from .jobs import start
lazy from .memory import as_memory_error
lazy from .page.writing import Page
lazy from .pipe import pipe
lazy from .recording import enhance, separate
lazy from .train.command import train


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(words := sys.argv[1:] if argv is None else argv)
    if argv is None:  # The process is ours, and its imports would set off many vain collections.
        gc.set_threshold(100_000)
        atexit.register(_skip_the_last_collection)
    try:
        return start(words, args, _config_name(args), _run)
    except (ValueError, OSError, EOFError, MemoryError) as error:
        print("torchbss: error:", *(str(error) or "out of memory").split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _skip_the_last_collection() -> None:
    if "triton" not in sys.modules:  # It would report frozen objects as leaks.
        gc.freeze()


def _config_name(args: Namespace) -> str:
    if args.command in ("enhance", "separate") and _is_pipe(args):
        return "live" if args.command == "enhance" else "pipe"
    return "enhance" if args.command == "demo" else args.command


def _run(args: Namespace, config: dict[str, Any]) -> int:
    with as_memory_error():
        if args.command == "train":
            train(args.out, built(config, simulating=True))
            return 0
        settings = built(config, args.mask, args.steering)
        if args.command == "demo":
            demo(args.out, settings)
        elif args.command == "evaluate":
            return evaluate(args, settings)
        elif args.input == "-":
            outputs = 1 if args.command == "enhance" else None
            pipe(args.rate, args.channels, args.encoding or "s16le", settings, outputs)
        else:
            return _run_on_files(args, settings)
    return 0


def _run_on_files(args: Namespace, settings: Settings) -> int:
    source, destination, target = Path(args.input), Path(args.output), getattr(args, "target", None)
    page = args.html and Page(args.html, args.worst)
    if args.rttm or is_corpus(source):
        if target is not None:
            raise ValueError("--target is for one recording")
        options = args.rttm, settings, args.channel_pattern, page
        return run(args.command, source, destination, *options)
    if args.channel_pattern is not None:
        raise ValueError("--channel-pattern is for a folder")
    if args.worst is not None:
        raise ValueError("--worst is for a corpus")
    if args.command == "enhance":
        enhance(source, destination, target, settings, page)
    else:
        separate(source, destination, settings, page)
    return 0


def _is_pipe(args: Namespace) -> bool:
    piped = args.input == "-"
    if piped != (args.output == "-"):
        raise ValueError("for a pipe, both the input and the output must be -")
    if piped and not (args.cfg or args.info) and None in (args.rate, args.channels):
        raise ValueError("raw samples need --rate and --channels")
    if piped and (given := [k for k in ("rttm", "target", "html") if getattr(args, k, None)]):
        raise ValueError(f"--{given[0]} is for files")
    if not piped and (args.rate, args.channels, args.encoding) != (None,) * 3:
        raise ValueError("--rate, --channels and --encoding are for a pipe; a file states its own")
    return piped

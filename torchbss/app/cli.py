"""The `torchbss` command."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn

import torch

from ..data.pcm import ENCODINGS

OVERRIDES = """\
overrides:
  separator=       batch: five (default of enhance), auxiva (default of separate), ogive, ngiva
                   online: online_auxiva (default in a pipe), online_ngiva
  prior=           gauss, student_t, laplace, smoothed, low_rank (by default one that suits)
  dereverb=        wpe
  preconditioner=  for ogive: whiten (default), none, band, oracle, natural
  rule=            for ogive: adagrad (default), gradient
                   for ngiva: nonholonomic (default), scaled, plain
  a direction      array=chime_tablet or cue.mics=[[x,y,z],...], with cue.towards=[x,y,z]
  speaking times   cue.segments=[[start,end],...], in seconds
  single settings, such as separator.n_iter=50 separator.reference=4 front_end.postfilter=false
"""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"torchbss: error: {message} (see `{self.prog} --help`)\n")


def _parsers() -> tuple[Parser, dict[str, Parser]]:
    top = Parser(prog="torchbss", description="Get speech out of a microphone array.")
    subparsers = top.add_subparsers(dest="command", required=True)
    summaries = {
        "demo": "simulate a noisy six-microphone scene and enhance it",
        "enhance": "extract the talker from a multichannel recording",
        "separate": "split a recording, or raw samples in a pipe, into its sources",
    }
    commands = {
        name: subparsers.add_parser(
            name,
            help=summary,
            description=f"{summary.capitalize()}.",
            epilog=OVERRIDES,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        for name, summary in summaries.items()
    }
    commands["demo"].add_argument(
        "--out", type=Path, default="torchbss-demo", help="the folder to write (%(default)s)"
    )
    enhance = commands["enhance"]
    enhance.add_argument("input", metavar="IN", type=Path, help="one channel per microphone")
    enhance.add_argument("output", metavar="OUT", type=Path, help="a .wav or .flac file to write")
    enhance.add_argument(
        "--target", type=Path, help="the talker's share of IN, for preconditioner=oracle"
    )
    separate = commands["separate"]
    separate.add_argument("input", metavar="IN", help="one channel per microphone; - for a pipe")
    separate.add_argument("output", metavar="OUT_DIR", help="a folder to write to; - for a pipe")
    raw = separate.add_argument_group("in a pipe")
    raw.add_argument("--rate", type=int, help="in Hz")
    raw.add_argument("--channels", type=int, help="of the input")
    raw.add_argument("--encoding", choices=ENCODINGS, help="of input and output (s16le)")
    for command in commands.values():
        command.add_argument("--mask", type=Path, help="a cue: .npy, (freq, frame), from 0 to 1")
        command.add_argument("--steering", type=Path, help="a cue: .npy, complex (freq, mic)")
        command.add_argument("overrides", nargs="*", metavar="key=value", default=[])
    return top, commands


def _run(args: argparse.Namespace) -> None:
    # Imported here so that --help does not wait for Hydra, nor `enhance` for Matplotlib.
    from .config import load

    settings = partial(load, args.overrides, mask=args.mask, steering=args.steering)
    if args.command == "demo":
        from .demo import demo

        demo(args.out, settings())
    elif args.command == "enhance":
        from .enhance import enhance

        enhance(args.input, args.output, args.target, settings())
    elif _is_pipe(args):
        from .pipe import pipe

        pipe(args.rate, args.channels, args.encoding or "s16le", settings("pipe"))
    else:
        from .separate import separate

        separate(Path(args.input), Path(args.output), settings("separate"))


def _is_pipe(args: argparse.Namespace) -> bool:
    piped = args.input == "-"
    if piped != (args.output == "-"):
        raise ValueError("for a pipe, both IN and OUT_DIR must be -")
    if piped and None in (args.rate, args.channels):
        raise ValueError("raw samples need --rate and --channels")
    if not piped and (args.rate, args.channels, args.encoding) != (None,) * 3:
        raise ValueError("--rate, --channels and --encoding are for a pipe; a file states its own")
    return piped


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    top, commands = _parsers()
    if argv and argv[0] in commands:  # Subparsers cannot take options between the overrides.
        args = commands[argv[0]].parse_intermixed_args(
            argv[1:], argparse.Namespace(command=argv[0])
        )
    else:
        args = top.parse_args(argv)
    try:
        _run(args)
    except (ValueError, OSError, EOFError, MemoryError, torch.OutOfMemoryError) as error:
        print("torchbss: error:", *str(error).split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0

"""The command line's grammar and help."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

MODEL = """\
overrides:
  separator=       speech (default); for speaker turns also gss
                   blind: five, auxiva, ogive, ngiva
                   by --mask: mvdr, gev; to dereverberate only: none
                   online: online_speech (default for `enhance - -`), online_auxiva (default for
                   `separate - -`), online_ngiva, online_ngiva_paper
  prior=           for the blind ones: gauss, student_t, laplace, smoothed, low_rank, speech,
                   neural (which needs training)
  dereverb=        wpe
  preconditioner=  for ogive: whiten (default), none, band, oracle, natural
  rule=            for ogive: adagrad (default), gradient
                   for ngiva: nonholonomic (default), scaled, plain
  a direction      array=chime_tablet or cue.mics=[[x,y,z],...], with cue.towards=[x,y,z]
  speaking times   cue.segments=[[start,end],...], in seconds
  latency          front_end.max_latency=0.016, in seconds, for the online ones
  single settings, such as separator.n_iter=50 separator.reference=4 front_end.postfilter=false
"""
FILES = """\
  files            channels=[0,2,3] output.rate=16000 output.subtype=PCM_16
  a corpus         corpus.format=flac corpus.shard=3/20 corpus.devices=4 corpus.nodes=2
                   corpus.workers=8 corpus.allow_pipes=true corpus.overwrite=true

A corpus is a folder, a Kaldi directory, or a NeMo or Lhotse manifest. The same command resumes it.
"""
MEETINGS = """\
  a meeting        meeting.talkers=4 (by default counted), meeting.corpus=kaldi or lhotse
"""
SCORING = """\
  scoring          recogniser=whisper, recogniser=none (no WER), recogniser.model.name=...,
                   talkers=2, worst=10
"""
TRAINING = """\
  what to learn    prior=neural (default), or prior=student_t prior.learn=true
                   separator.learn_steps=true, for ogive and ngiva
                   separator=speech prior=speech prior.learn=true, to tune the shipped weights
  recipe=          speech_mono, speech, then speech_causal: how the shipped weights were trained
  loss=            sdr (default), or asr with recogniser=whisper or wav2vec2; both with loss.asr=1
  the run          seed=1 optimizer.lr=1e-3 data.batch_size=8 data.workers=4 trainer.max_epochs=20
                   trainer.devices=4 trainer.num_nodes=2

With no data it trains briefly on the bundled speech. The same command resumes a run.
"""
FOLDERS = {"demo": "torchbss-demo", "train": "torchbss-train"}  # their default --out
PATHS = {"input": "IN", "output": "OUT"}
COMMANDS = {
    "demo": ("simulate a noisy six-microphone scene and enhance it", ""),
    "enhance": ("extract the talker from a multichannel recording, a corpus or a pipe", FILES),
    "separate": ("give each talker of a recording, a corpus or a pipe an output", MEETINGS + FILES),
    "evaluate": ("score a front end by SDR, SIR, SNR improvement, WER, cpWER and DER", SCORING),
    "train": ("train a front end's prior or step sizes", TRAINING),
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"torchbss: error: {message} (see `{self.prog} --help`)\n")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    top = Parser(prog="torchbss", description="Get speech out of a microphone array.")
    subparsers = top.add_subparsers(dest="command", required=True)
    commands = {
        name: subparsers.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog=MODEL + more,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        for name, (summary, more) in COMMANDS.items()
    }
    for add, command in zip(
        (_demo, _enhance, _separate, _evaluate, _train), commands.values(), strict=True
    ):
        add(command)
        command.add_argument("--checkpoint", help="a trained front end to use, or to start from")
        if add is not _train:
            command.add_argument(
                "--mask", type=Path, help="a cue: .npy, (freq, frame), from 0 to 1"
            )
            command.add_argument("--steering", type=Path, help="a cue: .npy, complex (freq, mic)")
        if add in (_enhance, _separate):
            command.add_argument(
                "--rttm",
                type=Path,
                help="speaker turns, for one output each: RTTM, STM or Lhotse supervisions",
            )
            _page(command)
        if add in (_enhance, _separate, _evaluate):
            command.add_argument(
                "--channel-pattern",
                metavar="PATTERN",
                help="how a folder's files for one channel each are named, as {name}_m{channel}; "
                "or none",
            )
        _hydra(command)
    if not argv or argv[0] not in commands:
        return top.parse_args(argv)
    # Subparsers cannot take options between the overrides.
    command = commands[argv[0]]
    args = command.parse_intermixed_args(argv[1:], argparse.Namespace(command=argv[0]))
    paths = [key for key in PATHS if key in args]
    words = [str(word) for key in paths if (word := getattr(args, key)) is not None]
    if args.cfg or args.info:  # These need no paths, so the first words may be overrides.
        if all("=" in word or word.startswith("~") for word in words):
            vars(args).update(dict.fromkeys(paths), overrides=words + args.overrides)
    elif absent := [PATHS[key] for key in paths[len(words) :]]:
        command.error(f"the following arguments are required: {', '.join(absent)}")
    if (args.resolve or args.package) and not args.cfg:
        command.error("--resolve and --package go with --cfg")
    if getattr(args, "worst", None) is not None and args.html is None:
        command.error("--worst goes with --html")
    return args


def _hydra(command: Parser) -> None:
    """Hydra's own options, by its names."""
    command.add_argument("overrides", nargs="*", metavar="key=value", default=[])
    group = command.add_argument_group("Hydra")
    add = group.add_argument
    add("--config-dir", "-cd", type=Path, metavar="FOLDER", help="of config files of your own")
    add("--config-name", "-cn", metavar="NAME", help="the file to start from, without .yaml")
    choose = group.add_mutually_exclusive_group().add_argument
    choose("--multirun", "-m", action="store_true", help="run a job for each value, as in key=1,2")
    choose(
        "--cfg",
        "-c",
        choices=("job", "hydra", "all"),
        help="print the settings, and run nothing",
    )
    choose(
        "--info",
        "-i",
        nargs="?",
        const="all",
        choices=("all", "config", "defaults", "defaults-tree", "plugins", "searchpath"),
        help="print how the settings are composed, and run nothing",
    )
    add("--resolve", action="store_true", help="with --cfg, fill in interpolations")
    add("--package", "-p", metavar="KEY", help="with --cfg, print only this part")
    add("--job", type=Path, help=argparse.SUPPRESS)  # see `sweeps.Job`


def _demo(command: Parser) -> None:
    command.add_argument("--out", type=Path, help=f"the folder to write ({FOLDERS['demo']})")


def _path(command: Parser, key: str, text: str, kind: type = str) -> None:
    """`parse` requires it, unless the command is only to print its settings."""
    command.add_argument(key, metavar=PATHS[key], type=kind, help=text).required = False


def _enhance(command: Parser) -> None:
    _path(command, "input", "a recording or a corpus; - for a pipe")
    _path(command, "output", "a .wav or .flac file; for a corpus, a folder; or -")
    command.add_argument(
        "--target", type=Path, help="the talker's share of IN, for preconditioner=oracle"
    )
    _raw(command)


def _separate(command: Parser) -> None:
    _path(command, "input", "a recording or a corpus; - for a pipe")
    _path(command, "output", "a folder to write to; - for a pipe")
    _raw(command)


def _page(command: Parser) -> None:
    page = command.add_argument_group("to see what happened")
    page.add_argument("--html", type=Path, metavar="PAGE", help="also write this web page")
    page.add_argument("--worst", type=int, metavar="N", help="a corpus's utterances on it (10)")


def _raw(command: Parser) -> None:
    raw = command.add_argument_group("in a pipe")
    raw.add_argument("--rate", type=int, help="in Hz")
    raw.add_argument("--channels", type=int, help="of the input")
    raw.add_argument("--encoding", choices=("s16le", "s32le", "f32le"), help="of both ends (s16le)")


def _evaluate(command: Parser) -> None:
    _path(command, "input", "a corpus, or a folder of .npz scenes", Path)
    command.add_argument(
        "--references",
        type=Path,
        action="append",
        default=[],
        metavar="CORPUS",
        help="the talker alone, under IN's ids; once for each talker",
    )
    command.add_argument("--text", type=Path, help="lines of ID WORDS, if IN has no transcripts")
    command.add_argument(
        "--outputs", type=Path, metavar="CORPUS", help="score these files, and run no front end"
    )
    command.add_argument(
        "--turns",
        type=Path,
        help="score IN as meetings against these turns: RTTM, or with words STM or Lhotse",
    )
    command.add_argument("--group", metavar="REGEX", help="also sum up by this part of the ids")
    command.add_argument("--out", type=Path, help="a .jsonl file for the scores of each utterance")


def _train(command: Parser) -> None:
    command.add_argument("--out", type=Path, help=f"the run's folder ({FOLDERS['train']})")
    for name, text in {
        "speech": "talkers to simulate scenes with",
        "noise": "noises for those scenes",
        "mixtures": "recordings to train on instead",
        "references": "the talker alone, under the mixtures' ids; once for each talker",
    }.items():
        command.add_argument(
            f"--{name}", dest=f"data.{name}", action="append", metavar="CORPUS", help=text
        )

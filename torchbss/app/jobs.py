"""How Hydra has a command run: shown, once, or as the jobs of a sweep."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import chdir
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from . import overrides as grammar
from .arguments import FOLDERS
from .composition import Composer, explained, overrides_of, resolved
from .schema import checked
from .sweeps import read_job, sweep

# From the arguments and the resolved settings to an exit status.
Work = Callable[[Namespace, dict[str, Any]], int]


def start(argv: Sequence[str], args: Namespace, name: str, work: Work) -> int:
    """`argv` gave `args`, and conf/NAME.yaml has the command's settings."""
    if args.job is not None:
        folder, settings = read_job(args)
        return work(_placed(args, folder), settings)
    with explained(), Composer(name, args.config_dir, args.config_name) as composer:
        paths = {k: v for k, v in vars(args).items() if v and ("." in k or k == "checkpoint")}
        given = grammar.from_words(args.overrides, args.multirun) + grammar.from_paths(paths)
        config = composer.compose(given, args.multirun)
        node, lines = config.hydra, overrides_of(config)
        if args.cfg or args.info:
            _show(composer, lines, args)
            return 0
        if node.mode == RunMode.MULTIRUN:
            sweep(composer, config, argv, args)
            return 0
        if node.run.dir or node.callbacks or node.job.env_set:
            lines += [] if node.run.dir else ["hydra.output_subdir=null"]
            return _as_job(composer, lines, args, work)
        settings = resolved(config, name)
    # Otherwise Hydra has nothing to add, and would only leave its files in the working directory.
    return work(_placed(args), settings)


def _show(composer: Composer, lines: list[str], args: Namespace) -> None:
    if args.cfg:
        composer.hydra.show_cfg(composer.primary, lines, args.cfg, args.package, args.resolve)
    else:
        composer.hydra.show_info(args.info, composer.primary, lines)


def _as_job(composer: Composer, lines: list[str], args: Namespace, work: Work) -> int:
    """`hydra.run.dir` gets Hydra's record, and the outputs that the command line does not place."""

    def task(config: DictConfig) -> int:
        node = HydraConfig.get()
        settings, folder = checked(config, composer.name), Path(node.runtime.output_dir)
        is_home = node.run.dir and args.command in FOLDERS and args.out is None
        with chdir(node.runtime.cwd):  # `hydra.job.chdir` moves the outputs, but not the inputs.
            return work(_placed(args, folder if is_home or node.job.chdir else None), settings)

    return composer.hydra.run(composer.primary, task, lines).return_value


def _placed(args: Namespace, folder: Path | None = None) -> Namespace:
    """With relative outputs in a job's `folder`."""
    found = vars(args).copy()
    if args.command in FOLDERS and args.out is None:
        found["out"] = Path(FOLDERS[args.command] if folder is None else "")
    for key in ("out", "output", "html"):
        if folder is not None and found.get(key) not in (None, "-"):
            found[key] = folder / found[key]
    return Namespace(**found)

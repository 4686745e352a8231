"""The jobs of `--multirun`, which Hydra's sweeper chooses and its launcher starts."""

import json
import os
import subprocess
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import configure_log
from omegaconf import DictConfig, OmegaConf

from .arguments import FOLDERS
from .composition import Composer, explained, overrides_of, without_separator
from .overrides import literal
from .schema import checked

SWEEPS = "'multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}'"  # Hydra's own default
SCORES = Path("scores.jsonl")  # of `evaluate`, unless --out names another file


def sweep(composer: Composer, config: DictConfig, argv: Sequence[str], args: Namespace) -> None:
    _check_outputs(args)
    lines = [*overrides_of(config), "hydra.mode=MULTIRUN"]
    if args.command in FOLDERS and args.out is not None:
        lines.append(f"hydra.sweep.dir={literal(str(args.out))}")
    elif not config.hydra.sweep.dir:
        lines.append(f"hydra.sweep.dir={FOLDERS.get(args.command, SWEEPS)}")
    try:
        composer.hydra.multirun(composer.primary, Job(argv, args, composer.name), lines)
    finally:  # or every library's log would go on to standard output
        configure_log(config.hydra.job_logging)


def _check_outputs(args: Namespace) -> None:
    """Each job's outputs go in its own folder, but the shards of a corpus may share one."""
    from ..data.corpus import is_corpus

    if getattr(args, "output", None) == "-":
        raise ValueError("--multirun is for files, since a pipe can be read only once")
    paths = [getattr(args, "html", None), args.out if args.command == "evaluate" else None]
    if hasattr(args, "output") and not args.rttm and not is_corpus(Path(args.input)):
        paths.append(args.output)
    for path in filter(None, paths):
        if os.path.isabs(path) or os.path.normpath(path).startswith(os.pardir + os.sep):
            raise ValueError(
                f"every job would write {path}; give a path within a job's folder, "
                "and place those folders with hydra.sweep.dir="
            )


@dataclass
class Job:
    """A launcher may pickle it and call it on another machine.

    It runs the command as a process of its own, which Lightning can copy for further devices.
    """

    argv: Sequence[str]
    args: Namespace
    name: str

    def __call__(self, config: DictConfig) -> float | None:
        """Returns what a sweeper is to minimise."""
        node = HydraConfig.get()
        with explained():
            whole = OmegaConf.masked_copy(config, [*map(str, config)])
            OmegaConf.update(whole, "hydra", node, force_add=True)
            settings = checked(without_separator(whole), self.name)
        folder = Path(node.runtime.output_dir)
        with TemporaryDirectory() as scratch, chdir(node.runtime.cwd):
            file = Path(scratch, "job.json")
            file.write_text(json.dumps({"folder": str(folder), "settings": settings}))
            command, *rest = self.argv
            line = [sys.executable, "-m", "torchbss", command, f"--job={file}", *rest]
            if status := subprocess.run(line).returncode:
                raise ValueError(f"job {node.job.num}, in {folder}, ended with status {status}")
        if command == "train":
            return _best_loss(folder)
        return _error(folder / (self.args.out or SCORES)) if command == "evaluate" else None


def read_job(args: Namespace) -> tuple[Path, dict[str, Any]]:
    """The folder and the settings that a `Job` left for its process. This adapts --out to it."""
    if args.command in FOLDERS:
        args.out = None  # That was the whole sweep's.
    elif args.command == "evaluate":
        args.out = args.out or SCORES
    job = json.loads(args.job.read_bytes())
    return Path(job["folder"]), job["settings"]


def _best_loss(folder: Path) -> float | None:
    from ..checkpoints import read
    from .train.command import BEST

    if not (best := folder / BEST).exists():  # It never validated.
        return None
    scores = (state.get("best_model_score") for state in read(best)["callbacks"].values())
    return next(float(score) for score in scores if score is not None)


def _error(report: Path) -> float | None:
    """The word error rate in per cent if words were counted, and otherwise minus the mean SDR."""
    lines = map(json.loads, report.read_bytes().splitlines())
    ours = [[scores for scores in line.values() if isinstance(scores, dict)][-1] for line in lines]
    if words := sum(scores.get("words", 0) for scores in ours):
        return 100 * sum(scores.get("errors", 0) for scores in ours) / words
    ratios = [scores["sdr"] for scores in ours if "sdr" in scores]
    return -fmean(ratios) if ratios else None

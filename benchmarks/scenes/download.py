"""Download datasets from their public repositories, with their credits.

    python -m benchmarks.scenes.download [NAME ...] [--data FOLDER] [--clones FOLDER]

Each goes to a folder of its name, and its credits and licences to credits/NAME.
"""

import argparse
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from torchbss.data.files import write

from .sources import DATASETS, Repository

HOST = "https://github.com"
NOTICES = r"(?i)((?:.*/)?(?:[^/]*licen[cs](?:e|ing)[^/]*|readme\.(?:md|txt)))"


def git(repository: Repository, clone: Path, *arguments: str) -> bytes:
    quiet = os.environ | {"GIT_TERMINAL_PROMPT": "0"}  # A deleted repository asks for a login.
    done = subprocess.run(["git", "-C", clone, *arguments], capture_output=True, env=quiet)
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip()
        raise OSError(f"cannot read {repository.name} at commit {repository.commit}: {reason}")
    return done.stdout


def files(repository: Repository, clone: Path, pattern: str) -> Iterator[tuple[Path, bytes]]:
    """The new path and the content of each file that fits the pattern."""
    listing = git(repository, clone, "ls-tree", "-rz", "--name-only", repository.commit)
    for path in os.fsdecode(listing).split("\0"):
        if match := re.fullmatch(pattern, path):
            content = git(repository, clone, "cat-file", "blob", f"{repository.commit}:{path}")
            yield Path(*match.groups()), content


def extract(name: str, folder: Path, credits: Path, clone: Callable[[Repository], Path]) -> None:
    lines = []
    for repository, pattern, credit in DATASETS[name]:
        for path, content in files(repository, clone(repository), pattern):
            write(folder / path, content)
        lines.append(f"{credit}\n  from {HOST}/{repository.name}/tree/{repository.commit}\n")
    for repository in {source.repository for source in DATASETS[name]}:
        for path, content in files(repository, clone(repository), NOTICES):
            write(credits / repository.name / path, content)
    write(credits / "CREDITS.txt", "".join(dict.fromkeys(lines)).encode())


def download(names: Iterable[str], data: Path, clones: Path | None = None) -> None:
    """Those datasets that `data` lacks. The folder of each appears only once it is complete."""
    if not (missing := [name for name in dict.fromkeys(names) if not (data / name).exists()]):
        return
    data.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=data) as scratch:

        @cache
        def clone(repository: Repository) -> Path:
            if clones:
                return clones / Path(repository.name).name
            (folder := Path(scratch, "clones", repository.name)).mkdir(parents=True)
            git(repository, folder, "init", "--bare")
            url = f"{HOST}/{repository.name}"
            git(repository, folder, "fetch", "--depth=1", url, repository.commit)
            return folder

        for name in missing:
            credits = data / "credits" / name
            print(f"Getting {data / name}, with its credits in {credits}", flush=True)
            extract(name, Path(scratch, name), credits, clone)
            Path(scratch, name).rename(data / name)


def options(command: str, description: str | None) -> argparse.ArgumentParser:
    """A parser with the options that say where the data goes, and where it comes from."""
    parser = argparse.ArgumentParser(
        command, description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--data", type=Path, default=Path("results/data"), help="keep datasets here (%(default)s)"
    )
    parser.add_argument(
        "--clones", type=Path, help="read the git clones in this folder, and download nothing"
    )
    return parser


def main() -> None:
    parser = options("python -m benchmarks.scenes.download", __doc__)
    parser.add_argument("names", nargs="*", choices=DATASETS, help="by default, all")
    args = parser.parse_args()
    try:
        download(args.names or DATASETS, args.data, args.clones)
    except OSError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()

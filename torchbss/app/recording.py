"""`torchbss enhance` and `separate` on one recording."""

import os
from collections.abc import Sequence, Sized
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from ..data import audio
from ..data.corpus.base import Output, Spoken
from ..data.corpus.found import lists_of
from ..data.ownership import UNSEALED, check_lists, not_ours, seal, write_lists
from ..data.utterance import Reader, whole_file
from .config import Settings
from .engine import Engine
from .meetings import diarises
from .notes import note, notes_on
from .outputs import Saved, Writer

if TYPE_CHECKING:
    from .page.writing import Page


def enhance(
    source: Path, destination: Path, target: Path | None, settings: Settings, page: "Page | None"
) -> None:
    engine = Engine(settings)
    if engine.needs_target != (target is not None):
        raise ValueError("preconditioner=oracle and --target FILE go together")
    audio.format_of(destination)
    with engine.open(whole_file(source)) as reader:
        image, mics = None if target is None else _image(target, reader, engine), len(reader.slots)
        _check_destination(destination, [source] if target is None else [source, target], mics)
        saved = _save(engine, reader, [destination], image)
        found = f"{saved.samples / saved.rate:.1f} s, {mics} to 1 channel"
        print(f"wrote {destination}: {found} ({engine.describe(mics)})")
        if page is not None:
            page.of_recording(reader, saved, engine)


def separate(source: Path, folder: Path, settings: Settings, page: "Page | None") -> None:
    engine = Engine(settings, diarises(settings))
    if engine.needs_target:
        raise ValueError("preconditioner=oracle is for `torchbss enhance`")
    check_folder(folder, "OUT_DIR")
    record = folder / f".{source.stem}.torchbss"
    with engine.open(whole_file(source)) as reader:
        mics = len(reader.slots)
        count = engine.most_sources if engine.diarises else mics
        paths = [folder / f"{source.stem}_source{index}.wav" for index in range(count)]
        for path in paths[: engine.most_sources]:
            _check_destination(path, [source], mics)
        if engine.diarises:
            check_lists(record, _lists(source, folder, settings, Saved(reader.rate)))
        saved = _save(engine, reader, paths)
        names = [path.name for path in paths[: len(saved.paths)]]
        found = f"{saved.samples / saved.rate:.1f} s"
        if saved.turns is not None:
            write_lists(record, lists := _lists(source, folder, settings, saved))
            names += dict.fromkeys(path.relative_to(folder).parts[0] for path in lists)
            found = f"{_count(saved.paths, 'talker')} and {_count(saved.turns, 'turn')} in {found}"
        others = (folder / f"{source.stem}{end}" for end in (".rttm", "_turns"))
        for path in filter(Path.exists, [*paths, *others]):
            if path.name not in names:
                note(f"{path} is not from this run")
        print(f"wrote {', '.join(names)} to {folder}: {found} ({engine.describe(mics)})")
        if page is not None:
            page.of_recording(reader, saved, engine)


def _lists(source: Path, folder: Path, settings: Settings, saved: Saved) -> dict[Path, bytes]:
    """Those that tell of the turns."""
    kind, home = settings.config["meeting"]["corpus"], Path(os.path.abspath(folder))
    if kind and "\n" in str(home / source.name):
        raise ValueError("IN and OUT_DIR must not hold a line break, since lists will name them")

    def file(talker: int) -> Output:
        key = f"{source.stem}_source{talker}"
        return Output(key, whole_file(source), home, f"{key}.wav", saved.rate, saved.samples)

    turns = [Spoken(source.stem, *turn, file(turn.talker)) for turn in saved.turns or ()]
    lists = lists_of(turns, f"{source.stem}.rttm", f"{source.stem}_turns", kind)
    return {folder / name: content for name, content in lists.items()}


def _count(things: Sized, name: str) -> str:
    return f"{len(things)} {name}{'s' * (len(things) != 1)}"


def check_folder(folder: Path, name: str) -> None:
    if not folder.is_dir() and (folder.exists() or folder.suffix.lower() in audio.FORMATS):
        raise ValueError(f"{name} must be a folder, got {folder}")


def _save(engine: Engine, reader: Reader, paths: list[Path], image: Tensor | None = None) -> Saved:
    writer = replace(Writer.of(engine.settings.config), check=seal, comment=UNSEALED)
    paths = [path.resolve() if path.is_symlink() else path for path in paths]
    saved = writer.save(engine.pieces(reader, image), reader, lambda count: paths[:count])
    for text in notes_on(saved, len(reader.slots)):
        note(text)
    return saved


def _image(target: Path, recording: Reader, engine: Engine) -> Tensor:
    with engine.open(whole_file(target)) as image:
        if (image.slots, image.samples, image.rate) != (
            recording.slots,
            recording.samples,
            recording.rate,
        ):
            raise ValueError(
                f"{target} must have the channels, length and rate of {recording.name}"
            )
        engine.is_short(image)  # or else it is refused
        return image.read()


def _check_destination(destination: Path, sources: Sequence[Path], mics: int) -> None:
    destination = destination.resolve()
    if not destination.exists():
        return
    if not destination.is_file():
        raise ValueError(f"cannot write {destination}: it exists and is not a regular file")
    if any(destination.samefile(source) for source in sources):
        raise ValueError(f"{destination} is the input; choose another name for the output")
    # An earlier output may go, but not what swapped arguments or a shell wildcard put in its place.
    existing = audio.shape(destination)
    if existing and existing[0] > 1:
        raise ValueError(f"{destination} is a multichannel recording; refusing to replace it")
    if existing and mics == 1:
        raise ValueError(
            f"{sources[0]} has one channel; refusing to replace {destination} by a copy"
        )
    # Other mono audio is left to `seal`, since it may be the same output from an earlier release.
    if not existing and destination.stat().st_size:
        raise ValueError(not_ours(destination))

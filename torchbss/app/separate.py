"""`torchbss separate`: one recording in, one file per source out."""

from pathlib import Path

from ..data import audio
from .config import Settings
from .recording import check_destination, describe, needs_target, note, note_gain, read, sources_of


def separate(source: Path, folder: Path, settings: Settings) -> None:
    if needs_target(settings):
        raise ValueError("preconditioner=oracle is for `torchbss enhance`")
    if not folder.is_dir() and (folder.exists() or folder.suffix.lower() in audio.FORMATS):
        raise ValueError(f"OUT_DIR must be a folder, got {folder}")
    recording = read(source, settings)
    mics, samples = recording.wave.shape
    paths = [folder / f"{source.stem}_source{index}.wav" for index in range(mics)]
    for path in paths:
        check_destination(path, [source], mics)

    sources = sources_of(recording, settings)
    gain = audio.headroom(sources)  # one for all, which keeps their levels comparable
    note_gain(gain)
    for path, wave in zip(paths, sources, strict=False):
        audio.write(path, recording._replace(wave=gain * wave[None]))
    for path in filter(Path.exists, paths[len(sources) :]):
        note(f"{path} is not from this run")
    names = ", ".join(path.name for path in paths[: len(sources)])
    print(
        f"wrote {names} to {folder}: {samples / recording.rate:.1f} s ({describe(settings, mics)})"
    )

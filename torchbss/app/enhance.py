"""`torchbss enhance`: one recording in, the talker out."""

from pathlib import Path

from ..data import audio
from .config import Settings
from .recording import check_destination, describe, needs_target, note_gain, read, sources_of


def enhance(source: Path, destination: Path, target: Path | None, settings: Settings) -> None:
    if needs_target(settings) != (target is not None):
        raise ValueError("preconditioner=oracle and --target FILE go together")
    audio.format_of(destination)
    recording = read(source, settings)
    mics, samples = recording.wave.shape
    image = None
    if target is not None:
        image, rate, _ = audio.read(target, settings.max_samples)
        if (image.shape, rate) != (recording.wave.shape, recording.rate):
            raise ValueError(f"{target} must have the channels, length and rate of {source}")
    check_destination(destination, [source] if target is None else [source, target], mics)

    talker = sources_of(recording, settings, image)[:1]
    note_gain(audio.write(destination, recording._replace(wave=talker)))
    seconds = samples / recording.rate
    print(f"wrote {destination}: {seconds:.1f} s, {mics} to 1 channel ({describe(settings, mics)})")

"""What the commands share: reading a recording, running it, and guarding the outputs."""

import math
import sys
from pathlib import Path

import torch
from torch import Tensor

from ..checks import MAX_MICS
from ..data import audio
from ..frontend import FrontEnd
from ..metrics import input_sir
from ..ops import backend_for
from ..separators import Fit, Status
from ..streaming import StreamingFrontEnd
from .config import Settings

NOTES = {
    Status.SILENT: "the recording is silent",
    Status.TOO_SHORT: "the recording is too short to enhance, so channel {reference} was copied",
    Status.DEAD_CHANNEL: "a dead channel was left out{dropped}",
    Status.BROKEN_CHANNEL: "a channel that crackles, clicks or drops out was left out{dropped}",
    Status.DEAD_REFERENCE: "the reference is unusable, so channel {reference} took its place",
    Status.ONE_CHANNEL: "only one channel is usable, so channel {reference} was copied",
    Status.DEPENDENT_CHANNEL: "a channel that only repeats others was left out",
    Status.NOT_CONVERGED: "separator.tol was not reached in separator.n_iter iterations",
}
STREAM_NOTES = {
    Status.SILENT: NOTES[Status.SILENT],
    Status.NONFINITE: "the input held NaN or infinity, which was taken as silence",
    Status.DEAD_CHANNEL: "a dead channel was left out",
    Status.DEAD_REFERENCE: "the reference channel was dead, so the first live one took its place",
}
TOO_LARGE = "the samples are too large to process in single precision"


def note(text: str) -> None:
    print(f"torchbss: note: {text}", file=sys.stderr)


def note_gain(gain: float) -> None:
    if gain < 1:
        note(f"the output was turned down by {-20 * math.log10(gain):.1f} dB so as not to clip")


def describe(settings: Settings, mics: int) -> str:
    backend = backend_for(settings.device, torch.complex64, mics)
    path = "plain torch" if backend == "torch" else f"{backend.capitalize()} kernels"
    return f"{type(settings.separator).__name__} on {settings.device}, {path}"


def needs_target(settings: Settings) -> bool:
    return getattr(settings.separator, "preconditioner", None) == "oracle"


def read(source: Path, settings: Settings) -> audio.Audio:
    recording = audio.read(source, settings.max_samples)
    mics = len(recording.wave)
    if mics > MAX_MICS:
        raise ValueError(f"{source} has {mics} channels; the limit is {MAX_MICS}")
    return recording


def check_destination(destination: Path, sources: list[Path], mics: int) -> None:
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


def sources_of(recording: audio.Audio, settings: Settings, target: Tensor | None = None) -> Tensor:
    """The outputs of a batch or an online separator, (source, sample)."""
    if len(recording.wave) == 1:
        note("the input has one channel, so there is nothing to separate")
    front = settings.front_end(recording.rate)
    if isinstance(front, StreamingFrontEnd):
        return _stream(front, recording.wave, settings)
    return run(front, recording.wave, target, settings).output[0]


@torch.inference_mode()
def run(front: FrontEnd, wave: Tensor, target: Tensor | None, settings: Settings) -> Fit:
    """Fit one recording, (mic, sample), and tell the user of anything unusual in it."""
    wave, keywords = wave[None].to(settings.device), {}
    if target is not None and needs_target(settings):
        target = target[None].to(settings.device)
        keywords["sir"] = input_sir(front.stft(target), front.stft(wave - target))
    fit = front.estimate(wave, None, settings.cue, **keywords)
    status = Status(int(fit.status))
    if Status.NONFINITE in status:
        raise ValueError(TOO_LARGE)
    if Status.DIVERGED in status:
        raise ValueError("the iteration diverged; try a smaller separator.step_size")
    dropped = f" (not used: {', '.join(map(str, fit.dropped[0].nonzero().flatten().tolist()))})"
    for flag, text in NOTES.items():
        if flag in status:
            note(text.format(reference=int(fit.reference), dropped=dropped))
    return fit


@torch.inference_mode()
def _stream(stream: StreamingFrontEnd, wave: Tensor, settings: Settings) -> Tensor:
    y, state = stream(wave[None].to(settings.device), None, settings.cue)
    if Status.NONFINITE.is_set(state.status):
        raise ValueError(TOO_LARGE)
    for flag, text in STREAM_NOTES.items():
        if flag.is_set(state.status):
            note(text)
    return torch.cat([y, stream.flush(state)], 2)[0]

"""A command's `- -`: raw samples from standard input to standard output, as they come."""

import os
import sys
from io import BufferedIOBase
from typing import cast

import torch
from torch import Tensor

from .._util.checks import MAX_MICS, check_count, check_range
from ..data import pcm
from ..data.audio import LEAST_RATE, MOST_RATE
from ..pipeline import StreamingFrontEnd
from ..separators import Status
from .config import Settings
from .notes import STREAM_NOTES, note

WARM_UP = 20  # hops
CLIPPED = "the output was clipped; lower the input's gain, or use --encoding f32le"


@torch.inference_mode()
def pipe(rate: int, channels: int, encoding: str, settings: Settings, outputs: int | None) -> None:
    """It writes the first so many `outputs`, or all."""
    stream = settings.front_end(check_count(rate, "--rate", LEAST_RATE, MOST_RATE))
    if not isinstance(stream, StreamingFrontEnd):
        raise ValueError("a pipe needs separator=online_speech, online_auxiva or online_ngiva")
    if settings.config["channels"] is not None or any(settings.config["output"].values()):
        raise ValueError("channels= and output.* are for files")
    check_range(channels, "--channels", f"[1, {MAX_MICS}]")
    if sys.stdin.isatty() or sys.stdout.isatty():
        raise ValueError("standard input and output carry raw samples, and must not be a terminal")
    # Kernels are loaded, or compiled, before the first samples rather than among them.
    stream(torch.ones(1, channels, WARM_UP * stream.stft.hop, device=settings.device))
    nothing, state = stream(torch.zeros(1, channels, 0, device=settings.device), None, settings.cue)
    note(f"output channels: {outputs or nothing.shape[1]}; latency: {stream.latency / rate:.3f} s")
    told, samples = set[str](), 0

    def write(y: Tensor, status: int) -> None:
        data, clipped = pcm.encode(y[0, :outputs], encoding)
        found = [text for flag, text in STREAM_NOTES.items() if flag & status] + [CLIPPED] * clipped
        for text in found:
            if text not in told:
                told.add(text)
                note(f"by {samples / rate:.1f} s, {text}")
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()

    try:
        try:
            for chunk in pcm.chunks(cast(BufferedIOBase, sys.stdin.buffer), channels, encoding):
                y, state = stream(chunk[None].to(settings.device), state)
                samples += chunk.shape[1]
                write(y, int(state.status) & ~Status.SILENT)
        finally:  # also after Ctrl-C, which is how a recording usually ends
            write(stream.flush(state), Status.OK)
    except BrokenPipeError:  # The reader has had enough. Keep Python from trying again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

"""The command line: corpora from disk to disk, start-up, and the memory of long runs."""

import contextlib
import io
import math
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import soundfile
import torch

from torchbss.app import cli
from torchbss.objectives import best_sdr

from ..peers import torchiva_chain
from ..timing import median_seconds
from .inputs import RATE, SCORED, Shape, record

COMMAND = [sys.executable, "-m", "torchbss"]

CORPORA = [
    Shape(batch=300, seconds=12, ragged=True),
    Shape(mics=2, batch=300, seconds=12, ragged=True),
    Shape(mics=16, batch=60, seconds=12, ragged=True),
    Shape(batch=600, seconds=1),
    Shape(seconds=600),
]


class Run(NamedTuple):
    """`torchbss enhance` beside a script of soundfile and torchiva's FIVE, without start-up."""

    corpus: str
    seconds: float
    times_real_time: float
    script_seconds: float
    speed_up: float
    sdr: float
    script_sdr: float


class Process(NamedTuple):
    command: str
    seconds: float
    megabytes: float


def write(folder, shape):
    """As 16-bit WAV."""
    folder.mkdir(parents=True)
    recording = record(shape, talkers=1)
    for k, (wave, length) in enumerate(zip(recording.wave, recording.lengths, strict=True)):
        soundfile.write(folder / f"{k}.wav", wave[:, :length].T, RATE)
    return recording


def read(path):
    return torch.from_numpy(soundfile.read(path, dtype="float32", always_2d=True)[0].T)[None]


@torch.inference_mode()
def corpus(home, shape, device, rounds):
    recording, ours, theirs = write(home / "in", shape), home / "ours", home / "theirs"
    theirs.mkdir()

    def command():
        shutil.rmtree(ours, ignore_errors=True)
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            settings = "separator=five", f"device={device}"
            assert cli.main(["enhance", str(home / "in"), str(ours), *settings]) == 0

    def script():
        for path in sorted((home / "in").iterdir()):
            output = torchiva_chain(read(path).contiguous().to(device))
            soundfile.write(theirs / path.name, output[0, 0].cpu(), RATE)

    own, peer = median_seconds([command, script], device, rounds)
    talker = recording.talkers[..., -SCORED:]
    sdr = (float(best_sdr(read(out / "0.wav")[..., -SCORED:], talker)) for out in (ours, theirs))
    return Run(str(shape), own, int(recording.lengths.sum()) / RATE / own, peer, peer / own, *sdr)


def processes(home, device):
    """Whole commands, from their start to their end. The hour takes 3 GB of disk."""
    write(home / "few", Shape(batch=200, ragged=True))
    (home / "many").mkdir()
    for k in range(2000):
        os.link(home / f"few/{k % 200}.wav", home / f"many/{k}.wav")
    with soundfile.SoundFile(home / "hour.wav", "w", RATE, 8) as file:
        for minute in record(Shape(mics=8, batch=1, seconds=64), talkers=1).wave.expand(57, -1, -1):
            file.write((minute + 3e-4 * torch.randn_like(minute)).T)

    def run(verb, source, out):
        blind = "separator=five" if verb == "enhance" else "separator=auxiva"
        return [*COMMAND, verb, home / source, home / out, f"device={device}", blind]

    lines = {
        "python -c 'import torch'": [sys.executable, "-c", "import torch"],
        "torchbss --help": [*COMMAND, "--help"],
        "enhance, one file of 8 s": run("enhance", "few/0.wav", "one.wav"),
        "enhance, 200 utterances": run("enhance", "few", "few-out"),
        "enhance, 2000 utterances": run("enhance", "many", "many-out"),
        "enhance, one hour of 8 channels": run("enhance", "hour.wav", "talker.wav"),
        "separate, the same into 8 sources": run("separate", "hour.wav", "sources"),
    }
    for name, line in lines.items():
        start, peak = time.perf_counter(), peak_megabytes(line)
        taken = time.perf_counter() - start
        yield Process(name, taken, peak if taken > 0.5 else math.nan)  # or too short to sample


def peak_megabytes(command):
    """The most that the command has resident, plus what its workers hold apart from it."""

    def held(pid, kinds=("Rss:",)):
        try:
            lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
            workers = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        except OSError:
            return 0
        own = sum(int(line.split()[1]) for line in lines if line.startswith(kinds))
        return own + sum(held(worker, ("Private_Clean:", "Private_Dirty:")) for worker in workers)

    quiet, peak = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}, 0
    with subprocess.Popen(command, **quiet) as process:
        while process.poll() is None:
            peak = max(peak, held(process.pid))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.1)
    assert process.returncode == 0
    return peak * 1024 / 1e6

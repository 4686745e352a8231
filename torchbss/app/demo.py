"""`torchbss demo`: simulate a scene, enhance it, and show the result."""

import os
from io import BytesIO
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

from ..data import audio, files
from ..data.ownership import HEADER, SEAL, UNSEALED, seal
from ..data.scenes import demo_scene
from ..linalg import abs2
from ..metrics import snr_improvement
from ..pipeline.frontend import FrontEnd
from ..separators import Status
from ..stages.stft import STFT
from .config import Settings
from .engine import Engine, check
from .notes import note, status_notes

RANGE = 60  # dB shown in the picture


def demo(folder: Path, settings: Settings) -> None:
    target, noise, rate = demo_scene()
    mixture, front = target + noise, settings.front_end(rate)
    if not isinstance(front, FrontEnd):
        raise ValueError("the demo scores one fixed filter, so it needs a batch separator")
    paths = [folder / f"{name}.wav" for name in ("mixture", "before", "after")]
    picture = folder / "before_after.png"
    for path in filter(os.path.lexists, [*paths, picture]):
        if not _is_from_a_demo(path, mixture.shape[1]):
            raise ValueError(
                f"{path} is not from an earlier demo; choose another folder with --out"
            )
    print(f"Scene: synthetic speech at 0 dB SNR in a simulated room, {len(mixture)} microphones.")
    engine = Engine(settings)
    print(f"Enhancing with {engine.describe(len(mixture))} (compiled on first use).", flush=True)
    fit = engine.fit(front, [mixture], settings.cue, target)
    check(status := Status(int(fit.status)))
    mic, enhanced = int(fit.reference), fit.output[0, 0]
    for text in status_notes(status, mic, fit.dropped[0].nonzero().flatten().tolist()):
        note(text)
    gain = snr_improvement(fit.demix, target[None], noise[None], front.stft, mic)[0, 0]
    print(f"SNR improvement: {gain:.1f} dB" + bool(front.postfilter) * ", before the post-filter")

    panels = {
        f"Before: microphone {mic}": mixture[mic],
        f"After: SNR improved by {gain:.1f} dB": enhanced,
        "The talker alone (synthetic speech)": target[mic],
    }
    spectrograms(panels, rate).savefig(drawn := BytesIO(), dpi=100, format="png")
    comment = f"{UNSEALED}, with the picture {files.sha256(BytesIO(drawn.getvalue()))}"
    level = audio.headroom(float(torch.cat([mixture, enhanced[None]]).abs().max()))  # for all
    for path, wave in zip(paths, (mixture, mixture[mic, None], enhanced[None]), strict=True):
        audio.write(path, audio.Audio(level * wave, rate), check=seal, comment=comment)
    files.write(picture, drawn.getvalue())
    print(f"Wrote mixture.wav, before.wav, after.wav and before_after.png to {folder}")


def _is_from_a_demo(path: Path, samples: int) -> bool:
    """As far as can be told before the work. `seal` looks at the audio again."""
    if path.suffix == ".png":
        if not path.is_file() or not _is_from_a_demo(sound := path.with_name("after.wav"), samples):
            return False
        content, header = path.read_bytes(), sound.read_bytes()[:HEADER]
        if not SEAL.search(header):  # 0.4.0 left no hashes.
            return b"Matplotlib" in content[:HEADER]
        return files.sha256(BytesIO(content)).encode() in header
    return (audio.shape(path) or (0, 0))[1] == samples


def spectrograms(panels: dict[str, Tensor], rate: int) -> Figure:
    """Waveforms of one length, one above the other, on one colour scale."""
    waves = torch.stack([*panels.values()])
    power = abs2(STFT()(waves[None])[0])
    decibels = 10 * (power / power.max()).clamp_min(1e-12).log10()
    figure = Figure(figsize=(9, 2.2 * len(panels)), layout="constrained")
    axes = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    extent = 0, waves.shape[1] / rate, 0, rate / 2000
    for axis, title, panel in zip(axes, panels, decibels.unbind(1), strict=True):
        image = axis.imshow(panel.numpy(), "magma", aspect="auto", origin="lower", extent=extent)
        image.set_clim(-RANGE, 0)
        axis.set(title=title, ylabel="Frequency (kHz)")
    axes[-1].set_xlabel("Time (s)")
    figure.colorbar(image, ax=axes, label="Level (dB)", aspect=40)
    return figure

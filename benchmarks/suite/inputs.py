"""The sizes that are timed, and a simulated recording of each."""

import math
from functools import cache
from typing import NamedTuple

import torch

from torchbss.data import audio
from torchbss.data.scenes import SPEECH, Stage, levelled, machine, simulate

RATE = 16000
SCORED = 8 * RATE  # Quality is that of the first item's last samples.


class Shape(NamedTuple):
    mics: int = 6
    batch: int = 1
    seconds: float = 8
    n_fft: int = 512  # The hop is a quarter of it.
    ragged: bool = False  # whether lengths go down to a quarter of `seconds`

    @classmethod
    def parse(cls, text):
        """From "mics=2,seconds=0.5", or "standard"."""
        pairs = [] if text == "standard" else [part.split("=") for part in text.split(",")]
        if unknown := {pair[0] for pair in pairs} - {*cls._fields}:
            raise ValueError(unknown)
        return cls(**{key: (float if key == "seconds" else int)(value) for key, value in pairs})

    def __str__(self):
        pairs = zip(self._fields, self, Shape(), strict=True)
        return ",".join(f"{key}={own:g}" for key, own, usual in pairs if own != usual) or "standard"


# One axis at a time around the standard utterance, and then the corners.
SHAPES = [
    Shape(),
    *(Shape(mics=mics) for mics in (2, 4, 8, 16)),
    *(Shape(n_fft=n_fft) for n_fft in (256, 1024, 4096)),
    *(Shape(seconds=seconds) for seconds in (1, 60, 600)),
    Shape(batch=8),
    Shape(batch=8, ragged=True),
    Shape(batch=64, seconds=2),
    Shape(mics=2, seconds=1),
    Shape(mics=2, batch=64, seconds=1),
]
FEW_SHAPES = [Shape(), Shape(mics=2), Shape(seconds=1), Shape(batch=8, ragged=True)]


class Recording(NamedTuple):
    wave: torch.Tensor  # (batch, mic, sample)
    lengths: torch.Tensor
    talkers: torch.Tensor  # (1, talker, sample) at the first microphone of the first item

    def first(self, items, samples):
        lengths = self.lengths[:items].clamp_max(samples)
        return Recording(self.wave[:items, :, :samples], lengths, self.talkers[..., :samples])


@cache
def scene(mics, talkers, seed):
    """Images (source, mic, sample) on a ring of 20 cm: one talker at 0 dB SNR, or two at 15."""
    generator = torch.Generator().manual_seed(seed)
    first, second = (audio.read(path)[0][0] for path in sorted(SPEECH.glob("*.flac"))[::-1])
    speech = torch.stack([voice.repeat(2)[:SCORED] for voice in (first, second)])
    babble = [speech[1].roll(k * SCORED // 3) for k in range(3 * (talkers == 1))]
    noises = [*babble, *(machine(SCORED, generator) for _ in range(5))]
    angles = (2 * math.pi * k / mics for k in range(mics))
    ring = [(0.1 * math.cos(angle), 0.0, 0.1 * math.sin(angle)) for angle in angles]
    stage = Stage(ring, snr=(15.0 * (talkers - 1),) * 2)
    return simulate(speech[:talkers], map(levelled, noises), RATE, generator, stage)


def record(shape, talkers, seed=0):
    """The scene over and over, from another start in each item, with hiss that never repeats."""
    images, samples = scene(shape.mics, talkers, seed), round(shape.seconds * RATE)
    generator = torch.Generator().manual_seed(seed)
    times = (torch.arange(samples) + RATE // 2 + 3001 * torch.arange(shape.batch)[:, None]) % SCORED
    wave = images.sum(0)[:, times].transpose(0, 1).contiguous()
    wave += 3e-4 * torch.randn(wave.shape, generator=generator)
    lengths = torch.linspace(samples, samples / 4 if shape.ragged else samples, shape.batch).long()
    return Recording(wave, lengths, images[None, :talkers, 0, times[0]])

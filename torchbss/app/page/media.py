"""Spectrograms and sound as data URLs. A recording is read in chunks, however long it is."""

from base64 import b64encode
from collections.abc import Iterator, Sequence
from io import BytesIO
from typing import NamedTuple

import soundfile
import torch
from matplotlib.image import imsave
from torch import Tensor

from ...data.resampling import resampled
from ...data.utterance import Reader
from ...linalg import abs2
from ...stages.stft import STFT, frame_length

CHUNK, CHUNK_SECONDS = 1 << 22, 30  # The first is channels times samples.
COLUMNS = 1200  # of a spectrogram, at most
FRAME = 0.032  # seconds
RANGE = 70  # dB from the brightest colour to black
PEAK = 0.9  # of the loudest of the sounds that are compared
MP3 = {"format": "MP3", "bitrate_mode": "CONSTANT", "compression_level": 0.6}

Span = tuple[float, float]  # seconds from the utterance's start


class Sound(NamedTuple):
    """One channel of an open utterance."""

    label: str
    reader: Reader
    channel: int = 0  # an index into the reader's
    gain: float = 1.0

    def chunks(self, span: Span, rate: int) -> Iterator[Tensor]:
        """(1, sample) at this rate."""
        own = (self.gain * wave[self.channel, None] for wave in chunks(self.reader, span))
        return (wave for wave in resampled(own, self.reader.rate, rate) if wave.numel())


def chunks(reader: Reader, span: Span | None = None) -> Iterator[Tensor]:
    """(mic, sample), without the utterance's context."""
    kept = reader.kept
    if span is not None:
        kept = kept[round(span[0] * reader.rate) : round(span[1] * reader.rate)]
    size = min(CHUNK // len(reader.slots), CHUNK_SECONDS * reader.rate)
    for start in kept[::size]:
        yield reader.read(start, min(start + size, kept.stop))


def spectrograms(sounds: Sequence[Sound], span: Span, rate: int) -> list[str]:
    """On one colour scale, with frequency upwards to half the `rate`."""
    levels = [10 * _power(sound, span, rate).clamp_min(1e-20).log10() for sound in sounds]
    top = max(-100.0, *(float(level.max()) for level in levels))  # Silence stays black.
    found = []
    for level in levels:
        imsave(image := BytesIO(), level.numpy(), top - RANGE, top, "magma", "webp", "lower")
        found.append(_url("image/webp", image))
    return found


def _power(sound: Sound, span: Span, rate: int) -> Tensor:
    """(freq, column), each the mean of the frames that fall in it."""
    stft, samples = STFT.with_defaults(frame_length(FRAME, rate), None, None), 0
    total = max(round((span[1] - span[0]) * rate), 1)
    columns = min(max(total // stft.hop, 1), COLUMNS)
    sums, counts = torch.zeros(stft.n_fft // 2 + 1, columns).double(), torch.zeros(columns)
    for wave in sound.chunks(span, rate):
        power = abs2(stft(wave[None])[0, :, 0].to(torch.complex128))
        centres = samples + stft.hop * torch.arange(power.shape[1])
        column = (centres * columns // total).clamp_max(columns - 1)
        sums.index_add_(1, column, power)
        counts += column.bincount(minlength=columns)
        samples += wave.shape[1]
    return sums / counts.clamp_min(1)


def clips(sounds: Sequence[Sound], span: Span, rate: int) -> list[str]:
    """At one gain, so that their levels can be compared."""
    waves = [torch.cat([torch.zeros(1, 1), *sound.chunks(span, rate)], 1)[0] for sound in sounds]
    gain = PEAK / max(1e-4, *(float(wave.abs().max()) for wave in waves))
    found = []
    for wave in waves:
        soundfile.write(clip := BytesIO(), (gain * wave).numpy(), rate, **MP3)
        found.append(_url("audio/mpeg", clip))
    return found


def _url(kind: str, content: BytesIO) -> str:
    return f"data:{kind};base64,{b64encode(content.getvalue()).decode()}"

"""Binaural: two talkers through the measured responses of a dummy head."""

import numpy as np
from numpy.random import Generator
from scipy.signal import fftconvolve

from .recordings import Recordings, distinct, excerpt, read
from .scene import Scene

RATE, SECONDS = 8000, 150
AZIMUTHS = 0, 45


def binaural(data: Recordings, index: int, rng: Generator) -> Scene:
    talkers = sorted({path.name.split("-")[0] for path in data.listed("test-other", "*.flac")})
    images = []
    for talker, azimuth in zip(distinct(talkers, 2, rng), AZIMUTHS, strict=True):
        parts = [read(path, RATE)[0] for path in data.listed("test-other", f"{talker}-*.flac")]
        speech = excerpt(np.concatenate(parts), SECONDS * RATE, rng)
        response = read(data.listed("responses", f"{azimuth}deg_16k.wav")[0], RATE)
        image = fftconvolve(speech[None], response)[:, : len(speech)]
        images.append(image / image.std())
    return Scene("room_b", np.stack(images), rate=RATE)

"""Everyday arrays, on a table in a simulated room.

pyroomacoustics simulates these rooms. The speech prior was trained in those of
`torchbss.data.rooms`, so it is scored on a simulator that it has not heard.
"""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyroomacoustics as pra
from numpy.random import Generator
from scipy.signal import fftconvolve

from torchbss.cues import SPEED_OF_SOUND

from .recordings import RATE, excerpt, read

HISS = -45  # dB, of the microphones' own noise against the speech


def circle(count: int, radius: float) -> np.ndarray:
    angles = 2 * np.pi * np.arange(count) / count
    return radius * np.stack([np.cos(angles), np.sin(angles), 0 * angles], 1)


# Metres from the array's centre, (mic, 3).
ARRAYS = {
    "pair2": circle(2, 0.04),
    "puck4": circle(4, 0.032),
    "bar4": np.outer([-0.113, 0.036, 0.076, 0.113], [1, 0, 0]),
    "disc7": np.concatenate([np.zeros((1, 3)), circle(6, 0.0425)]),
    "ring8": circle(8, 0.1),
}


class Room:
    """A random room with an array near its middle, whose gains are off by up to 1 dB.

    Making one seeds the global generators that pyroomacoustics draws from.
    """

    def __init__(self, mics: np.ndarray, rng: Generator) -> None:
        np.random.seed(rng.integers(2**31))
        pra.random.seed(int(rng.integers(2**31)))
        self.size, self.rng = rng.uniform([4.5, 4, 2.5], [8, 7, 3.2]), rng
        self.absorption, self.order = pra.inverse_sabine(rng.uniform(0.2, 0.7), self.size)
        self.centre = np.append(self.size[:2] * rng.uniform(0.4, 0.6, 2), 0.9)
        self.mics = self.centre + mics
        self.gains = 10 ** (rng.uniform(-1, 1, (len(mics), 1)) / 20)

    def place(self, azimuth: float, distance: float, height: float = 0.35) -> np.ndarray:
        """A point so far from the array, or as far as the walls allow."""
        offset = np.array([distance * np.cos(azimuth), distance * np.sin(azimuth), height])
        return np.clip(self.centre + offset, 0.4, self.size - 0.4)

    def hear(self, sound: np.ndarray, place: np.ndarray, order: int = 40) -> np.ndarray:
        """The image (mic, sample) of a sound, with at most `order` reflections."""
        room = pra.ShoeBox(
            self.size,
            fs=RATE,
            materials=pra.Material(self.absorption),
            max_order=min(self.order, order),
            use_rand_ism=True,
        )
        room.add_microphone_array(self.mics.T).add_source(place).compute_rir()
        taps = min(len(mic[0]) for mic in room.rir)
        response = self.gains * np.stack([mic[0][:taps] for mic in room.rir])
        return fftconvolve(sound[None], response)[:, : len(sound)]

    def dry(self, sound: np.ndarray, places: Iterable[np.ndarray]) -> np.ndarray:
        """The sound without the room, a millisecond before any microphone hears it."""
        nearest = min(np.linalg.norm(self.mics - place, axis=1).min() for place in places)
        flight = int(RATE * nearest / SPEED_OF_SOUND)
        delay = flight + pra.constants.get("frac_delay_length") // 2 - RATE // 1000
        return np.pad(sound, (delay, 0))[: len(sound)]

    def noise(self, paths: Iterable[Path], length: int, snr: float) -> np.ndarray:
        """Each recording from a random place, together `snr` dB under unit power, and hiss."""
        rng, total = self.rng, np.zeros((len(self.mics), length))
        for path in paths:
            place = self.place(*rng.uniform([0, 1.5, -0.5], [2 * np.pi, 4, 1.3]))
            sound = excerpt(read(path)[0], length + RATE, rng)
            total += self.hear(sound, place, 20)[:, RATE:]  # The first second fills the room.
        hiss = 10 ** (HISS / 20) * rng.standard_normal(total.shape)
        return total / total.std() * 10 ** (-snr / 20) + hiss

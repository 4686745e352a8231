"""Tablet, Faulty and Rival: six microphones placed as on the CHiME tablet, which faces +y."""

import numpy as np
import pyroomacoustics as pra
from numpy.random import Generator
from scipy.signal import lfilter

from torchbss.data.scenes import TABLET

from .recordings import RATE, Recordings, distinct, excerpt, pick, read
from .scene import Scene

# The noise recordings of each environment, and its number of background talkers.
ENVIRONMENTS = {
    "cafe": (["coffee-shop.ogg"], 5),
    "street": (["city.ogg", "wind.ogg"], 0),
    "kitchen": (["doing_the_dishes.wav", "exercise_bike.wav"], 0),
    "train": (["train.ogg", "exercise_bike.wav"], 2),
}
NOISE_PLACES = 10
RIVAL_SECONDS = 6


def _room(rng: Generator) -> tuple[pra.ShoeBox, np.ndarray, np.ndarray]:
    """A room with the tablet in it, its size, and the tablet's centre."""
    size = rng.uniform([6, 5, 2.8], [10, 8, 3.5])
    absorption, order = pra.inverse_sabine(rng.uniform(0.2, 0.4), size)
    room = pra.ShoeBox(size, fs=RATE, materials=pra.Material(absorption), max_order=min(order, 17))
    centre = np.append(size[:2] * rng.uniform(0.4, 0.6, 2), 1.2)
    room.add_microphone_array((centre + TABLET).T)
    return room, size, centre


def tablet(data: Recordings, index: int, rng: Generator) -> Scene:
    """The sources are the talker and all the noise."""
    path, text = pick(data.test_other, rng)
    speech = read(path)[0]
    name = [*ENVIRONMENTS][index % len(ENVIRONMENTS)]
    noises, talkers = ENVIRONMENTS[name]
    paths = distinct(data.listed("talkers"), talkers, rng)
    for k in range(NOISE_PLACES - talkers):
        paths += data.listed("ambient", noises[k % len(noises)])

    room, size, centre = _room(rng)
    sway = rng.uniform(-1, 1, 3) * [0.06, 0.08, 0.06]
    room.add_source(centre + np.array([0, 0.4, 0]) + sway, speech)
    for path in paths:
        while np.linalg.norm((place := rng.uniform(0.3, size - 0.3)) - centre) < 1.5:
            pass
        gain = 10 ** (rng.uniform(-6, 6) / 20)
        room.add_source(place, gain * excerpt(read(path)[0], len(speech), rng))

    images = room.simulate(return_premix=True)[..., : len(speech)]
    target, noise = images[0], images[1:].sum(0)
    noise += 0.01 * noise.std() * rng.standard_normal(noise.shape)
    return Scene(name, np.stack([target / target.std(), noise / noise.std()]), text)


def faulty(data: Recordings, index: int, rng: Generator) -> Scene:
    """A Tablet scene, with the damage to one microphone as a third source."""
    scene = tablet(data, index, rng)
    mic, length = rng.integers(len(TABLET)), scene.images.shape[-1]
    heard = scene.images[:, mic].sum(0)

    def held(seconds: float, low: float = 0, high: float = 1) -> np.ndarray:
        """A uniform random value that changes every so many seconds."""
        size = int(seconds * RATE)
        return np.repeat(rng.uniform(low, high, length // size + 1), size)[:length]

    hiss = lfilter([0.3], [1, -0.95], rng.standard_normal(length))
    name = ("crackle", "clicks", "dropouts")[index % 3]
    if name == "crackle":
        broken = heard + 5 * hiss * 10 ** (held(0.04, -30, 10) / 20)
    elif name == "clicks":
        broken = 1e-3 * heard + hiss * (held(0.005) < 0.02)
    else:
        broken = heard * np.where(held(0.05) < 0.15, 0.03, 1)
    damage = np.zeros_like(scene.images[:1])
    damage[0, mic] = broken - heard
    return Scene(name, np.concatenate([scene.images, damage]), scene.text)


def rival(data: Recordings, index: int, rng: Generator) -> Scene:
    """The sources are the talker in front, the talker to one side, and the microphones' hiss."""
    (room, _, centre), length = _room(rng), RIVAL_SECONDS * RATE
    paths = distinct(data.listed("talkers"), 2, rng)
    azimuths = np.deg2rad([rng.uniform(-5, 5), (-1) ** index * rng.uniform(40, 80)])
    for path, azimuth in zip(paths, azimuths, strict=True):
        place = centre + np.array([np.sin(azimuth), np.cos(azimuth), 0])
        room.add_source(place, excerpt(read(path)[0], length, rng))
    images = room.simulate(return_premix=True)[..., :length]
    images /= images.std(axis=(1, 2), keepdims=True)
    return Scene("rival", np.concatenate([images, 0.1 * rng.standard_normal(images[:1].shape)]))

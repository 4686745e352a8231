"""Anywhere and Walking: one talker and a noise, heard by each array in turn."""

import numpy as np
from numpy.random import Generator

from .recordings import RATE, Recordings, pick, read
from .rooms import ARRAYS, Room
from .scene import Scene

SNRS = 0, 5, 10, 20, 30
AMBIENT_PLACES = 8
STEP, STEP_SAMPLES = 0.03, RATE // 10  # metres and samples between a walker's places: 0.3 m/s


def anywhere(data: Recordings, index: int, rng: Generator) -> Scene:
    """Every 50 scenes hold each pairing of array, SNR and kind of noise."""
    noise, snr = ("ambient", "event")[index // 25 % 2], SNRS[index // 5 % 5]
    return _scene(data, index, rng, noise, snr, walks=False)


def walking(data: Recordings, index: int, rng: Generator) -> Scene:
    return _scene(data, index, rng, "ambient", 5, walks=True)


def _scene(
    data: Recordings, index: int, rng: Generator, noise: str, snr: int, walks: bool
) -> Scene:
    array = [*ARRAYS][index % len(ARRAYS)]
    room = Room(ARRAYS[array], rng)
    path, text = pick(pick(data.test_clean, rng), rng)
    speech = np.pad(read(path)[0], (0, RATE // 4))
    azimuth, distance = rng.uniform(0, 2 * np.pi), rng.uniform(0.7, 1.5 if walks else 2.5)
    if walks:
        steps = range(len(speech) // STEP_SAMPLES + 2)
        places = [room.place(azimuth + STEP * step / distance, distance) for step in steps]
        target = _walk(room, speech, places)
    else:
        places = [room.place(azimuth, distance)]
        target = room.hear(speech, places[0])
    if noise == "ambient":
        paths = [pick(data.listed("ambient"), rng)] * AMBIENT_PLACES
    else:
        category = pick(data.listed("events"), rng).name
        paths = [pick(data.listed("events", f"{category}/[!.]*"), rng)]
    images = np.stack([target / target.std(), room.noise(paths, len(speech), snr)])
    dry = room.dry(speech / speech.std(), places)[None]
    return Scene(f"{array}_{noise}_{snr}", images, text, dry=dry, mics=ARRAYS[array])


def _walk(room: Room, speech: np.ndarray, places: list[np.ndarray]) -> np.ndarray:
    """The image of speech that fades from each place to the next."""
    position, image = np.arange(len(speech)) / STEP_SAMPLES, np.zeros((len(room.mics), len(speech)))
    for step, place in enumerate(places):
        image += room.hear(np.maximum(0, 1 - abs(position - step)) * speech, place, 17)
    return image

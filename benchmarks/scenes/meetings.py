"""Meeting, Varied and Crowded: seated talkers who take turns. The last source is the noise."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from .recordings import RATE, Recordings, Utterance, distinct, pick, read
from .rooms import ARRAYS, Room
from .scene import Scene

LAST_START = 115  # seconds
PAUSE = 0.5  # seconds before the first turn and after the last
NOISE_PLACES = 4


class Plan(NamedTuple):
    array: str
    talkers: int = 4
    snr: float = 20
    pace: tuple[float, float] = 0.6, 1.05  # The next turn starts after such a share of this one.
    spread: float = 0  # the most dB between two talkers
    shift: float = 0  # the most metres from their seat along each axis, drawn for each turn
    first_round: bool = True  # Everyone speaks once before anyone speaks twice.


class Turn(NamedTuple):
    talker: int
    start: float
    speech: np.ndarray
    text: str

    @property
    def end(self) -> float:
        return self.start + len(self.speech) / RATE

    def track(self, length: int) -> np.ndarray:
        before = int(self.start * RATE)
        return np.pad(self.speech, (before, length - before - len(self.speech)))


def meeting(data: Recordings, index: int, rng: Generator) -> Scene:
    array = ("disc7", "ring8", "puck4", "disc7", "bar4")[index % 5]
    return _scene(data, Plan(array, first_round=False), rng)


def varied(data: Recordings, index: int, rng: Generator) -> Scene:
    """Every 16 scenes hold one to eight talkers who sit still, and then as many who shift."""
    array, snr = [*ARRAYS][index % 5], (10, 20, 30)[index % 3]
    plan = Plan(array, 1 + index % 8, snr, spread=6, shift=0.05 * (index // 8 % 2))
    return _scene(data, plan, rng)


def crowded(data: Recordings, index: int, rng: Generator) -> Scene:
    return _scene(data, Plan([*ARRAYS][index % 5], 4 + index % 5, pace=(0.5, 0.5)), rng)


def _turns(talkers: list[list[Utterance]], plan: Plan, rng: Generator) -> list[Turn]:
    turns: list[Turn] = []
    ends, start, talker = [0.0] * len(talkers), PAUSE, 0
    while start < LAST_START:
        others = [k for k in range(len(talkers)) if k != talker] or [talker]
        if plan.first_round:
            others = [k for k in others if not ends[k]] or others
        if not (silent := [k for k in others if ends[k] < start]):
            start = min(ends[k] for k in others) + PAUSE
            continue
        talker = pick(silent, rng)
        path, text = pick(talkers[talker], rng)
        speech = read(path)[0]
        turns.append(Turn(talker, start, speech / speech.std(), text))
        ends[talker] = turns[-1].end
        start += len(speech) / RATE * rng.uniform(*plan.pace)
    return turns


def _seated(
    room: Room, turns: list[Turn], length: int, seat: np.ndarray, shift: float
) -> tuple[np.ndarray, np.ndarray]:
    """The image and the dry track of one talker's turns."""
    track = sum((turn.track(length) for turn in turns), np.zeros(length))
    if not shift:
        return room.hear(track, seat), room.dry(track, [seat])
    places = seat + room.rng.uniform(-shift, shift, (len(turns), 3))
    image = np.zeros((len(room.mics), length))
    for turn, place in zip(turns, places, strict=True):
        image += room.hear(turn.track(length), place)
    return image, room.dry(track, [seat, *places])


def _scene(data: Recordings, plan: Plan, rng: Generator) -> Scene:
    room, count = Room(ARRAYS[plan.array], rng), plan.talkers
    turns = _turns(distinct(data.test_clean, count, rng), plan, rng)
    length = int((max(turn.end for turn in turns) + PAUSE) * RATE)
    first, positions = rng.uniform(0, 2 * np.pi), np.arange(count) + rng.uniform(-0.3, 0.3, count)
    seats = [room.place(first + 2 * np.pi / count * k, rng.uniform(0.8, 1.8)) for k in positions]
    images, dry = np.empty((count + 1, len(room.mics), length)), np.empty((count, length))
    for talker, seat in enumerate(seats):
        own = [turn for turn in turns if turn.talker == talker]
        images[talker], dry[talker] = _seated(room, own, length, seat, plan.shift)
        if plan.spread:
            images[talker] *= 10 ** (-rng.uniform(0, plan.spread) / 20)
    images[:-1] /= images[:-1].sum(0).std()
    images[-1] = room.noise([pick(data.listed("ambient"), rng)] * NOISE_PLACES, length, plan.snr)
    texts, times = [turn.text for turn in turns], [(t.talker, t.start, t.end) for t in turns]
    return Scene(plan.array, images, texts, dry=dry, mics=ARRAYS[plan.array], turns=times)

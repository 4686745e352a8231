"""A scene and its file."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchbss.data.files import replacing
from torchbss.data.scenes import LEVEL

from .recordings import RATE


class Scene(NamedTuple):
    """What the microphones hear of each source, with the speech at about unit power."""

    name: str
    images: np.ndarray  # (source, mic, sample), the talkers first. Their sum is the recording.
    text: str | list[str] = ""  # in a meeting, one for each turn
    rate: int = RATE
    dry: np.ndarray | None = None  # (talker, sample), without the room
    mics: np.ndarray | None = None  # (mic, 3), in metres
    turns: list[tuple[int, float, float]] | None = None  # (talker, start, end), in seconds

    def save(self, folder: Path, index: int) -> None:
        """As INDEX_NAME.npz, in single precision and at the level of a recording."""
        parts: dict[str, Any] = {k: v for k, v in self._asdict().items() if v is not None}
        for key in parts.keys() & {"images", "dry"}:
            parts[key] = (LEVEL * parts[key]).astype(np.float32)
        with replacing(folder / f"{index:03d}_{parts.pop('name')}.npz") as file:
            np.savez(file, **parts)

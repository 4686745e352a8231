"""Input for the speech recognition pipelines of transformers."""

from os import PathLike
from pathlib import Path
from typing import Any

from ..cues import Cue
from ..data.utterance import Reader, Track, Utterance
from ..pipeline import FrontEnd
from .arrays import enhance


def enhanced(
    path: str | PathLike[str], front: FrontEnd | None = None, cue: Cue | None = None
) -> dict[str, Any]:
    """The speech in a multichannel file, for one call of a pipeline, which resamples it.

    Given the file itself, a pipeline would average its channels. `front` is as for `enhance`.
    """
    with Reader(Utterance(str(path), str(path), (Track(Path(path)),))) as reader:
        speech = enhance(reader.read().T.numpy(), reader.rate, front, cue)
    if speech.ndim > 1:
        raise ValueError(f"a pipeline takes one talker, but the front end gives {speech.shape[1]}")
    return {"raw": speech, "sampling_rate": reader.rate}

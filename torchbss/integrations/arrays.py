"""A NumPy array in, a NumPy array out."""

from functools import lru_cache
from itertools import chain

import numpy as np
import torch

from .._util.checks import MAX_MICS, check_range
from ..cues import Cue
from ..pipeline import BlockwiseFrontEnd, FrontEnd


@torch.inference_mode()
def enhance(
    samples: np.ndarray, sample_rate: float, front: FrontEnd | None = None, cue: Cue | None = None
) -> np.ndarray:
    """The speech in a recording of any length: (sample, channel) to (sample,), as float32.

    Args:
        samples: As `soundfile.read` gives them. Signed integers are scaled to a full scale of one.
        front: By default `FrontEnd()` at this rate, on the CPU. It runs on the device that it is
            on. If it has several outputs, the result is (sample, source).
    """
    wave = torch.from_numpy(_channels_first(np.asarray(samples)))
    front = _default(check_range(sample_rate, "sample_rate")) if front is None else front
    blockwise = BlockwiseFrontEnd(front)
    if front.sample_rate != sample_rate:
        raise ValueError(
            f"the audio is at {sample_rate} Hz, but the front end is for {front.sample_rate} Hz"
        )
    device = next(chain(front.parameters(), front.buffers()), wave).device
    return blockwise(wave[None].to(device), cue)[0].T.squeeze(1).cpu().numpy()


@lru_cache(maxsize=4)
@torch.inference_mode(False)
def _default(sample_rate: float) -> FrontEnd:
    return FrontEnd(sample_rate=sample_rate).eval()


def _channels_first(samples: np.ndarray) -> np.ndarray:
    if samples.dtype.kind not in "fi":
        raise TypeError(f"samples must be floats or signed integers, got {samples.dtype}")
    columns = samples[:, None] if samples.ndim == 1 else samples
    if columns.ndim != 2 or not columns.size or columns.shape[1] > MAX_MICS:
        raise ValueError(
            f"samples must have axes (sample, channel), with 1 to {MAX_MICS} channels; "
            f"got shape {samples.shape}"
        )
    wave = np.array(columns.T, np.float32, order="C")
    if not np.isfinite(wave).all():
        raise ValueError("the samples hold NaN or infinity")
    return wave / -np.iinfo(samples.dtype).min if samples.dtype.kind == "i" else wave

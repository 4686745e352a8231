"""Enhancing Lhotse's cuts. Needs the extra `torchbss[lhotse]`."""

from copy import copy
from dataclasses import dataclass
from io import BytesIO

import soundfile
from lhotse import CutSet, MonoCut, Recording
from lhotse.array import TemporalArray
from lhotse.cut import Cut
from lhotse.cut.data import DataCut
from lhotse.utils import fastcopy

from ..pipeline import FrontEnd
from .arrays import enhance


@dataclass
class Enhance:
    """From a cut with several channels to a `MonoCut` that holds the speech in memory.

    It also maps over a `CutSet`, lazily if the set is lazy, and so serves in a dataset's
    `cut_transforms`. A cut keeps its id, duration, supervisions and custom fields. It loses its
    features, which were those of the noisy audio.

    Args:
        front: As for `torchbss.enhance`, with one output.
    """

    front: FrontEnd | None = None

    def __call__(self, cuts: Cut | CutSet) -> MonoCut | CutSet:
        if isinstance(cuts, CutSet):
            return cuts.map(self)
        cut = cuts
        if not cut.has_recording:
            raise ValueError(f"cut {cut.id} has no recording to enhance")
        speech = enhance(cut.load_audio().T, cut.sampling_rate, self.front)
        if speech.ndim > 1:
            raise ValueError(f"a cut takes one talker, but the front end gives {speech.shape[1]}")
        soundfile.write(file := BytesIO(), speech, cut.sampling_rate, "FLOAT", format="WAV")
        mono = MonoCut(
            id=cut.id,
            start=0.0,
            duration=cut.duration,
            channel=0,
            recording=Recording.from_bytes(file.getvalue(), cut.id),
            supervisions=[fastcopy(s, recording_id=cut.id, channel=0) for s in cut.supervisions],
            custom=copy(getattr(cut, "custom", None)),
        )
        return _realigned(mono, cut) if isinstance(cut, DataCut) and cut.start else mono


def _realigned(new: MonoCut, old: DataCut) -> MonoCut:
    """Custom fields that run alongside the recording must start at zero, as the new cut does."""
    for name, value in (old.custom or {}).items():
        if isinstance(value, TemporalArray):
            part = old.load_custom(name)
            new = new.attach_tensor(name, part, value.frame_shift, value.temporal_dim)
        elif isinstance(value, Recording) and not old.custom.get(f"{name}_unaligned"):
            part = value.move_to_memory(offset=old.start, duration=old.duration, format="wav")
            new = new.with_custom(name, part)
    return new

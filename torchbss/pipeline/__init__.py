"""Stages put together, from waveforms to waveforms."""

from .blocks import BlockwiseFrontEnd
from .frontend import FrontEnd
from .graphed import Graphed
from .meeting import Meeting, MeetingFrontEnd
from .stream import StreamingFrontEnd

__all__ = [
    "BlockwiseFrontEnd",
    "FrontEnd",
    "Graphed",
    "Meeting",
    "MeetingFrontEnd",
    "StreamingFrontEnd",
]

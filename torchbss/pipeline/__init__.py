"""Stages put together, from waveforms to waveforms."""

from .blocks import BlockwiseFrontEnd
from .frontend import FrontEnd
from .meeting import Meeting, MeetingFrontEnd
from .stream import StreamingFrontEnd

__all__ = ["BlockwiseFrontEnd", "FrontEnd", "Meeting", "MeetingFrontEnd", "StreamingFrontEnd"]

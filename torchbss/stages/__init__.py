"""What surrounds a separator. Each stage can be called alone, dropped or replaced."""

from .clocks import AlignClocks, Clocks
from .dereverb import WPE
from .faults import FaultDetector
from .mixture import Mixture
from .offset import RemoveOffset
from .postfilter import WienerPostFilter
from .scaling import ProjectionBack
from .speech import SpeechPostFilter

__all__ = [
    "WPE",
    "AlignClocks",
    "Clocks",
    "FaultDetector",
    "Mixture",
    "ProjectionBack",
    "RemoveOffset",
    "SpeechPostFilter",
    "WienerPostFilter",
]

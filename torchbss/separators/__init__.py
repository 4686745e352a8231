"""One file per algorithm, on a shared base and loop."""

from ..functional import Filters
from ..stages.mixture import Mixture
from ..stages.status import Status
from .auxiva import AuxIVA
from .base import Separator
from .beamformers import GEV, MVDR
from .fit import Fit, History
from .five import FIVE
from .gss import GSS
from .loop import Iteration, repeated
from .ngiva import NGIVA
from .ogive import OGIVE
from .online import (
    Adaptive,
    OnlineAuxIVA,
    OnlineNGIVA,
    OnlineSeparator,
    OnlineSpeechExtractor,
    OnlineState,
)
from .passthrough import Passthrough
from .speech import SpeechExtractor

__all__ = [
    "FIVE",
    "GEV",
    "GSS",
    "MVDR",
    "NGIVA",
    "OGIVE",
    "Adaptive",
    "AuxIVA",
    "Filters",
    "Fit",
    "History",
    "Iteration",
    "Mixture",
    "OnlineAuxIVA",
    "OnlineNGIVA",
    "OnlineSeparator",
    "OnlineSpeechExtractor",
    "OnlineState",
    "Passthrough",
    "Separator",
    "SpeechExtractor",
    "Status",
    "repeated",
]

"""One file per algorithm, on a shared preparation, loop and scaling."""

from .auxiva import AuxIVA
from .base import Separator
from .fit import Fit, History, Status
from .five import FIVE
from .loop import Iteration, repeated
from .mixture import Mixture
from .ngiva import NGIVA
from .ogive import OGIVE
from .online import OnlineAuxIVA, OnlineNGIVA, OnlineSeparator, OnlineState

__all__ = [
    "FIVE",
    "NGIVA",
    "OGIVE",
    "AuxIVA",
    "Fit",
    "History",
    "Iteration",
    "Mixture",
    "OnlineAuxIVA",
    "OnlineNGIVA",
    "OnlineSeparator",
    "OnlineState",
    "Separator",
    "Status",
    "repeated",
]

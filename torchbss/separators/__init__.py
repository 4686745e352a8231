"""One file per algorithm, on a shared preparation, loop and scaling."""

from .base import Separator
from .fit import Fit, History, Status
from .ngiva import NGIVA
from .ogive import OGIVE
from .online import OnlineAuxIVA, OnlineNGIVA, OnlineSeparator, OnlineState

__all__ = [
    "NGIVA",
    "OGIVE",
    "Fit",
    "History",
    "OnlineAuxIVA",
    "OnlineNGIVA",
    "OnlineSeparator",
    "OnlineState",
    "Separator",
    "Status",
]

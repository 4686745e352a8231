"""Separators that adapt frame by frame: one file per algorithm, on a shared step and state."""

from .adaptive import Adaptive
from .auxiva import OnlineAuxIVA
from .base import OnlineSeparator
from .ngiva import OnlineNGIVA
from .speech import OnlineSpeechExtractor
from .state import OnlineState

__all__ = [
    "Adaptive",
    "OnlineAuxIVA",
    "OnlineNGIVA",
    "OnlineSeparator",
    "OnlineSpeechExtractor",
    "OnlineState",
]

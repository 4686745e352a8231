"""Blind extraction and separation of speech from microphone arrays, in PyTorch."""

from . import cues, losses, metrics, ops, optim, priors, rules
from .frontend import FrontEnd
from .separators import (
    FIVE,
    NGIVA,
    OGIVE,
    AuxIVA,
    Fit,
    History,
    OnlineAuxIVA,
    OnlineNGIVA,
    OnlineSeparator,
    OnlineState,
    Separator,
    Status,
)
from .stft import STFT
from .streaming import StreamingFrontEnd, StreamState
from .wpe import WPE

__all__ = [
    "FIVE",
    "NGIVA",
    "OGIVE",
    "STFT",
    "WPE",
    "AuxIVA",
    "Fit",
    "FrontEnd",
    "History",
    "OnlineAuxIVA",
    "OnlineNGIVA",
    "OnlineSeparator",
    "OnlineState",
    "Separator",
    "Status",
    "StreamState",
    "StreamingFrontEnd",
    "cues",
    "losses",
    "metrics",
    "ops",
    "optim",
    "priors",
    "rules",
]

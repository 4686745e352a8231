"""The public names, which `torchbss` itself gives out."""

from . import cues, functional, losses, metrics, objectives, ops, optim, priors, rules, stages
from .checkpoints import load, save
from .cues import Turn
from .integrations.arrays import enhance
from .pipeline import (
    BlockwiseFrontEnd,
    FrontEnd,
    Graphed,
    Meeting,
    MeetingFrontEnd,
    StreamingFrontEnd,
)
from .separators import (
    FIVE,
    GEV,
    GSS,
    MVDR,
    NGIVA,
    OGIVE,
    AuxIVA,
    Fit,
    History,
    OnlineAuxIVA,
    OnlineNGIVA,
    OnlineSeparator,
    OnlineSpeechExtractor,
    OnlineState,
    Passthrough,
    Separator,
    SpeechExtractor,
    Status,
)
from .stages.dereverb import WPE
from .stages.stft import STFT
from .streaming import StreamState

__all__ = [
    "FIVE",
    "GEV",
    "GSS",
    "MVDR",
    "NGIVA",
    "OGIVE",
    "STFT",
    "WPE",
    "AuxIVA",
    "BlockwiseFrontEnd",
    "Fit",
    "FrontEnd",
    "Graphed",
    "History",
    "Meeting",
    "MeetingFrontEnd",
    "OnlineAuxIVA",
    "OnlineNGIVA",
    "OnlineSeparator",
    "OnlineSpeechExtractor",
    "OnlineState",
    "Passthrough",
    "Separator",
    "SpeechExtractor",
    "Status",
    "StreamState",
    "StreamingFrontEnd",
    "Turn",
    "cues",
    "enhance",
    "functional",
    "load",
    "losses",
    "metrics",
    "objectives",
    "ops",
    "optim",
    "priors",
    "rules",
    "save",
    "stages",
]

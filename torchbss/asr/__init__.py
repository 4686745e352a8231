"""What joins a front end to a speech recogniser."""

from .ctc import Recogniser
from .features import LogMel
from .sequence import SequenceRecogniser
from .text import word_errors
from .wav2vec2 import Wav2Vec2
from .whisper import Whisper

__all__ = ["LogMel", "Recogniser", "SequenceRecogniser", "Wav2Vec2", "Whisper", "word_errors"]

"""The recogniser that a config names."""

from typing import Any

from hydra.utils import instantiate

from ..asr import Recogniser, SequenceRecogniser
from .composition import explained


def recogniser_of(config: dict[str, Any], rate: int) -> SequenceRecogniser | None:
    """For audio at this rate. A model of the user's is taken to be for that rate already."""
    if (options := config.get("recogniser")) is None:
        return None
    is_ours = options["model"]["_target_"] in ("torchbss.asr.Wav2Vec2", "torchbss.asr.Whisper")
    with explained():
        model = instantiate(
            options["model"], _convert_="all", **({"sample_rate": rate} if is_ours else {})
        )
    tokens = options.get("tokens") or getattr(model, "tokens", None)
    if tokens is None and (hasattr(model, "loss") or hasattr(model, "transcribe")):
        return SequenceRecogniser(model, options["frozen"])
    return Recogniser(model, tokens, options.get("blank"), options["frozen"])

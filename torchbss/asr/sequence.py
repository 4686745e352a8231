"""Any model with a loss of its own, as a loss and as a transcriber."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from .._util.checks import Lengths, check_flag, check_lengths
from .text import normalise


class SequenceRecogniser(nn.Module):
    """A model that scores and writes transcripts itself, such as `Whisper` or a transducer.

    Args:
        model: A module with two methods, which take a wave (batch, sample) and lengths (batch,).
            `loss(wave, lengths, texts)` gives one value per item, and `transcribe(wave, lengths)`
            one text per item. It may also have its own `normalise` and `check`, as below.
        frozen: Whether the model stays as it is, in evaluation mode, while gradients pass through.
    """

    required: tuple[str, ...] = "loss", "transcribe"

    def __init__(self, model: nn.Module, frozen: bool = True) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be an nn.Module, got {model!r}")
        if missing := [name for name in self.required if not callable(getattr(model, name, None))]:
            raise TypeError(f"{type(model).__name__} has no method {' or '.join(missing)}")
        self.model: Any = model
        self.frozen = check_flag(frozen, "frozen")
        if frozen:
            model.requires_grad_(False)
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.model.train(mode and not self.frozen)
        return self

    def loss(self, wave: Tensor, lengths: Lengths, texts: Sequence[str]) -> Tensor:
        """The model's loss for each item, (batch,)."""
        if isinstance(texts, str) or len(texts) != len(wave):
            raise ValueError(f"texts must be a list with a text for each of the {len(wave)} items")
        loss = self.model.loss(wave, check_lengths(lengths, wave, "sample"), texts)
        if not isinstance(loss, Tensor) or loss.shape != (len(wave),):
            raise TypeError("the model's loss must be a tensor with one value per item, (batch,)")
        return loss

    @torch.no_grad()
    def transcribe(self, wave: Tensor, lengths: Lengths = None) -> list[str]:
        texts = self.model.transcribe(wave, check_lengths(lengths, wave, "sample"))
        if not isinstance(texts, list | tuple) or [*map(type, texts)] != [str] * len(wave):
            raise TypeError("the model's transcribe must return a list with one text per item")
        return [*texts]

    def normalise(self, text: str) -> str:
        """The form in which transcripts are compared."""
        return getattr(self.model, "normalise", normalise)(text)

    def check(self, text: str, seconds: float) -> None:
        """Raises ValueError if `loss` cannot take this text with so much audio."""
        if hasattr(self.model, "check"):
            self.model.check(text, seconds)

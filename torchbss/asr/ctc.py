"""Any CTC model as a loss and as a transcriber."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import ctc_loss

from .._util.checks import Lengths, check_count, check_lengths
from .sequence import SequenceRecogniser
from .text import NOT_SPOKEN, normalise

SPACES = str.maketrans("|▁", "  ")  # as vocabularies write it


class Recogniser(SequenceRecogniser):
    """A CTC model with its vocabulary.

    Args:
        model: Any module from (wave, lengths) to (logits, lengths), with axes (batch, sample) and
            (batch, frame, token).
        tokens: The text of each token, with " ", "|" or "▁" for a space. By default `model.tokens`.
        blank: The index of CTC's blank. By default `model.blank`, or else 0.
        frozen: Whether the model stays as it is, in evaluation mode, while gradients pass through.
    """

    required = ()

    def __init__(
        self,
        model: nn.Module,
        tokens: Sequence[str] | None = None,
        blank: int | None = None,
        frozen: bool = True,
    ) -> None:
        super().__init__(model, frozen)
        if not (tokens := getattr(model, "tokens", None) if tokens is None else tokens):
            raise ValueError("tokens must give the text of each of the model's outputs")
        self.blank = check_count(getattr(model, "blank", 0) if blank is None else blank, "blank")
        if self.blank >= len(tokens):
            raise ValueError(f"blank is {self.blank}, but there are {len(tokens)} tokens")
        self.tokens = [NOT_SPOKEN.sub("", token).translate(SPACES).casefold() for token in tokens]
        self.tokens[self.blank] = ""
        self._indices = {token: k for k, token in reversed([*enumerate(self.tokens)]) if token}
        longest_first = sorted(self._indices, key=len, reverse=True)
        self._pieces = re.compile("|".join([*map(re.escape, longest_first), "."]))

    def forward(self, wave: Tensor, lengths: Lengths = None) -> tuple[Tensor, Tensor]:
        """Log-probabilities (batch, frame, token) and their lengths, from (batch, sample)."""
        result = self.model(wave, check_lengths(lengths, wave, "sample"))
        if not isinstance(result, tuple | list) or len(result) != 2 or result[0].ndim != 3:
            raise TypeError(
                "the model must return logits, (batch, frame, token), and their lengths"
            )
        if result[0].shape[2] != len(self.tokens):
            raise ValueError(
                f"there are {len(self.tokens)} tokens, but {result[0].shape[2]} logits"
            )
        return result[0].float().log_softmax(2), result[1]

    def loss(self, wave: Tensor, lengths: Lengths, texts: Sequence[str]) -> Tensor:
        """The CTC loss per token of each item, (batch,). It is zero if the text cannot fit."""
        scores, frames = self(wave, lengths)
        return self.score(scores, frames, texts)

    def score(self, scores: Tensor, frames: Tensor, texts: Sequence[str]) -> Tensor:
        """`loss`, from the output of a call."""
        labels = [self.encode(text) for text in texts]
        counts = torch.tensor([*map(len, labels)], device=scores.device)
        flat = torch.tensor([k for label in labels for k in label], device=scores.device).long()
        total = ctc_loss(scores.transpose(0, 1), flat, frames, counts, self.blank, "none", True)
        return total / counts.clamp_min(1)

    @torch.no_grad()
    def transcribe(self, wave: Tensor, lengths: Lengths = None) -> list[str]:
        """By greedy decoding, in lower case."""
        return self.decode(*self(wave, lengths))

    def decode(self, scores: Tensor, frames: Tensor) -> list[str]:
        """`transcribe`, from the output of a call."""
        pairs = zip(scores.argmax(2), frames.tolist(), strict=True)
        paths = (path[:count].unique_consecutive().tolist() for path, count in pairs)
        return [" ".join("".join(self.tokens[k] for k in path).split()) for path in paths]

    def normalise(self, text: str) -> str:
        return normalise(text)

    def check(self, text: str, seconds: float) -> None:
        self.encode(text)

    def encode(self, text: str) -> list[int]:
        """The tokens of the normalised text, always taking the longest that fits."""
        pieces = self._pieces.findall(" " + normalise(text))
        pieces = pieces[1:] if pieces[0] == " " else pieces  # Only sub-words begin with a space.
        if unknown := {piece for piece in pieces if piece not in self._indices} - {" ", "'"}:
            raise ValueError(f"the recogniser has no token for {sorted(unknown)} in {text!r}")
        return [self._indices[piece] for piece in pieces if piece in self._indices]

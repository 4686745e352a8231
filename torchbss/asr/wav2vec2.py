"""Hugging Face's wav2vec2 as a model for `Recogniser`."""

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, pad
from torch.nn.utils.rnn import pad_sequence

from ..data.resampling import resample
from .pretrained import pretrained

LEAST_SECONDS = 0.05  # Its convolutions need some input.


class Wav2Vec2(nn.Module):
    """Needs the extra `torchbss[wav2vec2]`.

    Args:
        name: A model with a CTC head, on the Hugging Face hub or in a folder.
        sample_rate: That of the input, which is resampled to the model's.
    """

    def __init__(self, name: str = "facebook/wav2vec2-base-960h", sample_rate: int = 16000) -> None:
        super().__init__()
        # Without SpecAugment: published weights often lack the vector that it masks with.
        unmasked = {"mask_time_prob": 0.0, "mask_feature_prob": 0.0}
        self.network, processor = pretrained("AutoModelForCTC", name, "wav2vec2", **unmasked)
        config, extractor = self.network.config, processor.feature_extractor
        self.tokens = processor.tokenizer.convert_ids_to_tokens([*range(config.vocab_size)])
        self.blank, self.standardise = config.pad_token_id, extractor.do_normalize
        self.rates = sample_rate, extractor.sampling_rate

    def train(self, mode: bool = True) -> "Wav2Vec2":
        super().train(mode)
        # In training this part would insist on a leaf as input, and a front end's output is none.
        self.network.base_model.feature_extractor.eval()
        return self

    def forward(self, wave: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """One item at a time, since the base models would hear the padding."""
        pairs = zip(wave, lengths.tolist(), strict=True)
        logits = [self._logits(item[: max(count, 1)]) for item, count in pairs]
        frames = torch.tensor([*map(len, logits)], device=wave.device)
        return pad_sequence(logits, batch_first=True), frames

    def _logits(self, wave: Tensor) -> Tensor:
        wave = resample(wave.float(), *self.rates)
        wave = layer_norm(wave, wave.shape, eps=1e-7) if self.standardise else wave
        wave = pad(wave, (0, max(round(LEAST_SECONDS * self.rates[1]) - len(wave), 0)))
        return self.network(wave[None].to(self.network.dtype)).logits[0]

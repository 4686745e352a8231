"""Hugging Face's Whisper as a model for `SequenceRecogniser`."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad
from torch.nn.utils.rnn import pad_sequence

from .._util.checks import Lengths, check_count, check_lengths, check_range, check_signal
from ..data.resampling import resample
from ..linalg import abs2
from .pretrained import pretrained
from .text import NOT_SPOKEN, normalise

IGNORED = -100  # a label that the cross-entropy leaves out
SPARE_TOKENS = 10  # beyond `tokens_per_second`


class Whisper(nn.Module):
    """Whisper (Radford and others, 2023). Needs the extra `torchbss[whisper]`.

    Args:
        name: A model on the Hugging Face hub or in a folder.
        sample_rate: That of the input, which is resampled to the model's.
        language: The code of the language that is spoken.
        tokens_per_second: Ends a transcript after so many tokens per second of audio, plus ten.
            In loud noise, Whisper may otherwise repeat itself for hundreds of words.
    """

    filters: Tensor

    def __init__(
        self,
        name: str = "openai/whisper-base",
        sample_rate: int = 16000,
        language: str = "en",
        tokens_per_second: float | None = None,
    ) -> None:
        super().__init__()
        check_count(sample_rate, "sample_rate", least=1)
        if tokens_per_second is not None:
            check_range(tokens_per_second, "tokens_per_second")
        self.network, processor = pretrained(
            "AutoModelForSpeechSeq2Seq", name, "whisper", dtype=torch.float32
        )
        if (kind := self.network.config.model_type) != "whisper":
            raise ValueError(f"{name} is not Whisper, but a model of the type {kind}")
        self.tokenizer, self.extractor = processor.tokenizer, processor.feature_extractor
        self.rates = sample_rate, self.extractor.sampling_rate
        self.language, self.tokens_per_second = language, tokens_per_second
        filters = torch.from_numpy(self.extractor.mel_filters).float()
        self.register_buffer("filters", filters.T.contiguous(), persistent=False)

        settings = self.network.generation_config
        self.prompt, self.task = [settings.decoder_start_token_id], {}
        is_multilingual = getattr(settings, "is_multilingual", False)
        known = [token[2:-2] for token in settings.lang_to_id] if is_multilingual else ["en"]
        if language not in known:
            raise ValueError(f"language must be one of {', '.join(known)}; got {language!r}")
        if is_multilingual:
            self.task = {"language": language, "task": "transcribe"}
            self.prompt += settings.lang_to_id[f"<|{language}|>"], settings.task_to_id["transcribe"]
        self.prompt.append(self.tokenizer.convert_tokens_to_ids("<|notimestamps|>"))
        self.most_tokens = self.network.config.max_target_positions - len(self.prompt)

    def features(self, wave: Tensor, lengths: Lengths = None) -> Tensor:
        """Those of Whisper's processor, but differentiable: (batch, mel, frame).

        Each item is padded with silence to 30 s, or to the longest item if that is longer.
        """
        items, size = self._items(wave, lengths), self.extractor.n_fft
        samples = max(self.extractor.n_samples, *map(len, items))
        wave = torch.stack([pad(item, (0, samples - len(item))) for item in items])
        window = torch.hann_window(size, device=wave.device)
        with torch.autocast(wave.device.type, enabled=False):
            X = torch.stft(wave, size, self.extractor.hop_length, size, window, return_complex=True)
            bels = (self.filters.float() @ abs2(X[..., :-1])).clamp_min(1e-10).log10()
        return (bels.maximum(bels.amax((1, 2), keepdim=True) - 8) + 4) / 4

    def loss(self, wave: Tensor, lengths: Lengths, texts: Sequence[str]) -> Tensor:
        """The cross-entropy per token of each item's text and its end, with teacher forcing."""
        for text, count in zip(texts, check_lengths(lengths, wave, "sample").tolist(), strict=True):
            self.check(text, count / self.rates[0])
        labels = [torch.tensor(self.encode(text), device=wave.device) for text in texts]
        prompt = torch.tensor(self.prompt, device=wave.device)
        given = pad_sequence([torch.cat([prompt, own[:-1]]) for own in labels], batch_first=True)
        wanted = pad_sequence(labels, batch_first=True, padding_value=IGNORED)
        features = self.features(wave, lengths).to(self.network.dtype)
        logits = self.network(features, decoder_input_ids=given, use_cache=False).logits
        logits = logits[:, len(prompt) - 1 :].flatten(0, 1).float()
        each = cross_entropy(logits, wanted.flatten(), ignore_index=IGNORED, reduction="none")
        return each.view_as(wanted).sum(1) / (wanted != IGNORED).sum(1)

    @torch.no_grad()
    def transcribe(self, wave: Tensor, lengths: Lengths = None) -> list[str]:
        """By greedy decoding. Over 30 s, each window starts at the last one's final timestamp."""
        counts, texts = check_lengths(lengths, wave, "sample").tolist(), []
        for item, count in zip(wave, counts, strict=True):
            most = self.most_tokens
            if self.tokens_per_second is not None:
                most = min(most, SPARE_TOKENS + int(self.tokens_per_second * count / self.rates[0]))
            features = self.features(item[None], [count]).to(self.network.dtype)
            tokens = self.network.generate(
                features,
                attention_mask=torch.ones_like(features[:, 0], dtype=torch.long),
                return_timestamps=features.shape[2] > self.extractor.nb_max_frames,
                max_length=most,  # Whisper adds the prompt's length.
                **self.task,
            )
            text = self.tokenizer.decode(
                tokens[0], skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            texts.append(text.strip())
        return texts

    def encode(self, text: str) -> list[int]:
        """The tokens of a text and its end, as many as the decoder can hold.

        Tags are dropped. A text in capitals, as LibriSpeech's are, is put in lower case: Whisper
        rarely writes capitals, so its loss would measure the spelling more than the sound.
        """
        text = NOT_SPOKEN.sub(" ", text)
        spaced = "".join(f" {word}" for word in (text.lower() if text.isupper() else text).split())
        tokens = self.tokenizer.encode(spaced, add_special_tokens=False)
        return [*tokens, self.tokenizer.eos_token_id][: self.most_tokens]

    def normalise(self, text: str) -> str:
        """For English, by Whisper's own rules, which also unify numbers, titles and spellings."""
        from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

        if self.language != "en":
            return normalise(text)
        return EnglishTextNormalizer(self.tokenizer.english_spelling_normalizer or {})(text)

    def check(self, text: str, seconds: float) -> None:
        if seconds > (most := self.extractor.chunk_length):
            raise ValueError(f"Whisper's loss takes up to {most} s of audio, got {seconds:.1f} s")

    def _items(self, wave: Tensor, lengths: Lengths) -> list[Tensor]:
        """Without their padding, at the model's rate."""
        wave = check_signal(wave, "wave", ("batch", "sample"), complex_=False, may_be_empty=False)
        pairs = zip(wave.float(), check_lengths(lengths, wave, "sample").tolist(), strict=True)
        return [resample(item[:n], *self.rates) if n else item[:0] for item, n in pairs]

"""Small stand-ins for sequence models."""

import torch
import transformers
from torch import nn
from transformers.convert_slow_tokenizer import bytes_to_unicode

SECONDS = 2  # in the place of Whisper's 30
SPECIAL = "endoftext startoftranscript en zh de translate transcribe startofprev notimestamps"


def save_whisper(folder, multilingual=True):
    """Randomly initialised, with a token for each byte."""
    special = [f"<|{name}|>" for name in SPECIAL.split()]
    vocab = {token: k for k, token in enumerate([*bytes_to_unicode().values(), *special])}
    end, start, en, _, de, translate, transcribe, _, plain = (vocab[token] for token in special)
    tokenizer = transformers.WhisperTokenizer(vocab, [], additional_special_tokens=special[1:])
    extractor = transformers.WhisperFeatureExtractor(chunk_length=SECONDS)
    transformers.WhisperProcessor(extractor, tokenizer).save_pretrained(folder)
    ids = {"decoder_start_token_id": start, "begin_suppress_tokens": [end]}
    ids |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), end)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    config = transformers.WhisperConfig(
        vocab_size=len(vocab) + 50 * SECONDS + 1,  # The last are timestamps.
        d_model=16,
        init_std=0.3,
        max_source_positions=50 * SECONDS,
        max_target_positions=24,
        **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()},
        **ids,
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        network = transformers.WhisperForConditionalGeneration(config)
    network.proj_out.weight.data[len(vocab) :] = 0  # or it would write only timestamps
    if multilingual:
        ids["lang_to_id"] = {"<|en|>": en, "<|de|>": de}
        ids["task_to_id"] = {"translate": translate, "transcribe": transcribe}
    network.generation_config = transformers.GenerationConfig(
        is_multilingual=multilingual,
        no_timestamps_token_id=plain,
        suppress_tokens=[*range(95, end), *range(start, len(vocab))],
        max_length=24,
        **ids,
    )
    network.save_pretrained(folder)
    return str(folder)


class Quiet(nn.Module):
    """A model whose own loss is the power of the wave."""

    def loss(self, wave, lengths, texts):
        return 1e3 * wave.square().sum(1) / lengths

    def transcribe(self, wave, lengths):
        return ["a hat"] * len(wave)

import json

import pytest
import torch
import torchaudio
import transformers
from common import TinyRecogniser, assert_close
from sequence_models import Quiet, save_whisper

from torchbss.asr import LogMel, Recogniser, SequenceRecogniser, Wav2Vec2, Whisper, word_errors
from torchbss.data.resampling import resample


def test_log_mel_is_torchaudios():
    wave = torch.randn(2, 3, 4000)
    mel = torchaudio.transforms.MelSpectrogram(
        n_fft=400, hop_length=160, n_mels=80, pad_mode="constant", mel_scale="slaney"
    )
    features, lengths = LogMel()(wave)
    assert_close(features, (mel(wave) + 1e-8).log().mT, 1e-5)
    assert lengths.tolist() == [26, 26]


@pytest.mark.parametrize("n_fft", [400, 401])
@pytest.mark.parametrize("length", [1, 159, 160, 161, 1999])
def test_log_mel_ignores_padding(length, n_fft):
    wave, stage = torch.randn(3, 2000), LogMel(n_fft=n_fft)
    wave[0, length:], wave[1] = torch.nan, 0
    features, lengths = stage(wave.requires_grad_(), [length, 2000, 0])
    alone, _ = stage(wave[:1, :length])
    assert lengths.tolist() == [alone.shape[1], features.shape[1], 0]
    assert_close(features[:1, : lengths[0]], alone, 1e-5)
    assert not features[0, lengths[0] :].any()
    assert torch.autograd.grad(features.sum(), wave)[0].isfinite().all()


@pytest.mark.parametrize(
    ("heard", "said", "expected"),
    [
        ("the cat sat", "The cat, sat.", (0, 3)),
        ("a cat sat down", "the cat [noise] sat", (2, 3)),
        ("don't go", "“Don’t <unk> go!”", (0, 2)),
        ("café", "CAFE\u0301", (0, 1)),
        ("in brackets", "(in) ‘brackets’", (0, 2)),
        ("काम", "कम", (1, 1)),
        ("an insertion", "[noise]", (2, 0)),
        ("", "two words", (2, 2)),
    ],
)
def test_word_errors(heard, said, expected):
    assert word_errors(heard, said) == expected


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        (["<pad>", "|", "A", "B"], [2, 3, 1, 2]),
        (["<blk>", "▁ab", "▁a", "b"], [1, 2]),
    ],
)
def test_characters_and_sub_words(tokens, expected):
    recogniser = Recogniser(TinyRecogniser(), tokens)
    assert recogniser.encode("Ab, a!") == expected
    path = torch.tensor([[k for token in expected for k in (token, token, 0)]])
    scores = torch.nn.functional.one_hot(path, 4).float()
    assert recogniser.decode(scores, torch.tensor([path.shape[1]])) == ["ab a"]
    with pytest.raises(ValueError, match=r"no token for \['7'\]"):
        recogniser.encode("a 7")


@pytest.mark.parametrize("frozen", [True, False])
def test_gradients_pass_through_a_recogniser(frozen):
    recogniser, wave = Recogniser(TinyRecogniser(), frozen=frozen).train(), torch.randn(3, 3200)
    loss = recogniser.loss(wave.requires_grad_(), [3200, 1600, 320], ["a cat", "", "too long"])
    loss.sum().backward()
    assert (loss > 0).tolist() == [True, True, False]
    assert wave.grad.any(1).tolist() == [True, True, False]
    assert (
        recogniser.model.training == (recogniser.model.layers[0].weight.grad is not None) != frozen
    )


@pytest.mark.parametrize("frozen", [True, False])
def test_wav2vec2_from_a_folder(tmp_path, frozen):
    (tmp_path / "vocab.json").write_text(json.dumps({"<pad>": 0, "<unk>": 1, "|": 2, "A": 3}))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(str(tmp_path / "vocab.json"))
    extractor = transformers.Wav2Vec2FeatureExtractor()
    transformers.Wav2Vec2Processor(extractor, tokenizer).save_pretrained(tmp_path)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.Wav2Vec2Config(
        vocab_size=4, num_hidden_layers=1, conv_dim=[8] * 7, **sizes
    )
    network = transformers.Wav2Vec2ForCTC(config).eval()
    network.save_pretrained(tmp_path)

    recogniser = Recogniser(Wav2Vec2(str(tmp_path)), frozen=frozen).eval()
    wave = torch.randn(2, 8000, requires_grad=True)
    scores, frames = recogniser(wave, [8000, 5000])
    given = extractor(wave[1, :5000].detach().numpy(), sampling_rate=16000, return_tensors="pt")
    assert_close(scores[1, : frames[1]], network(**given).logits[0].log_softmax(1), 1e-4)
    recogniser.train().loss(2 * wave, [8000, 10], ["a a", "a"]).sum().backward()
    assert wave.grad.any(1).all()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_whisper(tmp_path_factory.mktemp("whisper"))


def processed(folder, wave):
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(folder)
    return extractor(wave.detach().numpy(), sampling_rate=16000, return_tensors="pt").input_features


@pytest.mark.parametrize("rate", [16000, 8000])
def test_whispers_features_are_its_processors(folder, rate):
    wave = torch.randn(3, 2 * rate) * torch.tensor([[1], [1e-3], [0]])
    lengths = [2 * rate, 4321, 100]
    wave[1, 4321:] = torch.nan
    features = Whisper(folder, rate).features(wave.requires_grad_(), lengths)
    for own, item, count in zip(features, wave, lengths, strict=True):
        assert_close(own, processed(folder, resample(item[:count], rate, 16000))[0], 1e-5)
    (grad,) = torch.autograd.grad(features.sum(), wave)
    assert grad.isfinite().all()
    assert grad[1, :4321].all()


@pytest.mark.parametrize("language", ["en", "de", None])
def test_whisper_scores_and_writes_as_transformers_does(folder, tmp_path, language):
    folder = folder if language else save_whisper(tmp_path, multilingual=False)
    task = {"language": language, "task": "transcribe"} if language else {}
    network = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    tokenizer = transformers.WhisperTokenizer.from_pretrained(folder, **task)
    recogniser = SequenceRecogniser(Whisper(folder, 16000, language or "en", 4)).train()
    wave, lengths = torch.randn(2, 16000, requires_grad=True), [16000, 9000]
    losses = recogniser.loss(wave, lengths, ["A cat.", "HAT [noise]"])
    heard = recogniser.transcribe(wave, lengths)
    for k, (text, most) in enumerate([(" A cat.", 14), (" hat", 12)]):
        features = processed(folder, wave[k, : lengths[k]])
        tokens = tokenizer(text, return_tensors="pt").input_ids
        labels = tokens[:, 1:].clone()
        labels[:, : len(tokenizer.prefix_tokens) - 1] = -100
        assert_close(losses[k], network(features, None, tokens[:, :-1], labels=labels).loss, 1e-4)
        written = network.generate(features, max_new_tokens=most, **task)
        assert heard[k] == tokenizer.decode(written[0], skip_special_tokens=True).strip() != ""
    losses.sum().backward()
    assert wave.grad[0].all()
    assert not any(p.requires_grad for p in recogniser.parameters())


def test_whisper_hears_a_long_recording_to_its_end_but_has_no_loss_for_it(folder):
    whisper, wave, windows = Whisper(folder), torch.randn(1, 80000), []
    whisper.network.model.encoder.register_forward_hook(lambda *_: windows.append(1))
    whisper.transcribe(wave)
    assert len(windows) >= 3
    with pytest.raises(ValueError, match=r"up to 2 s of audio, got 5\.0 s"):
        whisper.loss(wave, None, ["a"])


def test_whisper_normalises_by_its_language(folder):
    pair = "Mr. Gray won't pay 21", "MISTER GRAY WILL NOT PAY TWENTY ONE"
    assert word_errors(*pair, Whisper(folder).normalise) == (0, 6)
    assert Whisper(folder, language="de").normalise("Um zwei, schön!") == "um zwei schön"
    with pytest.raises(ValueError, match="language must be one of"):
        Whisper(folder, language="fr")


def test_a_model_that_breaks_the_contract_is_named():
    with pytest.raises(TypeError, match="TinyRecogniser has no method loss or transcribe"):
        SequenceRecogniser(TinyRecogniser())
    model, wave = Quiet(), torch.randn(2, 100)
    model.loss, model.transcribe = lambda wave, *_: wave.sum(), lambda *_: "ab"
    with pytest.raises(TypeError, match="one value per item"):
        SequenceRecogniser(model).loss(wave, None, ["a", "b"])
    with pytest.raises(TypeError, match="one text per item"):
        SequenceRecogniser(model).transcribe(wave)

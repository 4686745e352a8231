"""Without a cue, the default follows talkers who move or take turns."""

from functools import cache

import pytest
import torch
from common import assert_close, gradient
from pystoi import stoi
from test_speech import MIDDLE, SAMPLES, dry, heard, quality, recording

from torchbss import STFT, BlockwiseFrontEnd, FrontEnd, SpeechExtractor
from torchbss.cues import Activity
from torchbss.functional import apply_filters
from torchbss.ops import lay_out
from torchbss.stages.movement import InBlocks

SEATS = (3.9, 2.9, 1.3), (1.9, 1.6, 1.3)
VOICES = "talker", "background"


@cache
def conversation(*order):
    """The second talker is 6 dB quieter."""
    turns = [heard(dry(VOICES[k]), SEATS[k]) / (1 + k) for k in order]
    wave = torch.cat(turns, 1)
    return 0.03 * (wave + 0.03 * torch.randn(wave.shape, generator=torch.Generator()))


@cache
def walk():
    """A third of the way round the array, a metre from it."""
    steps = torch.linspace(0, 1, 12)
    shares = (1 - 11 * (torch.linspace(0, 1, SAMPLES) - steps[:, None]).abs()).clamp_min(0)
    places = MIDDLE + torch.stack([(2 * steps).cos(), (2 * steps).sin(), 0 * steps + 0.3], 1)
    images = (heard(dry(), at.tolist(), rt60=0.25) for at in places)
    noise = heard(torch.randn(SAMPLES, generator=torch.Generator()), (1, 4, 1.5))
    return 0.03 * (sum(share * x for share, x in zip(shares, images, strict=True)) + 0.3 * noise)


def clarity(y, voice=0):
    return stoi(dry(VOICES[voice]).numpy(), y.numpy(), 16000)


def changes(fit):
    return (fit.demix.weights != fit.demix.weights[:, :1]).flatten(1).any(1).tolist()


@pytest.mark.parametrize("front", [FrontEnd(), BlockwiseFrontEnd(max_samples=4 * 160000)])
def test_every_turn_is_clearer_than_the_microphone_and_keeps_its_level(front):
    order = 0, 0, 1, 0
    wave = conversation(*order)
    turns = zip(order, front(wave[None])[0, 0].split(SAMPLES), wave[0].split(SAMPLES), strict=True)
    for k, y, x in turns:
        assert clarity(y, k) > clarity(x, k) + 0.05
        assert y.std() > 0.3 * x.std()


def test_a_cue_still_asks_for_one_talker():
    wave = conversation(0, 1)
    first, second = FrontEnd()(wave[None], cue=Activity.of_segments([(0, 3.5)]))[0, 0].chunk(2)
    assert quality(first) > 10
    assert second.std() < 0.25 * wave[0, SAMPLES:].std()


def test_a_talker_who_walks_is_followed(monkeypatch):
    followed = clarity(FrontEnd()(walk()[None])[0, 0])
    monkeypatch.setattr("torchbss.stages.movement._moved", lambda *given: given[2] & False)
    assert followed > clarity(FrontEnd()(walk()[None])[0, 0]) + 0.01


@pytest.mark.parametrize("scaling", [False, True])
def test_only_the_item_that_moves_gets_filters_that_change(scaling):
    X, lengths = STFT(1024, 256)(torch.stack([walk(), recording()])), [203, 220]
    options = {"postfilter": False, "scaling": scaling}
    fit = SpeechExtractor().estimate(X, lengths, **options)
    assert changes(fit) == [True, False]
    assert_close(apply_filters(fit.demix, X, lengths), fit.output, 1e-3)
    for k, length in enumerate(lengths):
        alone = SpeechExtractor()(X[k, None, ..., :length], **options)
        assert_close(fit.output[k, None, ..., :length], alone, 1e-3)


def test_the_gradient_is_that_of_the_torch_form():
    wave, front = walk()[None, :3], FrontEnd(SpeechExtractor(1))
    assert changes(front.estimate(wave, [50000])) == [True]
    found, expected = (gradient(lambda x: front(x, [50000]), w) for w in (wave, wave.double()))
    assert_close(found[1], expected[1], 2e-2)


@pytest.mark.parametrize("frames", [9, 32, 37])
def test_blocks_are_cut_from_the_kernels_layout_as_from_spectra(frames):
    X, lengths = torch.randn(2, 9, 3, frames, dtype=torch.cdouble), torch.tensor([frames, 6])
    weight = torch.rand(2, 9, 1, frames)

    def run(X):
        whole = lay_out(X, lengths)
        whole = whole.project(torch.eye(3).flip(0))
        blocks = InBlocks(whole)
        V = blocks.covariances(weight * (whole.energy() + 1) ** -0.5)
        return blocks.output(V[:, :, 0].to(X.dtype))

    for single, double in zip(gradient(run, X.cfloat()), gradient(run, X), strict=True):
        assert_close(single, double, 1e-4)

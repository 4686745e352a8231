"""`max_latency`: the filters of any online separator, applied to the waveform."""

import io
from functools import partial

import pytest
import torch
from common import ONLINE, assert_close, gradient, separation, streamed, talkers
from hypothesis import given, settings
from hypothesis import strategies as st

from torchbss import OnlineAuxIVA, OnlineNGIVA, StreamingFrontEnd, ops
from torchbss.stages.fir import FIR
from torchbss.stages.stft import STFT

RATE = 8000
PAPER = partial(OnlineNGIVA, safeguards=False)


def quick(separator=None, samples=32, n_fft=256, hop=None):
    return StreamingFrontEnd(separator, RATE, n_fft=n_fft, hop=hop, max_latency=samples / RATE)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(0, 150), min_size=1, max_size=8),
    st.sampled_from([16, 24]),
    st.sampled_from([0, 1, 5, 40]),
    st.booleans(),
)
def test_any_cut_gives_the_same_output_in_time(sizes, hop, most, double):
    stream, wave = quick(None, most, 64, hop), torch.randn(2, 2, sum(sizes))
    state, outputs, given = None, [], 0
    for chunk in wave.split(sizes, 2):
        y, state = stream(chunk, state)
        outputs.append(y)
        given += chunk.shape[2]
        assert sum(y.shape[2] for y in outputs) == max(given - stream.latency, 0)
    whole, last = stream(wave.double() if double else wave)  # Double precision has no kernel.
    expected = torch.cat([whole, stream.flush(last)], 2).float()
    assert_close(torch.cat([*outputs, stream.flush(state)], 2), expected, 1e-2 if double else 1e-5)


@pytest.mark.parametrize(
    ("kind", "backend"), [*((kind, "auto") for kind in (*ONLINE, PAPER)), (OnlineAuxIVA, "torch")]
)
def test_nothing_depends_on_input_beyond_the_latency(kind, backend):
    stream, wave = quick(kind()), talkers(1).sum(0)[None, :, :1500]
    assert stream.latency == 31
    with ops.backend(backend):
        before = streamed(stream, wave)
        for change in (1023, 1024, 1060):
            altered = wave.clone()
            altered[..., change:] = 1e3 * torch.randn(2, 1500 - change)
            differs = (before != streamed(stream, altered)).any(1)[0]
            assert change - stream.latency <= differs.byte().argmax() <= change


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_a_steady_filter_does_what_it_does_between_the_transforms(backend):
    stft, wave = STFT(64, 16), torch.randn(1, 1, 1600)
    W = torch.fft.rfft(torch.randn(2, 9), 64) * torch.exp(1j * torch.pi / 8 * torch.arange(33))
    X = stft(wave)
    Y = W[0, :, None, None] * X + W[1, :, None, None] * X.roll(1, 3)
    fir, each = FIR(stft, 128, 2), W[None, None, None, :, None].expand(-1, 100, -1, -1, -1, -1)
    with ops.backend(backend):
        y = fir(fir.fresh(wave, 1), wave, 0, each, torch.ones(1, 1))[0]
    assert_close(y[..., 228:], stft.inverse(Y, 1600)[..., 100:-128], 2e-2)


@pytest.mark.parametrize("kind", ONLINE)
def test_it_separates_nearly_as_well_and_takes_out_an_offset(kind):
    images = talkers(12)
    wave = images.sum(0)[None]
    slow, fast = (streamed(quick(kind(), most), wave + 3)[0] for most in (256, 32))
    assert separation(fast, images, 8 * RATE) > min(separation(slow, images, 8 * RATE) - 3, 12)
    assert fast[:, RATE:].mean(1).abs().max() < 0.01 * wave.std()


def test_one_channel_comes_back_aligned_from_its_first_sample():
    wave = torch.randn(2, 1, 1000)
    assert_close(streamed(quick(None, 8), wave, 37), wave, 1e-4)


def test_a_state_is_stored_reset_and_differentiated():
    stream, wave = quick(), torch.randn(2, 2, 1280, requires_grad=True)
    first, state = stream(wave[..., :640])
    torch.save(state.detach(), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    rest = wave[..., 640:].detach()
    whole = torch.cat([first, streamed(stream, rest, state=loaded)], 2)
    assert_close(whole, streamed(stream, wave), 1e-4)
    again = streamed(stream, rest, state=loaded.reset(1))
    assert_close(again[1:, :, -640:], streamed(stream, rest[1:]), 1e-4)
    cut, uncut = (gradient(lambda x, n=n: streamed(stream, x, n), wave) for n in (300, None))
    assert_close(cut[1], uncut[1], 1e-3)


def test_a_frame_or_more_changes_nothing_and_mistakes_are_named():
    wave = torch.randn(1, 2, 1000)
    plain = StreamingFrontEnd(None, RATE, n_fft=256)
    assert torch.equal(streamed(quick(None, 256), wave), streamed(plain, wave))
    assert StreamingFrontEnd(max_latency=0.016).latency == 255
    with pytest.raises(ValueError, match="another max_latency, of 255 samples"):
        quick()(wave, plain(wave)[1])
    with pytest.raises(ValueError, match="max_latency"):
        StreamingFrontEnd(max_latency=-1)

"""`StreamingFrontEnd`: cutting, causality, state, and what real streams do."""

import io
from pathlib import Path

import pytest
import torch
from common import ONLINE, assert_close, gradient, separation, streamed, talkers
from hypothesis import given, settings
from hypothesis import strategies as st

from torchbss import OGIVE, OnlineAuxIVA, Status, StreamingFrontEnd
from torchbss.cues import SPEED_OF_SOUND, Direction

RATE = 8000
each = pytest.mark.parametrize("kind", ONLINE)


def short(separator=None, n_fft=256, hop=None):
    return StreamingFrontEnd(separator, RATE, n_fft=n_fft, hop=hop)


def towards(talker):
    """The direction of one of `talkers`, from three microphones."""
    spacing = 2 * SPEED_OF_SOUND / RATE
    return Direction([[-spacing * mic, 0, 0] for mic in range(3)], [talker, 1 - talker, 0])


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 150), min_size=1, max_size=12), st.sampled_from([16, 24, 32]))
def test_any_cut_gives_the_same_output_in_time(sizes, hop):
    stream, wave = short(n_fft=64, hop=hop), torch.randn(2, 2, sum(sizes))
    state, outputs, given = None, [], 0
    for chunk in wave.split(sizes, 2):
        y, state = stream(chunk, state)
        outputs.append(y)
        given += chunk.shape[2]
        assert given - stream.latency <= sum(y.shape[2] for y in outputs) <= given
    whole, last = stream(wave)
    assert_close(
        torch.cat([*outputs, stream.flush(state)], 2),
        torch.cat([whole, stream.flush(last)], 2),
        1e-5,
    )


@each
def test_one_sample_at_a_time(kind):
    stream, wave = StreamingFrontEnd(kind(), RATE), talkers(1).sum(0)[None]
    assert_close(streamed(stream, wave, 1), streamed(stream, wave), 1e-5)


def test_long_chunks_go_in_pieces(monkeypatch):
    wave = talkers(2).sum(0)[None]
    wave[0, 0, 100:110] = 1e25
    expected = streamed(short(), wave)
    monkeypatch.setattr("torchbss._util.cache.CORE_BYTES", 1)
    assert_close(streamed(short(), wave), expected, 1e-5)
    assert short()(wave)[1].status == Status.NONFINITE


@pytest.mark.parametrize(("n_fft", "hop"), [(64, 16), (64, 32), (100, 30)])
@pytest.mark.parametrize("samples", [1, 63, 1000])
def test_one_channel_comes_back_aligned(n_fft, hop, samples):
    wave = torch.randn(2, 1, samples)
    assert_close(streamed(short(None, n_fft, hop), wave, 37), wave, 1e-4)


@each
def test_nothing_depends_on_input_beyond_the_latency(kind):
    stream, wave = short(kind()), talkers(1).sum(0)[None]
    for change in (3000, 3007, 3008):
        altered = wave.clone()
        altered[..., change:] = 1e3 * torch.randn(2, RATE - change)
        differs = (streamed(stream, wave) != streamed(stream, altered)).any(1)[0]
        assert change - stream.latency <= differs.byte().argmax() <= change


@each
def test_a_state_can_be_stored_and_detached(kind):
    stream, wave = short(kind()), talkers(1).sum(0)[None].requires_grad_()
    first, state = stream(wave[..., :3000])
    torch.save(state.detach().to("cpu"), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    rest = streamed(stream, wave[..., 3000:].detach(), state=loaded)
    assert not rest.requires_grad
    assert_close(torch.cat([first, rest], 2), streamed(stream, wave), 1e-5)


@each
@pytest.mark.parametrize("weights_only", [True, False])
def test_states_of_format_1_still_open(kind, weights_only):
    """The file holds a state, the next chunk, and the output that the writer went on to give."""
    stored = torch.load(
        Path(__file__).parent / "stored/stream_format_1.pt", weights_only=weights_only
    )
    state, chunk, expected = stored[kind.__name__]
    assert_close(streamed(short(kind(), 32), chunk, state=state), expected, 1e-3)


@each
@pytest.mark.parametrize("which", [1, [1], torch.tensor([False, True])])
def test_reset_of_one_stream(kind, which):
    stream, (old, new) = short(kind()), torch.randn(2, 2, 2, 1280)
    cue = torch.randn(129, 2, dtype=torch.cfloat)
    state = stream(old, None, cue)[1]
    after = streamed(stream, new, state=state.reset(which))
    assert torch.equal(after[0], streamed(stream, new, state=state)[0])
    assert_close(after[1:, :, -1280:], streamed(stream, new[1:], cue=cue), 1e-5)


@each
def test_gradients_cross_chunks(kind):
    stream, wave = short(kind(), 64), torch.randn(1, 2, 700)
    expected = gradient(lambda wave: streamed(stream, wave)[:, 0], wave.double())[1]
    assert_close(gradient(lambda wave: streamed(stream, wave, 90)[:, 0], wave)[1], expected, 1e-2)


@each
@pytest.mark.parametrize(("mics", "count"), [(2, 2), (3, 3), (4, 2)])
def test_it_separates(kind, mics, count):
    images = talkers(60, mics, count)
    wave = images.sum(0) + 1e-3 * torch.randn(mics, 60 * RATE)
    assert separation(streamed(short(kind(count)), wave[None])[0], images, 50 * RATE) > 8


@each
@pytest.mark.parametrize("wanted", [0, 1])
@pytest.mark.parametrize("sources", [1, 3])
def test_a_cue_puts_its_talker_first(kind, wanted, sources):
    images = talkers(20, 3)
    wave = images.sum(0) + 1e-3 * torch.randn(3, 20 * RATE)
    y = streamed(short(kind(sources)), wave[None], cue=towards(wanted))[0]
    assert separation(y[:1], images[wanted:], 10 * RATE) > 8


@each
@pytest.mark.parametrize("gain", [1e-6, 3e4])
def test_a_gain_only_scales_the_output(kind, gain):
    wave = talkers(4).sum(0)[None]
    assert_close(streamed(short(kind()), gain * wave) / gain, streamed(short(kind()), wave), 1e-2)


EVENTS = [
    "louder",
    "quieter",
    "silence",
    "hiss",
    "pause",
    "dropout",
    "dead",
    "nan",
    "click",
    "offset",
    "moved",
]


@each
@pytest.mark.parametrize("event", EVENTS)
def test_it_recovers(kind, event):
    """Something happens from second 10 to 70, which is 7500 frames."""
    images, during, after = talkers(80), slice(10 * RATE, 70 * RATE), slice(10 * RATE, None)
    match event:
        case "louder" | "quieter":
            images[..., after] *= 100 if event == "louder" else 0.01
        case "silence" | "hiss":
            images[..., during] = 0
        case "pause":
            images[0, :, during] = 0
        case "moved":
            images[..., after] = images.flip(1)[..., after]
    wave = images.sum(0)
    match event:
        case "hiss":
            wave[:, during] = 1e-4 * torch.randn(2, 60 * RATE)
        case "dropout" | "nan":
            wave[1, 69 * RATE : 70 * RATE] = 0 if event == "dropout" else torch.nan
        case "dead":
            wave[0, during] = 3e-4 * torch.randn(60 * RATE)
        case "click":
            wave[1, 69 * RATE] = 1e6
        case "offset":
            wave += 0.5
    y = streamed(short(kind()), wave[None], RATE)[0]
    assert y.isfinite().all()
    assert separation(y, images, 75 * RATE) > 8


def test_a_knock_teaches_less_than_an_ordinary_frame():
    online, colour = OnlineAuxIVA(1), torch.logspace(0, -2, 129)[:, None, None]
    state = online(colour * torch.randn(1, 129, 2, 100, dtype=torch.cfloat))[1]
    frame = torch.randn(1, 129, 2, 1, dtype=torch.cfloat)
    ordinary, knock = (
        (online(x, state)[1].memory.moments - state.memory.moments).norm()
        for x in (colour * frame, frame)
    )
    assert knock < 0.1 * ordinary


def test_noise_before_the_talkers_does_not_slow_the_start():
    images, stream = talkers(10), StreamingFrontEnd(sample_rate=RATE)
    wave = images.sum(0)[None]
    state = stream(1e-4 * torch.randn(1, 2, 160 * 512))[1]
    late = streamed(stream, wave, state=state)[0, :, -10 * RATE :]
    assert (
        separation(late, images, 6 * RATE)
        > separation(streamed(stream, wave)[0], images, 6 * RATE) - 2
    )


def test_a_cue_for_another_talker_acts_at_once():
    images, stream = talkers(24, 3), StreamingFrontEnd(OnlineAuxIVA(1), RATE)
    wave = (images.sum(0) + 1e-3 * torch.randn(3, 24 * RATE))[None]
    first, state = stream(wave[..., : 18 * RATE], None, towards(0))
    y = torch.cat([first, streamed(stream, wave[..., 18 * RATE :], 999, towards(1), state)], 2)[0]
    assert separation(y, images, 14 * RATE, 17 * RATE) > 8
    assert separation(y, images[1:], 21 * RATE) > 8


@each
def test_gradients_stay_tame_on_alike_channels(kind):
    wave = talkers(20)[0, :1] + 1e-5 * torch.randn(1, 2, 20 * RATE)
    assert (
        gradient(lambda wave: streamed(StreamingFrontEnd(kind(), RATE), wave), wave)[1].abs().max()
        < 1e5
    )


@each
def test_the_others_carry_on_when_the_reference_dies(kind):
    images, stream = talkers(30, 3), short(kind(2))
    wave = images.sum(0) + 1e-3 * torch.randn(3, 30 * RATE)
    wave[0, 10 * RATE :] = 0
    y, state = stream(wave[None])
    assert state.status == Status.DEAD_CHANNEL | Status.DEAD_REFERENCE
    assert separation(y[0], images, 25 * RATE, 29 * RATE, mic=1) > 8


def test_nan_is_reported_for_its_chunk_and_stream():
    stream, wave = short(), torch.randn(2, 2, 1000)
    state = stream(wave)[1]
    state = stream(torch.tensor([[[0.1], [0.1]], [[torch.nan], [0.1]]]), state)[1]
    assert state.status.tolist() == [Status.OK, Status.NONFINITE]
    y, state = stream(wave, state)
    assert y.isfinite().all()
    assert not state.status.any()


@each
def test_an_hour_of_frames_changes_neither_quality_nor_size(kind):
    images, stream, state, found = talkers(60), short(kind()), None, []
    for _ in range(8):  # 60,000 frames, as in an hour with the default hop
        y, state = stream(images.sum(0)[None], state)
        torch.save(state, file := io.BytesIO())
        found.append((separation(y[0, :, 192:], images, 0, 59 * RATE), len(file.getvalue())))
    assert found[-1][0] > max(found[1][0] - 0.5, 5)
    assert found[-1][1] == found[1][1]


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.double])
def test_the_output_has_the_chunk_s_dtype(dtype):
    assert streamed(short(), torch.randn(1, 2, 600).to(dtype), 100).dtype == dtype


def test_defaults_and_mistakes():
    frames = [StreamingFrontEnd(sample_rate=rate).latency + 1 for rate in (8000, 16000, 48000)]
    assert frames == [2048, 2048, 8192]
    wave = torch.randn(2, 2, 10)
    state = short()(wave)[1]
    for error, message, call in [
        (TypeError, "OnlineAuxIVA", lambda: StreamingFrontEnd(OGIVE())),
        (TypeError, "floating-point", lambda: short()(wave.short())),
        (ValueError, "batch, mic, sample", lambda: short()(wave[0])),
        (ValueError, "at most 2 sources", lambda: short(OnlineAuxIVA(3))(wave)),
        (TypeError, "StreamState", lambda: short().flush(None)),
        (TypeError, "StreamState", lambda: short()(wave, state.separator)),
        (ValueError, r"the chunk has \(1, 2\)", lambda: short()(wave[:1], state)),
        (ValueError, "n_fft", lambda: short(n_fft=512)(wave, state)),
        (ValueError, "began as torch.float32", lambda: short()(wave.double(), state)),
    ]:
        with pytest.raises(error, match=message):
            call()

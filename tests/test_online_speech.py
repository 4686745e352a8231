"""`OnlineSpeechExtractor`, on the bundled speech."""

import hashlib
import io
from functools import cache

import numpy as np
import pytest
import torch
from common import assert_close, run, streamed
from pystoi import stoi
from test_movement import walk
from test_speech import dry, heard, recording

from torchbss import FrontEnd, OnlineSpeechExtractor, Status, StreamingFrontEnd, load, ops
from torchbss.app.cli import main
from torchbss.cues import Activity, Direction
from torchbss.priors import Speech
from torchbss.priors.speech import CAUSAL_WEIGHTS
from torchbss.separators.online import focus

RATE, PLACES = 16000, [(3.9, 2.9, 1.3), (2.0, 3.3, 1.3)]


def live(most=0.016, **options):
    return StreamingFrontEnd(OnlineSpeechExtractor(**options), RATE, max_latency=most)


def clarity(y, name="talker"):
    """Of the end of y, if that is where the last playing of the talker ends."""
    said = dry(name)
    return 100 * stoi(said.numpy(), y.flatten()[-len(said) :].numpy(), RATE)


def scene():
    return recording()[None]


@pytest.mark.parametrize(("mics", "most", "gain"), [(4, 0.016, 8), (4, None, 10), (1, 0.128, 0)])
def test_the_talker_comes_out_clearer(mics, most, gain):
    wave = scene()[:, :mics]
    first, second = streamed(live(most), wave.repeat(1, 1, 2)).chunk(2, 2)
    assert clarity(first) > clarity(wave[0, 0])
    assert clarity(second) > clarity(wave[0, 0]) + gain


def test_the_filter_is_milder_for_a_talker_who_walks():
    stream, waves = live(), torch.stack([walk(), recording()])
    y, state = stream(waves)
    walking, still = focus.unrest(state.separator.known.focus)
    assert walking > 0.5 > still
    assert clarity(torch.cat([y, stream.flush(state)], 2)[0]) > clarity(waves[0, 0])


@pytest.mark.parametrize("most", [0.016, None])
def test_cuts_neighbours_gains_and_kernels_change_nothing(most):
    stream, wave = live(most), scene()[..., :RATE]
    expected, both = streamed(stream, wave), torch.cat([1e-9 * wave, 1e9 * wave, 0 * wave])
    found = streamed(stream, both, 333)
    assert_close(1e9 * found[:1], expected, 1e-2)
    assert_close(1e-9 * found[1:2], expected, 1e-2)
    assert not found[2].any()
    assert stream(both)[1].status.tolist() == [0, 0, Status.SILENT]
    assert_close(streamed(stream, wave.double(), 1000).float(), expected, 1e-2)


def test_the_networks_kernel_is_the_network():
    power, mics = torch.rand(2, 150, 3, 192) ** 4, torch.tensor([2.0, 9.0])
    power[0, 20:31] = 0
    network = Speech(causal=True).network_for(power)
    past = fresh = OnlineSpeechExtractor()(torch.zeros(2, 3, 2, 0).cfloat())[1].output
    with ops.backend("torch"):
        expected = network(power, mics, fresh, 0)[0]
    for start, end in [(0, 1), (1, 2), (2, 5), (5, 140), (140, 150)]:
        found, past = network(power[:, start:end], mics, past, start % 2)
        assert_close(found, expected[:, start:end], 1e-4)


@pytest.mark.parametrize(("most", "latency"), [(0.016, 255), (None, 1023), (0.128, 1216)])
def test_nothing_depends_on_input_beyond_the_latency(most, latency):
    stream, wave = live(most), scene()[..., :10000]
    assert stream.latency == latency
    for change in (8703, 9000):
        altered = wave.clone()
        altered[..., change:] = 1e3 * torch.randn(4, 10000 - change)
        differs = (streamed(stream, wave) != streamed(stream, altered))[0, 0]
        assert change - latency <= differs.byte().argmax() <= change


@pytest.mark.parametrize("cut", [4096, 4352, 5000])
def test_a_state_is_stored_and_reset_at_any_stage(cut):
    stream, wave = live(), scene()[..., :12288].repeat(2, 1, 1)
    first, state = stream(wave[..., :cut])
    torch.save(state.detach().to("cpu"), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    rest = streamed(stream, wave[..., cut:], state=loaded.reset(1))
    assert_close(torch.cat([first, rest], 2)[:1], streamed(stream, wave[:1]), 1e-2)
    assert rest.isfinite().all()
    if cut == 4096:
        assert_close(rest[1:, :, 255:], streamed(stream, wave[1:, :, cut:]), 1e-2)


@cache
def undisturbed():
    return clarity(streamed(live(), scene().repeat(1, 1, 3)))


@pytest.mark.parametrize("event", ["loud start", "knocks", "jump", "nan", "dead reference"])
def test_it_recovers(event):
    wave, before = scene().repeat(1, 1, 3), 2 * RATE
    expected = undisturbed()
    if event == "loud start":
        wave[..., : 5 * RATE] *= 100
    elif event == "knocks":
        wave[..., : 5 * RATE].unflatten(2, (5, RATE))[..., -800:] += (
            30 * wave.std() * torch.randn(800)
        )
    elif event == "jump":
        wave[..., :before] = wave[..., :before].flip(1)
    elif event == "nan":
        wave[0, 1, before : before + 500] = torch.nan
    else:
        wave[0, 0, before:] = 0
    y, state = live()(wave)
    lost = expected - clarity(torch.cat([y, live().flush(state)], 2))
    assert lost < (8 if event in ("knocks", "dead reference") else 4)
    flags = {"nan": Status.NONFINITE, "dead reference": Status.DEAD_CHANNEL | Status.DEAD_REFERENCE}
    assert state.status == flags.get(event, Status.OK)


def test_a_wake_word_keeps_its_talker_also_when_it_is_told_late():
    own, rival = map(heard, (dry(), dry("background")), PLACES)
    wave = torch.cat([own[:, : 2 * RATE], rival, own + rival], 1)[None]
    wave += 0.01 * own.std() * torch.randn_like(wave)
    stream, cue = live(), Activity.of_segments([(0, 1.5)])
    y = streamed(stream, wave, 4000, cue)
    assert clarity(y) > clarity(wave[0, 0]) + 10
    alone, uncued = slice(3 * RATE, 5 * RATE), streamed(stream, wave)
    assert y[..., alone].std() < 0.4 * uncued[..., alone].std()
    state = stream(wave[..., : 2 * RATE])[1]
    late = streamed(stream, wave[..., 2 * RATE :], cue=cue, state=state)
    assert clarity(late) > clarity(wave[0, 0]) + 10
    with pytest.raises(ValueError, match="too far back"):
        stream(wave[..., :1], stream(wave)[1], cue)


def test_clean_speech_is_left_alone_and_a_long_pause_changes_little():
    clean = torch.stack([dry().roll(mic) for mic in range(3)]).repeat(1, 2)[None]
    y = streamed(live(), clean + 1e-4 * torch.randn_like(clean))
    assert_close(y[0, 0, -len(dry()) :], dry(), 0.05)
    pause = 0.01 * heard(torch.randn(6 * RATE), (1, 4, 1.5))[None]
    direct, paused = (
        clarity(streamed(live(), torch.cat([scene(), between, scene()], 2)))
        for between in (pause[..., :0], pause)
    )
    assert paused > direct - 3


def test_gradients_reach_the_input_and_the_weights():
    prior, wave = Speech(learn=True, causal=True), scene()[:, :2, :6000].clone().requires_grad_()
    y = streamed(live(prior=prior), wave, 2500)
    assert_close(y, streamed(live(), wave.detach()), 1e-2)
    y[..., 5000:].square().sum().backward()
    for grad in (
        wave.grad[..., :1000],
        prior.network.gain.weight.grad,
        prior.network.loading.bias.grad,
    ):
        assert grad.isfinite().all()
        assert grad.any()


def test_mistakes():
    wave = scene()[..., :2000]
    with pytest.raises(TypeError, match="causal=True"):
        OnlineSpeechExtractor(prior=Speech())
    with pytest.raises(TypeError, match="such as FIVE"):
        FrontEnd(OnlineSpeechExtractor())
    with pytest.raises(ValueError, match="one talker's activity"):
        live()(wave, None, Activity.of_segments([(0, 1)], [(1, 2)]))
    with pytest.raises(ValueError, match="has 3 mics"):
        live()(wave, None, Direction(torch.eye(3), [0, 1, 0]))
    with pytest.raises(ValueError, match="reference"):
        live(reference=4)(wave)


def test_the_weights_have_a_card():
    digest = hashlib.sha256(CAUSAL_WEIGHTS.read_bytes()).hexdigest()
    assert digest in CAUSAL_WEIGHTS.with_name("README.md").read_text()


def test_the_pipe_gives_what_python_does(monkeypatch, capsysbinary):
    wave = scene()[..., :RATE]
    raw = "--rate", RATE, "--channels", 4, "--encoding", "f32le", "front_end.max_latency=0.016"
    given = io.BytesIO(wave[0].T.contiguous().numpy().tobytes())
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(given))
    assert main(["enhance", "-", "-", *map(str, raw)]) == 0
    printed = capsysbinary.readouterr()
    found = torch.tensor(np.frombuffer(printed.out, np.float32))
    assert_close(found, streamed(live(), wave)[0, 0], 1e-2)
    assert b"latency: 0.016 s" in printed.err


def test_the_recipe_trains_a_prior_for_it(here, capsys):
    small = "data.scenes=2 data.validation_scenes=2 data.batch_size=2 trainer.max_epochs=1"
    scenes = "recipe.mics=[2]", "recipe.seconds=[0.5]"
    status, printed = run(capsys, "train", "recipe=speech_causal", *scenes, *small.split())
    assert status == 0, printed
    prior = load("torchbss-train/front_end.pt").separator.prior
    start = Speech(learn=True, pretrained=prior.pretrained, causal=True)
    assert not torch.equal(prior.network.frames.weight, start.network.frames.weight)
    assert streamed(live(prior=prior), scene()[..., :6000]).isfinite().all()

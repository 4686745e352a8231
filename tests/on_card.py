"""The GPU branches, on the stand-in card. `test_card.py` runs this file in a process of its own."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from card import Card
from common import assert_close, talkers
from test_clocks import skewed
from test_meetings import meeting
from test_stages import PerBlock, Tapped

from benchmarks.gpu import checks, timings
from benchmarks.gpu.inputs import Setup
from benchmarks.suite.inputs import Shape, record
from torchbss import (
    FIVE,
    GEV,
    GSS,
    MVDR,
    NGIVA,
    OGIVE,
    STFT,
    WPE,
    AuxIVA,
    BlockwiseFrontEnd,
    FrontEnd,
    Graphed,
    MeetingFrontEnd,
    OnlineAuxIVA,
    OnlineSpeechExtractor,
    SpeechExtractor,
    Status,
    StreamingFrontEnd,
    ops,
    priors,
)
from torchbss._util.trees import tensors_in
from torchbss.cues import Activity, Direction, Mask
from torchbss.data.resampling import resample
from torchbss.stages import RemoveOffset
from torchbss.stages.speech import Listener

CUDA, LENGTHS = torch.device("cuda:1"), [4000, 3000, 4000, 4000]
SETUP = Setup(torch.device("standin:0"), "triton", 9, 3, 100)


@pytest.fixture(scope="module")
def wave():
    """Healthy, with a dead first microphone, crackling, and with NaN."""
    torch.manual_seed(0)
    wave = talkers(1, mics=3, count=1, rate=4000).repeat(4, 1, 1) + 3e-3 * torch.randn(4, 3, 4000)
    wave[1, 0], wave[3, 1, 5] = 0, torch.nan
    wave[2, 1] += torch.randn(4000) * (torch.rand(400) < 0.02).repeat_interleave(10)
    return wave


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


CUES = {
    "none": lambda: None,
    "direction": lambda: Direction(torch.eye(3) / 20, [1, 1, 1]),
    "segments": lambda: Activity.of_segments([(0, 0.4)], [(0.5, 0.7)]),
    "mask": lambda: Mask(torch.rand(4, 33, 251)),
}
FRONT_ENDS = [
    *((FIVE, cue) for cue in CUES),
    *((SpeechExtractor, cue) for cue in CUES),
    (partial(GSS, 2, taps=1), "segments"),
    *((partial(AuxIVA, 2), cue) for cue in CUES),
    *((kind, "mask") for kind in (MVDR, GEV, PerBlock, Tapped)),
    (partial(OGIVE, 3, tol=1e-3, learn_steps=True), "none"),
    (partial(NGIVA, 3), "segments"),
    (lambda: FIVE(2, prior=priors.LowRank()), "none"),
    (lambda: False, "none"),
    (torch.nn.Identity, "none"),
]


@pytest.mark.parametrize(("make", "cue"), FRONT_ENDS)
def test_a_front_end_gives_what_the_cpu_does(make, cue, wave, deterministic):
    """The lengths and the cue stay on the CPU, where callers make them."""
    front, cue = FrontEnd(make(), 4000, n_fft=64, dereverb=WPE(2)), CUES[cue]()
    with torch.no_grad():
        expected = front.estimate(wave, LENGTHS, cue)
        with Card() as card:
            fit = front.to(CUDA).estimate(wave.to(CUDA), LENGTHS, cue)
            assert fit.output.device == CUDA
            output, status = fit.output.cpu(), fit.status.cpu()
    assert card.kernels
    assert torch.equal(status, expected.status)
    assert_close(output[:3], expected.output[:3], 2e-2)


def replayed(module, *arguments):
    """The result of a call, and whether a graph alone gave it."""
    kernels = Card.current.kernels
    kernels.clear()
    with torch.no_grad():
        return module(*arguments), kernels.keys() == {"graph"}


@pytest.mark.parametrize(("make", "cue"), FRONT_ENDS[1:5])
def test_a_graph_gives_what_the_front_end_does(make, cue, wave):
    """Nine items of 4000 samples are padded to ten of 4096."""
    front, cue = FrontEnd(make(), 4000, n_fft=256 if cue == "none" else 64), CUES[cue]()
    cue = Mask(cue.values[:1]) if isinstance(cue, Mask) else cue
    wave = wave[[0, 1, 2] * 3]
    with Card():
        graphed = Graphed(front).to(CUDA)
        for _ in range(2):
            replayed(graphed, wave.to(CUDA), None, cue)
        arguments = (2 * wave.flip(0)).to(CUDA), LENGTHS[:3] * 3, cue
        fit, by_graph = replayed(graphed.estimate, *arguments)
        if not by_graph:  # Lengths are a new branch.
            fit, by_graph = replayed(graphed.estimate, *arguments)
        expected = replayed(front.estimate, *arguments)[0]
        pairs = [(a.cpu(), b.cpu()) for a, b in zip(*map(tensors_in, (fit, expected)), strict=True)]
    assert by_graph
    assert [a.shape for a, _ in pairs] == [b.shape for _, b in pairs]
    assert all(torch.equal(a, b) for a, b in pairs if not (a.is_floating_point() or a.is_complex()))
    assert_close(*pairs[0], 1e-2)


def test_a_graph_yields_to_a_rare_branch_and_to_new_settings(wave):
    front = FrontEnd(FIVE(1), n_fft=64)
    graphed = Graphed(front)
    with Card():
        healthy, broken = wave[:1].to(CUDA), wave[3:].to(CUDA)
        first = [replayed(graphed, healthy) for _ in range(20)]
        assert [by_graph for _, by_graph in first[:3]] == [False, False, True]
        fit, by_graph = replayed(graphed.estimate, broken)
        assert (fit.status.tolist(), by_graph) == ([Status.NONFINITE], False)
        assert replayed(graphed, 2 * healthy)[1]
        assert_close(first[-1][0].cpu(), first[0][0].cpu(), 1e-6)  # It was a copy.
        front.separator.n_iter = 2
        assert not replayed(graphed, healthy)[1]
        assert not replayed(deepcopy(graphed), healthy)[1]
        with pytest.raises(ValueError, match="a mask must broadcast"):
            graphed(healthy, None, Mask(torch.rand(33, 240)))


def test_a_graph_follows_the_clocks():
    wave = resample(skewed(meeting()[0][:, : 4 * 16000], [2, 3], 0.3, 100), 16000, 4000)[None]
    front = FrontEnd(FIVE(1), 4000)
    graphed, expected = Graphed(front), front.estimate(wave)
    with Card():
        fit, _ = [replayed(graphed.estimate, wave.to(CUDA)) for _ in range(3)][-1]
        # The second look at the clocks is outside the graph.
        assert Card.current.kernels.keys() == {"graph", "fused"}
        assert fit.status.tolist() == expected.status.tolist()
        assert_close(fit.output.cpu(), expected.output, 2e-2)
    assert expected.clocks is not None


def test_calls_go_on_if_a_capture_fails(wave, monkeypatch):
    monkeypatch.setattr(RemoveOffset, "forward", lambda _, x: x / float(x.abs().max()))
    graphed = Graphed(FrontEnd(FIVE(1), n_fft=64))
    with Card(), pytest.warns(UserWarning, match="without CUDA graphs"):
        outputs = [replayed(graphed, wave[:1].to(CUDA))[0].cpu() for _ in range(3)]
    assert torch.equal(outputs[0], outputs[2])


def test_what_a_graph_does_not_suit_runs_without_one(wave):
    own = Graphed(FrontEnd(PerBlock(), n_fft=64))
    looped = Graphed(StreamingFrontEnd(OnlineAuxIVA(prior=priors.Smoothed()), n_fft=64))
    with Card() as card, torch.no_grad():
        x, cue = wave[:1, :, :160].to(CUDA), Mask(torch.rand(33, 11))
        state = looped(x[..., :64])[1]
        for _ in range(3):
            own(x, None, cue), looped(x[..., :16], state)
            assert not card.kernels["graph"]


def test_a_stream_of_graphs_never_waits(wave):
    stream, state, outputs = StreamingFrontEnd(n_fft=64), None, []
    graphed = Graphed(stream)
    with Card() as card:
        for chunk in wave[:2, :, :640].to(CUDA).split(80, 2):
            stalls = card.stalls()
            (y, state), by_graph = replayed(graphed, chunk, state)
            outputs.append(y)
        assert (by_graph, card.stalls()) == (True, stalls)
        found = torch.cat(outputs, 2).cpu()
    assert_close(found, stream(wave[:2, :, :640])[0], 1e-3)


def test_the_speech_stream_with_little_latency():
    wave = 0.1 * torch.randn(1, 2, 1920)
    stream = StreamingFrontEnd(OnlineSpeechExtractor(), 1000, max_latency=0.016)
    graphed, cue, state, outputs = Graphed(stream), Activity.of_segments([(0, 0.5)]), None, []
    with torch.no_grad():
        expected = stream(wave, None, cue)[0]
        with Card():
            for chunk in wave.to(CUDA).split(256, 2):
                y, state = graphed(chunk, state, None if outputs else cue)
                outputs.append(y.cpu())
    assert_close(torch.cat(outputs, 2), expected, 1e-2)


def test_the_default_finds_faults_with_deterministic_algorithms(wave, deterministic):
    with Card():
        status = FrontEnd(n_fft=64).estimate(wave.to(CUDA)).status
        status = (status & ~int(Status.NO_SPEECH | Status.SEVERAL_TALKERS)).tolist()
    dead = Status.DEAD_CHANNEL | Status.DEAD_REFERENCE
    assert status == [Status.OK, dead, Status.BROKEN_CHANNEL, Status.NONFINITE]


@pytest.mark.parametrize("lengths", [[4000, 3000], torch.tensor([4000, 3000])])
def test_the_inverse_transform_takes_lengths_from_the_cpu(lengths):
    stft, wave = STFT(64, 16), ops.cleared(torch.randn(2, 1, 4000), torch.as_tensor(lengths))
    X = ops.cleared(stft(wave), stft.frames(torch.as_tensor(lengths)))
    with Card():
        assert_close(stft.inverse(X.to(CUDA), 4000, lengths), wave, 1e-5)


def test_a_stream_moves_between_devices(wave):
    stream, state, outputs = StreamingFrontEnd(n_fft=64), None, []
    with Card() as card:
        for chunk, device in zip(wave[:2].split(1000, 2), [CUDA, "cpu"] * 2, strict=True):
            y, state = stream(chunk.to(device), state and state.to(device), CUES["direction"]())
            outputs.append(y.cpu())
    assert card.kernels["scan"]
    assert_close(torch.cat(outputs, 2), stream(wave[:2], None, CUES["direction"]())[0], 1e-3)


def test_a_meeting_on_two_clocks():
    wave = resample(skewed(meeting()[0][:, : 8 * 16000], [2, 3], 0.3, 100), 16000, 4000)
    front = MeetingFrontEnd(FrontEnd(None, 4000))
    with torch.no_grad():
        expected = front(wave)
        with Card():
            found = front(wave.to(CUDA))
            output = found.output.cpu()
    assert (found.turns, found.status) == (expected.turns, Status.CLOCKS_ALIGNED)
    assert_close(output, expected.output, 5e-2)


def test_a_long_recording():
    wave = talkers(25, mics=3, rate=400).sum(0)[None] + 1e-3 * torch.randn(3, 10000)
    long = BlockwiseFrontEnd(FrontEnd(AuxIVA(2, n_src=2), 400, n_fft=16), max_samples=13000)
    with Card():
        found = long(wave.to(CUDA)).cpu()
    assert_close(found, long(wave), 1e-2)


def launches_and_waits(separator, mics):
    """For 8 s, since a fused function takes more launches for more work."""
    wave, front = record(Shape(mics), talkers=1).wave, FrontEnd(separator)
    for _ in range(2):  # The first call uploads the weights.
        with Card() as card, torch.no_grad():
            front(wave.to(CUDA))
    return card.launches.total() + card.kernels.total(), card.waits.total()


@pytest.mark.parametrize(("separator", "mics", "most"), [(FIVE(), 6, 120), (None, 2, 498)])
def test_a_front_end_keeps_to_its_launches_and_waits(separator, mics, most):
    launches, waits = launches_and_waits(separator, mics)
    assert launches <= most
    assert waits <= 10


def test_a_chunk_of_a_stream_keeps_to_its_launches_and_never_waits():
    stream, state = StreamingFrontEnd(n_fft=64), None
    with Card():
        chunks = torch.randn(3, 2, 3, 64).to(CUDA).unbind()
    for chunk in chunks:
        with Card() as card, torch.no_grad():
            state = stream(chunk, state)[1]
    assert card.launches.total() + card.kernels.total() <= 15
    assert not card.waits


def test_a_graph_s_two_passes_agree_on_whether_a_prior_is_learning(wave, monkeypatch):
    seen, flags = [], Listener.flags
    monkeypatch.setattr(Listener, "flags", lambda *given: seen.append(given[3]) or flags(*given))
    front = FrontEnd(SpeechExtractor(0, prior=priors.Speech(learn=True)), n_fft=64)
    with Card():
        Graphed(front).to(CUDA)(wave[:1].to(CUDA))
    assert seen == [True]


@pytest.mark.parametrize("case", checks.cases(SETUP), ids=lambda case: case.name)
def test_the_checks_of_a_gpu_run(case, monkeypatch):
    monkeypatch.setattr(checks, "STREAM_FRAMES", 4)
    with Card():
        assert {record["status"] for record in case.records()} == {"ok"}


def test_graphs_in_training():
    with Card() as card, ops.backend("triton"):
        (record,) = checks.graph_training(SETUP._replace(frames=41))
    assert record["status"] == "ok", record
    assert card.kernels["graph"] == 4


@pytest.mark.parametrize("name", [*timings.BATCH, *timings.ONLINE])
def test_the_timings_of_a_gpu_run(name, monkeypatch):
    monkeypatch.setattr(timings, "_median", lambda function, _: function() is None or 1.0)
    monkeypatch.setattr(timings, "LOOPED_FRAMES", 5)
    with Card():
        (record,) = timings.timed(SETUP._replace(frames=40), name, [2], "backward")
    assert record.keys() == {"batch", "ms", "reads_of_X", "plain_ms", "speed_up"}, record

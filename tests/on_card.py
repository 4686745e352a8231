"""The GPU branches, on the stand-in card. `test_card.py` runs this file in a process of its own."""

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
    MeetingFrontEnd,
    SpeechExtractor,
    Status,
    StreamingFrontEnd,
    ops,
    priors,
)
from torchbss.cues import Activity, Direction, Mask
from torchbss.data.resampling import resample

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


@pytest.mark.parametrize(
    ("separator", "launches"), [(FIVE(), 950), (None, 2300)], ids=["five", "default"]
)
def test_a_front_end_keeps_to_its_launches_and_waits(wave, separator, launches):
    for _ in range(2):  # The first call uploads the weights.
        with Card() as card:
            FrontEnd(separator, n_fft=64)(wave[:1].to(CUDA))
    print(card.launches.total() + card.kernels.total(), card.waits, card.uploads)
    assert card.launches.total() + card.kernels.total() <= launches
    assert card.waits.total() <= 12


@pytest.mark.parametrize("case", checks.cases(SETUP), ids=lambda case: case.name)
def test_the_checks_of_a_gpu_run(case, monkeypatch):
    monkeypatch.setattr(checks, "STREAM_FRAMES", 4)
    with Card():
        assert {record["status"] for record in case.records()} == {"ok"}


@pytest.mark.parametrize("name", [*timings.BATCH, *timings.ONLINE])
def test_the_timings_of_a_gpu_run(name, monkeypatch):
    monkeypatch.setattr(timings, "_median", lambda function, _: function() is None or 1.0)
    monkeypatch.setattr(timings, "LOOPED_FRAMES", 5)
    with Card():
        (record,) = timings.timed(SETUP._replace(frames=40), name, [2], "backward")
    assert record.get("plain_failed") is None
    assert record.keys() == {"batch", "ms", "reads_of_X", "plain_ms", "speed_up"}, record

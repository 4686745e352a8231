"""Recordings too long to hold at once, and resampling."""

import pytest
import soundfile
import torch
from common import assert_close, run, separation, streamed, talkers
from hypothesis import given, settings
from hypothesis import strategies as st

from torchbss import NGIVA, AuxIVA, BlockwiseFrontEnd, FrontEnd, StreamingFrontEnd
from torchbss.cues import Activity, Mask
from torchbss.data.resampling import resample, resampled

RATE = 4000
BLOCKS = f"max_samples={3 * 11 * RATE}"


def through(capsys, verb, wave, *options):
    soundfile.write("in.wav", wave.T, RATE, "FLOAT")
    status, printed = run(
        capsys, verb, "in.wav", "out" if verb == "separate" else "out.wav", BLOCKS, *options
    )
    assert status == 0, printed
    names = ["out.wav"] if verb == "enhance" else [f"out/in_source{k}.wav" for k in range(2)]
    return torch.stack(
        [torch.from_numpy(soundfile.read(name, dtype="float32")[0]) for name in names]
    )


@pytest.fixture
def images(here):
    return talkers(60, mics=3, rate=RATE)


def noisy(images):
    return images.sum(0) + 1e-3 * torch.randn(images.shape[1:])


def test_blocks_join_without_a_seam(images, capsys, monkeypatch):
    lengths, estimate = [], FrontEnd.estimate
    monkeypatch.setattr(
        FrontEnd, "estimate", lambda f, x, *a: lengths.append(x.shape[2]) or estimate(f, x, *a)
    )
    clean = images[0, :1].expand(3, -1)[:, :-7]
    assert_close(through(capsys, "enhance", clean, "separator=five")[0], clean[0], 0.01)
    assert len(lengths) > 5
    assert max(lengths) <= 11 * RATE


@pytest.mark.parametrize("options", [[], ["cue.segments=[[0,14],[28,60]]"]])
def test_the_extracted_talker_stays_while_another_is_louder(images, capsys, options):
    images[1] *= 0.3
    images[1, :, 28 * RATE : 45 * RATE] *= 8
    images[0, :, 14 * RATE : 28 * RATE] *= not options
    y = through(capsys, "enhance", noisy(images), "separator=five", *options)
    kept = images if options or separation(y, images) > 0 else images.flip(0)
    assert (
        min(separation(y, kept, t * RATE, (t + 4) * RATE) for t in (0, 8, 30, 36, 42, 50, 56)) > 3
    )


@pytest.mark.parametrize("seed", range(3))
def test_separated_talkers_keep_their_outputs_across_pauses(here, capsys, seed):
    images = talkers(60, mics=3, count=3, rate=RATE, seed=seed)[1:]  # Neither is in front.
    images[0, :, 12 * RATE : 33 * RATE], images[1, :, 24 * RATE : 45 * RATE] = 0, 0
    y = through(
        capsys,
        "separate",
        noisy(images),
        "separator=auxiva",
        "separator.n_src=2",
        "front_end.n_fft=256",
    )
    assert separation(y, images) > 10


def test_python_does_what_the_command_does(images, capsys):
    wave, long = noisy(images), BlockwiseFrontEnd(FrontEnd(sample_rate=RATE), 3 * 11 * RATE)
    y = long(torch.stack([wave, 2 * wave]))
    assert_close(y[0], through(capsys, "enhance", wave), 1e-4)
    assert_close(y[1], 2 * y[0], 1e-3)
    assert torch.equal(long(wave[None, :, :9000]), long.front(wave[None, :, :9000]))
    with pytest.raises(ValueError, match="needs the recording whole"):
        long(wave[None], Mask(torch.ones(129, 1)))


@pytest.mark.parametrize("separator", [AuxIVA(5, n_src=2), NGIVA(30)], ids=["auxiva", "ngiva"])
def test_blocks_keep_the_order_of_several_cued_talkers_and_pass_gradients(images, separator):
    first = torch.arange(60 * RATE) // (2 * RATE) % 3 > 0
    active = torch.stack([first, first.roll(2 * RATE)])
    images = images.flip(0) * active[:, None]
    wave = noisy(images)[None].requires_grad_()
    y = BlockwiseFrontEnd(FrontEnd(separator, RATE), 3 * 11 * RATE)(wave, Activity(active[None]))
    assert_close(y[0, :2], images[:, 0], 0.3)
    assert 0 < torch.autograd.grad(y.square().sum(), wave)[0].norm() < torch.inf


def test_a_stream_goes_on_from_block_to_block(images, capsys):
    wave = images.sum(0)
    y = through(capsys, "enhance", wave, "separator=online_auxiva")
    assert_close(y, streamed(StreamingFrontEnd(sample_rate=RATE), wave[None])[0, :1], 1e-4)


def test_a_peak_in_the_last_block_sets_one_gain_for_all(images, capsys):
    wave = images[0, :1].expand(3, -1).clone()
    wave[:, -RATE:] *= 100
    y = through(capsys, "enhance", wave, "separator=five", "output.rate=6000")
    expected = resample(wave[:1], RATE, 6000)
    assert_close(y, 0.99 * expected / expected.abs().max(), 0.02)
    assert y.abs().max() < 1


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.sampled_from([(48000, 16000), (44100, 16000), (8000, 16000), (16000, 22050)]),
    st.lists(st.integers(0, 3000), min_size=1, max_size=5).filter(sum),
)
def test_resampling_in_chunks_is_resampling(rates, sizes):
    wave = torch.randn(2, sum(sizes), generator=torch.Generator().manual_seed(0))
    assert_close(
        torch.cat([*resampled(wave.split(sizes, 1), *rates)], 1), resample(wave, *rates), 1e-5
    )

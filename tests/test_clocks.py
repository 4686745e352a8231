"""Several devices, each with a clock of its own."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from common import assert_close, run
from scipy.ndimage import map_coordinates
from test_speech import SAMPLES, dry, heard, quality, recording

import torchbss
from torchbss import FIVE, AuxIVA, BlockwiseFrontEnd, FrontEnd, Status
from torchbss.stages import AlignClocks, Clocks
from torchbss.stages.clocks import on_one_clock

RATE = 16000


def skewed(wave, channels, offset, ppm):
    """As a device hears it that started `offset` seconds early, and is `ppm` fast."""
    times, wave = (np.arange(wave.shape[1]) - offset * RATE) / (1 + 1e-6 * ppm), wave.clone()
    for k in channels:
        wave[k] = torch.from_numpy(map_coordinates(wave[k].numpy(), [times], order=5))
    return wave


def elsewhere(mics):
    """Another talker in another room."""
    return 0.03 * heard(dry("background").flip(0), (1.2, 1.0, 1.4), mics, 0.3)


@pytest.mark.parametrize("seed", range(6))
def test_any_offset_and_drift_are_found(seed):
    rng = np.random.default_rng(seed)
    offset, ppm = rng.choice([0, rng.uniform(-1, 1)]), rng.choice([-1, 1]) * rng.uniform(60, 200)
    moved = sorted(1 + rng.choice(3, rng.integers(1, 3), replace=False))
    _, clocks = AlignClocks().estimate(skewed(recording(), moved, offset, ppm)[None])
    assert clocks.moved[0].nonzero().flatten().tolist() == moved
    assert len(clocks.offset.unique()) == len(clocks.drift.unique()) == 2
    assert abs(clocks.offset[0, moved[0]] - offset) < 1e-3
    assert abs(1e6 * clocks.drift[0, moved[0]] - ppm) < 8


@pytest.mark.parametrize(("offset", "ppm"), [(0.1, 0), (0, 200), (-0.04, -100)])
def test_the_default_loses_little_against_one_clock(offset, ppm):
    batch = torch.stack([recording(), skewed(recording(), [2, 3], offset, ppm)])
    fit = FrontEnd().estimate(batch)
    assert fit.status.tolist() == [Status.OK, Status.CLOCKS_ALIGNED]
    shared, aligned = map(quality, fit.output[:, 0])
    assert aligned > shared - 1.5
    assert aligned > quality(FrontEnd(align=False)(batch[1:])[0, 0]) + 1


def test_one_array_is_left_as_it_is():
    """With a talker who walks, with a dead channel, and with microphones metres apart."""
    shares = (1 - (torch.linspace(0, 7, SAMPLES) - torch.arange(8)[:, None]).abs()).clamp_min(0)
    walking = sum(heard(s * dry(), (3.6, 1.9 + k / 9, 1.3), 4, 0.2) for k, s in enumerate(shares))
    dead = recording() * torch.tensor([0, 1, 1, 1])[:, None]
    batch = torch.stack([recording(), walking, dead, skewed(recording(), [1, 3], 0.009, 0)])
    assert AlignClocks()(batch) is batch


@pytest.mark.parametrize("kind", ["offset", "hiss", "faint talk"])
def test_unused_inputs_do_not_pass_for_a_device(kind):
    spare = {"offset": torch.ones(1, SAMPLES), "hiss": torch.randn(1, SAMPLES) / 99}.get(kind)
    spare = 1e-4 * elsewhere(2) if spare is None else spare.expand(2, -1)
    wave = torch.cat([spare, recording()])[None]
    assert AlignClocks(reference=0)(wave) is wave


def test_reading_in_parts_gives_the_same_and_undoes_the_clock():
    smooth = torch.fft.irfft(torch.fft.rfft(recording())[:, : SAMPLES // 4], SAMPLES)
    wave, moved = skewed(smooth, [1], 0.2003, 150), torch.tensor([0.0, 1, 0, 0])
    clocks = Clocks(0.2003 * moved, 150e-6 * moved, moved > 1)
    read = on_one_clock(lambda start, stop: wave[:, start:stop], SAMPLES, RATE, clocks)
    whole = read(0, SAMPLES)
    assert torch.equal(whole[[0, 2, 3]], wave[[0, 2, 3]])
    assert_close(whole[1, 500:-4000], smooth[1, 500:-4000], 0.02)
    assert_close(whole[1, -3000:], smooth[1, -3000:], 0.8)  # The device had stopped by then.
    parts = [read(start, start + SAMPLES // 4) for start in range(0, SAMPLES, SAMPLES // 4)]
    assert_close(torch.cat(parts, 1), whole, 0.02)


def test_the_reference_keeps_its_clock_and_gradients_flow():
    wave = skewed(recording(), [2, 3], 0.25, 0)[None].requires_grad_()
    fit = FrontEnd(FIVE(reference=2)).estimate(wave)
    assert fit.clocks.moved.tolist() == [[True, True, False, False]]
    fit.output.square().sum().backward()
    assert (wave.grad[0].norm(dim=1) > 0).all()


def test_of_groups_that_cannot_be_aligned_the_best_is_used():
    noisy = elsewhere(2) + 0.01 * torch.randn(2, SAMPLES)
    wave = torch.cat([noisy, recording(snr=20)])[None]
    fit = FrontEnd().estimate(wave)
    assert Status(int(fit.status)) == Status.UNALIGNED_CHANNEL | Status.DEAD_REFERENCE
    assert fit.dropped.tolist() == [[True] * 2 + [False] * 4]
    assert quality(fit.output[0, 0]) > quality(FrontEnd()(wave[:, 2:])[0, 0]) - 1
    pinned = FrontEnd(FIVE(reference=1)).estimate(wave)
    assert pinned.dropped.tolist() == [[False] * 2 + [True] * 4]
    assert FrontEnd(AuxIVA(1)).estimate(wave).clocks is None  # It has outputs for both.


def test_a_long_recording_five_seconds_apart():
    parts = [recording().chunk(8, 1)[k] for _ in range(6) for k in torch.randperm(8)]
    wave = skewed(torch.cat(parts, 1), [2, 3], -5, 200)
    long = BlockwiseFrontEnd(FrontEnd(FIVE(1)), max_samples=4 * 12 * RATE)
    fits = [*long.fits(lambda start, stop: wave[:, start:stop], wave.shape[1])]
    assert len(fits) == 2
    for fit in fits:
        assert Status.CLOCKS_ALIGNED in Status(int(fit.status))
        assert_close(fit.clocks.offset[0], [0, 0, -5, -5], 2e-4)
        assert_close(fit.clocks.drift[0], [0, 0, 2e-4, 2e-4], 0.01)


def test_the_commands_report_the_clocks(here, capsys):
    Path("in").mkdir()
    soundfile.write("in/a.wav", skewed(recording(), [2, 3], -0.25, 120).T, RATE, "FLOAT")
    _, printed = run(capsys, "enhance", "in/a.wav", "a.wav")
    assert "channels 2, 3 was aligned: it started 0.250 s late" in printed
    assert "aligned" not in run(capsys, "enhance", "in/a.wav", "a.wav", "front_end.align=false")[1]
    run(capsys, "enhance", "in", "out", "corpus.workers=1")
    (clock,) = json.loads(Path("out/report.jsonl").read_text())["clocks"]
    near = {"offset": pytest.approx(-0.25, abs=1e-3), "ppm": pytest.approx(120, abs=8)}
    assert clock == {"channels": [2, 3], **near}


def test_a_checkpoint_keeps_the_setting(here):
    torchbss.save(FrontEnd(torchbss.GSS(3, taps=0), align=False), "a.pt")
    front = torchbss.load("a.pt")
    assert (front.align, front.separator.em_iterations, front.separator.taps) == (False, 3, 0)

"""The benchmarks run, on inputs too small to mean anything."""

import csv
import os
from itertools import accumulate
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
from common import assert_close, mixture, talkers

from benchmarks import __main__ as suite
from benchmarks import enhancement, everyday, iterations, online, plain, quality, training
from benchmarks.suite import cells, commands, first_call, jobs, tradeoff
from benchmarks.suite.inputs import Recording, Shape
from torchbss import OGIVE, ops
from torchbss.data.scenes import demo_scene
from torchbss.priors import Laplace


def test_plain_torch_is_the_same_algorithm():
    X = mixture()
    options = {"preconditioner": "none", "rule": "gradient", "start_filter": "delay_and_sum"}
    ours = OGIVE(5, prior=Laplace(1e-14), step_size=0.1, balance=0, **options)(X)
    theirs = plain.ogive(X, 5)
    assert_close(theirs * (ours / theirs)[..., :1], ours, 1e-7)


def test_iterations(monkeypatch, capsys):
    arguments = "iterations --device cpu --batch 2 --shape 5 2 30 --rounds 1"
    monkeypatch.setattr("sys.argv", arguments.split())
    iterations.main()
    assert "x plain torch OGIVE" in capsys.readouterr().out


def test_quality_reads_both_kinds_of_scene(monkeypatch, capsys, tmp_path):
    images = torch.stack(demo_scene()[:2])[..., :12000].numpy()
    np.savez(tmp_path / "one.npz", images=images, rate=16000)
    for folder, image in zip(("target", "noise"), images, strict=True):
        (tmp_path / folder).mkdir()
        soundfile.write(tmp_path / folder / "two.wav", image.T, 16000, "FLOAT")
    options = ["--iterations", "3", "--tune", "1", "--plot", str(tmp_path / "plot.png")]
    monkeypatch.setattr("sys.argv", ["quality", str(tmp_path), *options])
    quality.main()
    lines = capsys.readouterr().out.splitlines()
    rows = {cells[0]: cells[1:] for cells in (line[2:-2].split(" | ") for line in lines[4:])}
    assert "on 2 scenes" in lines[0]
    assert rows["std"] == ["0.00"] * 9
    assert float(rows["median"][7]) > 5
    assert (tmp_path / "plot.png").stat().st_size > 10000


@pytest.mark.parametrize("loop", [plain.online_ngiva, plain.online_auxiva])
def test_the_plain_loops_separate(loop):
    sources = torch.randn(1, 20, 2, 1500, dtype=torch.cfloat) * torch.rand(2, 1500) ** 3
    Y = loop(
        torch.tensor([[1, 0.5], [0.4j, 1]]) @ sources, 0.05 if "ngiva" in loop.__name__ else 0.995
    )
    assert_close(Y[:, :, 0, 1000:], sources[:, :, 0, 1000:], 0.2)


def test_online(monkeypatch, capsys, tmp_path):
    np.savez(tmp_path / "one.npz", images=talkers(40, rate=1000).numpy(), rate=1000)
    monkeypatch.setattr(online, "NUS", [10])
    monkeypatch.setattr(online, "STEP_SIZES", [2])
    monkeypatch.setattr("sys.argv", ["online", str(tmp_path), "--plot", str(tmp_path / "plot.png")])
    online.main()
    assert "| scene is mirrored | OnlineAuxIVA() |" in capsys.readouterr().out
    assert (tmp_path / "plot.png").stat().st_size > 10000


def test_enhancement(monkeypatch, capsys, tmp_path):
    np.savez(
        tmp_path / "one.npz", images=torch.stack(demo_scene()[:2])[..., :40000].numpy(), rate=16000
    )
    monkeypatch.setattr("sys.argv", ["enhancement", str(tmp_path), "--cues", "--masks"])
    enhancement.main()
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[4:]]
    sdr = {name: float(mean) for name, mean, *_ in rows}
    assert sdr["FrontEnd()"] > sdr["torchiva's FIVE"] > sdr["Microphone 0"] + 3


def test_everyday(monkeypatch, capsys, tmp_path):
    images = torch.stack(demo_scene()[:2])[:, :3, :24000].numpy()
    np.savez(tmp_path / "0_tablet_babble_0.npz", images=images, dry=images[0, :1], rate=16000)
    for options in ("--methods microphone default", "--speed"):
        monkeypatch.setattr("sys.argv", ["everyday", str(tmp_path), *options.split()])
        everyday.main()
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()]
    assert float(rows[5][1]) > float(rows[4][1]) + 3
    assert rows[-1][:2] == ["tablet", "1.5"]


def test_training(monkeypatch, capsys):
    monkeypatch.setattr(training, "BINS", 5)
    arguments = "training --device cpu --batch 1 --frames 40 --iterations 2 --rounds 1 --no-memory"
    monkeypatch.setattr("sys.argv", arguments.split())
    training.main()
    assert "| Network | 6 |" in capsys.readouterr().out


def test_the_suite_writes_its_table_and_plot(monkeypatch, tmp_path):
    tiny = Shape(mics=2, seconds=0.5, n_fft=64)
    monkeypatch.setattr(commands, "CORPORA", [tiny._replace(batch=2)])
    monkeypatch.setattr(tradeoff, "PANELS", {"One": (tiny, {"FIVE": (jobs.five, [1, 2])})})
    monkeypatch.setattr(tradeoff, "SCENES", 1)
    arguments = (
        f"x cells corpora plot --jobs FrontEnd NGIVA --budget 0 --device cpu --out {tmp_path}"
    )
    monkeypatch.setattr("sys.argv", [*arguments.split(), "--shapes", f"{tiny},batch=2,ragged=1"])
    suite.main()
    rows = [*csv.DictReader((tmp_path / "cells.csv").read_text().splitlines())]
    assert [row["peer"] for row in rows] == ["torchiva", "torchiva", "ssspy", "plain torch"]
    for row in rows:
        assert float(row["speed_up"]) == pytest.approx(
            float(row["peer_ms"]) / float(row["ms"]), 0.02
        )
        assert -20 < float(row["peer_sdr"]) < float(row["sdr"]) + 10
    assert "| mics=2,batch=2,seconds=0.5,n_fft=64 |" in (tmp_path / "report.md").read_text()
    assert (tmp_path / "sdr_time.png").stat().st_size > 10000


@pytest.mark.parametrize("name", ["AuxIVA", "AuxIVA-LowRank"])
def test_every_peer_is_called_so_that_it_separates(name):
    shape = Shape(mics=2, seconds=4, n_fft=1024)
    stand = cells.Stand(jobs.JOBS[name](shape, n_iter=10), shape, False, torch.device("cpu"))
    assert len(stand.job.peers) == 5
    for peer in stand.job.peers.values():
        assert stand.sdr(stand.peer(peer)) > 3


def test_a_wrong_answer_is_not_timed(monkeypatch):
    shape, power = Shape(mics=2, seconds=1, n_fft=64), ops.Frames.power

    def wrong_on_kernels(frames, *arguments, **keywords):
        found = power(frames, *arguments, **keywords)
        return found.flip(3) if frames.on_kernels else found

    monkeypatch.setattr(ops.Frames, "power", wrong_on_kernels)
    with pytest.raises(ArithmeticError, match="differs from the torch form"):
        cells.measure("FIVE", shape, False, torch.device("cpu"), 0)


def test_first_calls_are_told_from_warm_ones(monkeypatch, capsys):
    """The script runs in this process, on a clock that gives each stage a known duration."""
    durations = iter([[0, 1, 50, 2, 7, 3], [0, 1, 10, 2, 4, 3]])  # the import, then four calls
    caches = []

    def run_here(command, env):
        caches.append(env["NUMBA_CACHE_DIR"])
        assert not os.listdir(caches[-1])
        clock = SimpleNamespace(perf_counter=accumulate(next(durations)).__next__)
        exec(command[2].replace("json, time,", "json,"), {"time": clock})
        return capsys.readouterr().out

    monkeypatch.setattr(first_call.subprocess, "check_output", run_here)
    start = first_call.measure("StreamingFrontEnd", 2, False, "cpu")
    assert start == ("StreamingFrontEnd", 2, "forward", 49, 9, 4)
    assert caches[0] == caches[1]


def test_the_whole_commands_name_their_inputs_and_blind_separators(monkeypatch, tmp_path):
    lines = []

    def silence(shape, talkers):
        wave = torch.zeros(shape.batch, shape.mics, 1)
        return Recording(wave, torch.ones(shape.batch, dtype=torch.long), None)

    monkeypatch.setattr(commands, "record", silence)
    monkeypatch.setattr(commands, "peak_megabytes", lambda line: lines.append(line[3:]))
    assert len([*commands.processes(tmp_path, "cpu")]) == 7
    runs = lines[2:]
    assert all(source.exists() for _, source, *_ in runs)
    assert [(run[0], run[-1]) for run in runs] == [
        *[("enhance", "separator=five")] * 4,
        ("separate", "separator=auxiva"),
    ]

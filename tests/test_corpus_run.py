"""Nothing lost: faults, resuming, shards and several processes."""

import errno
import io
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import soundfile
import torch
import yaml
from common import assert_close, command, run, talkers

from torchbss import FrontEnd
from torchbss.app.corpus import workers
from torchbss.app.engine import Engine
from torchbss.data.journal import Journal


def corpus(count, folder="in"):
    Path(folder).mkdir(exist_ok=True)
    waves = talkers(2, mics=3).sum(0) + 0.003 * torch.randn(3, 16000)
    for k in range(count):
        wave = waves.roll(500 * k, 1)[: 3 - k % 5 // 4, : 9000 + 211 * (k % 20)]
        soundfile.write(f"{folder}/{k:03d}.wav", wave.T, 8000, "FLOAT")


def enhance(capsys, *arguments, out="out", status=0):
    found, printed = run(capsys, "enhance", "in", out, "corpus.workers=1", *arguments)
    assert found == status, printed
    return printed


def contents(folder):
    return {path.name: path.read_bytes() for path in sorted(Path(folder).glob("*.wav"))}


def report(folder="out"):
    return [*map(json.loads, Path(folder, "report.jsonl").read_text().splitlines())]


def journals(folder="out"):
    paths = Path(folder, ".torchbss").glob("journal-*")
    found = ([*map(json.loads, path.read_text().splitlines())] for path in paths)
    return [[line["id"] for line in lines if line["status"] != "pending"] for lines in found]


@pytest.mark.parametrize("options", [["corpus.workers=2"], ["corpus.batch_seconds=10"]])
def test_bad_files_are_reported_and_the_rest_are_done(here, capsys, options):
    corpus(3)
    wave = torch.randn(40000, 2) / 9
    for name, kind in {"wav": "WAV", "flac": "FLAC", "ogg": "OGG", "sph": "NIST"}.items():
        soundfile.write(path := f"in/cut_{name}.{name}", wave, 8000, format=kind)
        os.truncate(path, os.path.getsize(path) * 2 // 3)
    soundfile.write(
        "in/nan.wav", wave[:9100].index_fill(0, torch.tensor(5), torch.nan), 8000, "FLOAT"
    )
    soundfile.write("in/huge.wav", 3e38 * torch.rand(9100, 3), 8000, "FLOAT")
    soundfile.write("in/none.wav", wave[:0], 8000)
    Path("in/empty.wav").touch()
    os.symlink("nowhere", "in/gone.wav")
    printed = enhance(capsys, *options, status=1)
    errors = {line["id"]: line.get("error") for line in report()}
    causes = {"cut_flac": "cannot read", "nan": "NaN", "none": "no samples", "gone": "No such file"}
    causes |= {"empty": "cannot read"} | {
        f"cut_{kind}": "truncated" for kind in ("wav", "ogg", "sph")
    }
    for key, cause in causes.items():
        assert cause in errors[key]
        assert f"in/{key}." in errors[key]
    assert "too large" in errors["huge"]
    assert [*contents("out")] == ["000.wav", "001.wav", "002.wav"]
    assert "3 utterances written, 0 kept from before, 9 failed" in printed
    assert yaml.safe_load(Path("out/config.yaml").read_text())["separator"]["n_iter"] == 2


def test_batches_threads_and_a_small_gpu_change_nothing(here, capsys, monkeypatch):
    corpus(12)
    enhance(capsys, out="alone")
    sizes, estimate = [], FrontEnd.estimate

    def small(front, wave, *arguments):
        sizes.append(len(wave))
        if len(wave) > 3:
            raise torch.OutOfMemoryError
        return estimate(front, wave, *arguments)

    monkeypatch.setattr(FrontEnd, "estimate", small)
    monkeypatch.setattr(workers, "uses_threads", lambda device: True)
    enhance(capsys, "corpus.workers=3")
    assert max(sizes) > 3
    assert sum(size for size in sizes if size <= 3) == 12
    for found, alone in zip(
        *(contents(folder).values() for folder in ("out", "alone")), strict=True
    ):
        assert_close(*(soundfile.read(io.BytesIO(data))[0] for data in (found, alone)), 1e-4)


# The command, but each worker stops for good at its 13th batch. So the kill cannot come too late.
NEVER_FINISHING = """
import itertools, threading
from torchbss.app.cli import main
from torchbss.app.engine import Engine
batch, count = Engine.batch, itertools.count()
Engine.batch = lambda *given: batch(*given) if next(count) < 12 else threading.Event().wait()
main()
"""


def test_after_kill_9_the_same_command_finishes(here, capsys):
    corpus(25)
    line = [sys.executable, "-c", NEVER_FINISHING, "enhance", "in", "out", "corpus.workers=2"]
    process = subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    while len(contents("out")) < 10:
        assert process.poll() is None
        time.sleep(0.01)
    process.send_signal(signal.SIGKILL)
    process.communicate(timeout=30)  # The workers hold the pipe too, so they have ended.
    assert not Path("out/report.jsonl").exists()
    kept = sum(map(len, journals()))
    assert f"{25 - kept} utterances written, {kept} kept" in enhance(capsys, "corpus.workers=2")
    enhance(capsys, out="unbroken")
    assert contents("out") == contents("unbroken")
    assert not os.listdir("out/.torchbss/drafts")


@pytest.mark.parametrize("kind", ["wav", "flac"])
def test_after_a_full_disk_too(here, capsys, monkeypatch, kind):
    corpus(4)
    opened, room = Path.open, [60000]

    class Filling(io.FileIO):
        def write(self, data):
            room[0] -= len(data)
            if room[0] < 0:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data)

    with monkeypatch.context() as patch:
        patch.setattr(
            Path, "open", lambda p, *a, **k: Filling(p, "w") if a == ("wb",) else opened(p, *a, **k)
        )
        assert "No space left" in enhance(capsys, f"corpus.format={kind}", status=1)
    assert 0 < len([*Path("out").glob(f"*.{kind}")]) < 4
    for out in ("out", "unbroken"):
        enhance(capsys, f"corpus.format={kind}", out=out)
    for k in range(4):
        assert Path(f"out/00{k}.{kind}").read_bytes() == Path(f"unbroken/00{k}.{kind}").read_bytes()


def test_what_has_changed_is_never_mixed_with_old_results(here, capsys):
    corpus(5)
    enhance(capsys)
    first = contents("out")
    assert "0 utterances written, 5 kept" in enhance(capsys, "corpus.workers=2", "device=cpu")

    Path("in/000.wav").write_bytes(Path("in/001.wav").read_bytes())
    Path("in/002.wav").write_text("no longer audio")
    os.truncate("out/003.wav", 100)
    assert "2 utterances were done again" in enhance(capsys, status=1)
    assert contents("out") == {"000.wav": first["001.wav"]} | {
        f"00{k}.wav": first[f"00{k}.wav"] for k in (1, 3, 4)
    }

    os.remove("in/002.wav")
    assert "separator.n_iter was 2" in enhance(capsys, "separator.n_iter=1", status=1)
    os.remove("in/004.wav")
    assert "not of this corpus, such as 004.wav" in enhance(capsys, status=1)
    enhance(capsys, "separator.n_iter=1", "corpus.format=flac", "corpus.overwrite=true")
    assert sorted(path.name for path in Path("out").glob("0*")) == [
        "000.flac",
        "001.flac",
        "003.flac",
    ]


def test_inputs_and_other_peoples_files_are_safe(here, capsys):
    corpus(2)
    corpus(1, "theirs")
    before = contents("in"), contents("theirs")
    for out, message in (("in", "is an input"), ("theirs", "not ours to replace")):
        assert message in enhance(capsys, "corpus.overwrite=true", out=out, status=1)
    for _ in range(2):
        enhance(capsys, out="in/enhanced")
        assert [line["id"] for line in report("in/enhanced")] == ["000", "001"]
    status, printed = run(capsys, "enhance", "in/enhanced", "in/enhanced", "corpus.overwrite=true")
    assert (status, "is an input" in printed) == (1, True)
    assert (contents("in"), contents("theirs")) == before
    for folder in ("in", "in/enhanced"):
        Path(folder, "text").write_text(folder)
    assert "text exists, and is not ours" in enhance(capsys, out="in/enhanced", status=1)


def test_outputs_outlast_inputs_that_are_away(here, capsys):
    corpus(2, "disk")
    Path("in").mkdir()
    Path("in/wav.scp").write_text("a disk/000.wav\nb cat disk/001.wav |\n")
    enhance(capsys, "corpus.allow_pipes=true", "corpus.workers=2")
    assert not os.listdir("out/.torchbss/drafts")
    os.rename("disk", "away")
    assert "0 kept from before, 2 failed" in enhance(capsys, status=1)
    assert not Path("out/wav.scp").exists()
    os.rename("away", "disk")
    assert "2 kept from before" in enhance(capsys, "corpus.allow_pipes=true")
    os.link("disk/000.wav", "disk/twin.wav")
    enhance(capsys, "corpus.allow_pipes=true")
    Path("in/wav.scp").write_text("a disk/twin.wav\nb cat disk/001.wav |\n")
    assert "1 utterances written" in enhance(capsys, "corpus.allow_pipes=true")


def test_files_of_an_interrupted_run_have_an_owner(here, capsys, monkeypatch):
    corpus(2)
    separate = "separate", "in", "out", "corpus.workers=1", "separator=auxiva", "separator.n_iter=1"
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "sizes", mock.Mock(side_effect=KeyboardInterrupt))
        assert run(capsys, *separate)[0] == 130
    assert len(contents("out")) == 3
    assert "other settings" in run(capsys, *separate, "separator.n_src=1")[1]
    Path("in/text").write_text("000 one\r\n001 two\r\nother three")
    Path("in/001.wav").write_text("broken")
    assert run(capsys, *separate, "separator.n_src=2", "corpus.overwrite=true")[0] == 1
    assert [*contents("out")] == ["000_source0.wav", "000_source1.wav"]
    assert Path("out/text").read_text() == "000_source0 one\n000_source1 one\nother three"


def test_shards_add_up_and_the_last_writes_the_lists(here, capsys):
    corpus(3)
    enhance(capsys, out="whole")
    for shard in (2, 4, 1):
        assert "other shards have them" in enhance(capsys, f"corpus.shard={shard}/4")
    assert not Path("out/report.jsonl").exists()
    enhance(capsys, "corpus.shard=3/4")
    assert sorted(journals()) == [["000"], ["001"], ["002"]]
    assert contents("out") == contents("whole")
    assert len(report()) == 3


def test_two_processes_write_each_utterance_once(here, capsys, monkeypatch):
    corpus(5)
    corpus(1, "one")
    Path("in/bad.wav").touch()  # It falls to the second process.
    runs = [command("enhance", "one", "one-out", "corpus.devices=2")]
    with monkeypatch.context() as patch:  # as under sbatch without srun
        job = {"NTASKS": "2", "JOB_ID": "7", "JOB_NAME": "a", "PROCID": "0", "LOCALID": "0"}
        for name, value in (job | {"NODEID": "0", "NTASKS_PER_NODE": "2"}).items():
            patch.setenv(f"SLURM_{name}", value)
        runs.insert(0, command("enhance", "in", "in-out", "corpus.devices=2"))
    printed = [process.communicate(timeout=300)[0] for process in runs]
    assert [process.returncode for process in runs] == [1, 0], printed
    assert sorted(journals("in-out")) == [["000", "002", "004"], ["001", "003", "bad"]]
    assert journals("one-out") == [["000"]]
    assert printed[0].count("5 utterances written") == 1
    enhance(capsys, status=1)
    assert contents("in-out") == contents("out")


def test_a_worker_that_dies_is_an_error(here, capsys, monkeypatch):
    corpus(3)
    monkeypatch.setattr(Engine, "batch", lambda *_: os._exit(9))
    assert "a worker was killed" in enhance(capsys, "corpus.workers=2", status=1)


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
        RuntimeError("cuFFT error: CUFFT_ALLOC_FAILED"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
    ],
)
def test_running_out_of_memory_is_one_utterances_fault(here, capsys, monkeypatch, error):
    corpus(3)
    estimate = FrontEnd.estimate

    def small(front, wave, *arguments):
        if wave.shape[2] > 9300:
            raise error
        return estimate(front, wave, *arguments)

    monkeypatch.setattr(FrontEnd, "estimate", small)
    enhance(capsys, "corpus.batch_seconds=10", status=1)
    assert ["out of memory" in line.get("error", "") for line in report()] == [False, False, True]


@pytest.mark.parametrize(
    "setting",
    ["front_end.n_fft=1073741824", "separator.n_iter=1000000000", "output.rate=2000000000"],
)
def test_a_size_past_its_limit_is_refused(here, capsys, setting):
    corpus(1)
    assert setting.split("=")[0].split(".")[1] in enhance(capsys, setting, status=1)
    assert not contents("out")


@pytest.mark.parametrize("seconds", [0, 10])
def test_a_command_runs_once_and_its_segments_are_batched(here, capsys, monkeypatch, seconds):
    corpus(3, "audio")
    Path("in").mkdir()
    lines = (f"r{k} echo {k} >> ran; cat audio/00{k}.wav |\n" for k in range(3))
    Path("in/wav.scp").write_text("".join(lines))
    Path("in/segments").write_text("".join(f"s{k} r{k % 3} 0.0{k} 1\n" for k in range(9)))
    enhance(
        capsys, "corpus.allow_pipes=true", f"corpus.batch_seconds={seconds}", "corpus.workers=2"
    )
    assert sorted(Path("ran").read_text().split()) == ["0", "1", "2"]
    assert not os.listdir("out/.torchbss/drafts")

    os.remove("in/segments")
    sizes, batch = [], Engine.batch
    monkeypatch.setattr(Engine, "batch", lambda e, r, w: sizes.append(len(r)) or batch(e, r, w))
    enhance(capsys, "corpus.allow_pipes=true", f"corpus.batch_seconds={seconds}", out="whole")
    assert sizes == ([3] if seconds else [1, 1, 1])


def test_a_damaged_or_full_cache_stops_nothing(tmp_path):
    (tmp_path / "module.py").write_text(
        "import os, sys, numba; from torchbss.ops.cpu.jit import kernel\n"
        "def twice(x): return 2 * x\n"
        "def full(*_): raise OSError(28, 'No space left on device')\n"
        "def check(): assert kernel(twice)(21) == 42; twice.__qualname__ = 'twice'\n"
        "check()\n"
        "for suffix in ('nbc', 'nbi'):\n"
        "    (path,) = __import__('pathlib').Path('cache').rglob('*twice*.' + suffix)\n"
        "    whole = path.read_bytes()\n"
        "    for damaged in (b'', whole[:-40], whole[:99] + bytes(len(whole) - 99)):\n"
        "        path.write_bytes(damaged); check()\n"
        "path.unlink(); os.replace = full; check()\n"
    )
    environment = os.environ | {"NUMBA_CACHE_DIR": "cache"}
    assert not subprocess.run(
        [sys.executable, "module.py"], cwd=tmp_path, env=environment
    ).returncode

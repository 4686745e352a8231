"""What only a GPU would run: its branches on a stand-in card, and `python -m benchmarks.gpu`."""

import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from common import GPU, needs_triton

from benchmarks.gpu import checks
from benchmarks.gpu.inputs import Setup
from benchmarks.gpu.runner import Case, run
from torchbss import ops

ROOT = Path(__file__).parents[1]


@needs_triton
@pytest.mark.skipif(GPU or not torch.version.cuda, reason="needs torch for CUDA, and no GPU")
def test_the_gpu_branches():
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short"]
    command += "tests/on_card.py", "tests/captured.py"
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def behaving(how):
    yield {"before": how}
    if how == "fails":
        raise ArithmeticError("no good")
    if how == "crashes":
        os._exit(3)
    time.sleep(600 * (how == "hangs"))


def test_a_run_survives_its_cases():
    cases = [Case(how, partial(behaving, how)) for how in ("fails", "crashes", "ends", "hangs")]
    records = []
    with pytest.MonkeyPatch.context() as patch:
        for record in run([*cases, cases[2]], 1, time.monotonic() + 500, seconds_each=300):
            records.append((record["case"], record["status"]))
            if records[-1] == ("hangs", "ok"):
                patch.setattr(time, "monotonic", lambda now=time.monotonic: now() + 301)
    assert [status for _, status in records] == [
        *("ok", "failed", "ok", "crashed", "ok", "ok", "timeout", "ok")
    ]
    assert [*run(cases[:1], 1, time.monotonic())] == [{"case": "fails", "status": "not run"}]


def test_a_wrong_kernel_is_found(monkeypatch):
    energy = ops.Frames.energy
    monkeypatch.setattr(ops.Frames, "energy", lambda f: energy(f) * (1 + f.on_kernels / 100))
    records = checks.passes(Setup(torch.device("cpu"), "auto", 5, 2, 9))
    assert [record["pass"] for record in records if record["status"] != "ok"] == ["energy"]


def test_the_command_needs_only_torch_and_the_kernels(tmp_path):
    for name in ("hydra", "lightning", "soundfile", "torchaudio", "torchiva", "pytest"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    arguments = f"--out {tmp_path} --only MVDR --shape 9 2 40 --batches 1 2"
    command = [sys.executable, "-m", "benchmarks.gpu", *arguments.split()]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(tmp_path)}, check=True)
    _, *records = map(json.loads, (tmp_path / "gpu.jsonl").read_text().splitlines())
    assert [record.get("direction") for record in records[:2]] == ["forward", "backward"]
    assert [record["batch"] for record in records[2:] if record["speed_up"] > 0] == [1, 2, 1, 2]

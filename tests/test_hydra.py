"""Hydra's options, a user's config files, run folders and sweeps."""

import json
import os
import pickle
from pathlib import Path
from types import SimpleNamespace

import pytest
import soundfile
import yaml
from common import run, talkers
from hydra.core.plugins import Plugins

import torchbss
from torchbss.app.cli import main

FILES = {
    "experiment/quick.yaml": """# @package _global_
defaults:
  - override /separator: ogive
separator:
  n_iter: 3
""",
    "experiment/stored.yaml": "# @package _global_\ncheckpoint: a.pt\nseparator:\n  n_iter: 2\n",
    "experiment/spoken.yaml": "# @package _global_\ndefaults: [override /loss: ctc]\n",
    "experiment/typo.yaml": "# @package _global_\noutput:\n  rat: 8000\n",
    "experiment/kept.yaml": "# @package _global_\nhydra:\n  run:\n    dir: kept/${hydra.job.name}",
    "mine.yaml": "defaults: [enhance, override separator: five, _self_]\noutput:\n  rate: 4000\n",
    "bare.yaml": "device: cpu\n",
    "train.yaml": "device: cpu\n",
    "torn.yaml": "device: [cpu\n",
}
ENHANCE = "enhance", "in.wav", "out.wav"


@pytest.fixture(autouse=True)
def project(here):
    soundfile.write("in.wav", talkers(1, 3, rate=8000).sum(0)[:, :6000].T, 8000, "FLOAT")
    torchbss.save(torchbss.FrontEnd(torchbss.NGIVA(n_iter=3), 8000), "a.pt")
    for name, text in FILES.items():
        (here / "my" / name).parent.mkdir(parents=True, exist_ok=True)
        (here / "my" / name).write_text(text)


@pytest.fixture
def in_this_process(monkeypatch):
    """A sweep's jobs, which spares their start-up."""
    monkeypatch.setattr("subprocess.run", lambda line: SimpleNamespace(returncode=main(line[3:])))


def shown(capsys, *arguments):
    before = sorted(os.listdir())
    status, printed = run(capsys, *arguments, "--cfg", "job", "--resolve")
    assert (status, sorted(os.listdir())) == (0, before), printed
    return yaml.safe_load(printed)


def test_the_settings_are_shown_with_or_without_paths(capsys):
    config = shown(capsys, "enhance", "separator=five", "separator.n_iter=9", "device=cpu")
    assert (config["separator"]["n_iter"], config["device"]) == (9, "cpu")
    assert shown(capsys, "enhance", "a=b.wav", "out.wav", "device=cpu")["device"] == "cpu"
    assert shown(capsys, "enhance", "+experiment=tablet", "-p", "cue")["towards"] == [0, 1, 0]


@pytest.mark.parametrize("command", ["enhance - -", "train"])
def test_an_experiment_replaces_the_groups_that_a_command_chose(capsys, command):
    config = shown(capsys, *command.split(), "--config-dir", "my", "+experiment=quick")
    assert config["separator"].items() >= {"_target_": "torchbss.OGIVE", "n_iter": 3}.items()


def test_a_choice_in_an_experiment_brings_what_it_needs(capsys):
    config = shown(capsys, "train", "-cd", "my", "+experiment=spoken", "recipe=speech")
    assert config["recogniser"]["model"]["_target_"] == "torchbss.asr.Wav2Vec2"
    assert config["prior"]["_target_"] == "torchbss.priors.Speech"


def test_a_primary_config_of_ones_own_runs_and_leaves_nothing_else(capsys):
    status, printed = run(capsys, *ENHANCE, "--config-dir", "my", "--config-name", "mine")
    assert (status, soundfile.info("out.wav").samplerate) == (0, 4000)
    assert "FIVE" in printed
    assert sorted(os.listdir()) == ["a.pt", "in.wav", "my", "out.wav"]


@pytest.mark.parametrize("way", ["checkpoint=größe=3.pt", "checkpoint=1,2", "--checkpoint='\\${x}"])
def test_a_checkpoint_may_have_any_name(capsys, way):
    os.rename("a.pt", way.partition("=")[2])
    status, printed = run(capsys, *ENHANCE, way, "separator.start_filter=mpdr")
    assert (status, "NGIVA" in printed) == (0, True), printed


def test_an_experiment_may_name_a_checkpoint_and_change_it(capsys):
    """Two iterations are also the default separator's, and must still count as a change."""
    assert run(capsys, *ENHANCE, "-cd", "my", "+experiment=stored")[0] == 0
    run(capsys, "enhance", "in.wav", "two.wav", "checkpoint=a.pt", "separator.n_iter=2")
    run(capsys, "enhance", "in.wav", "three.wav", "checkpoint=a.pt")
    found = [Path(f"{name}.wav").read_bytes() for name in ("out", "two", "three")]
    assert found[0] == found[1] != found[2]


def test_a_run_folder_gets_a_record_that_repeats_the_run(capsys):
    assert run(capsys, *ENHANCE, "separator=five", "hydra.run.dir=größe")[0] == 0
    assert yaml.safe_load(Path("größe/.hydra/overrides.yaml").read_text()) == ["separator=five"]
    again = "-cd", "größe/.hydra", "-cn", "config", "hydra.run.dir=again", "hydra.job.chdir=true"
    assert run(capsys, *ENHANCE, *again)[0] == 0
    assert Path("again/out.wav").read_bytes() == Path("out.wav").read_bytes()
    assert run(capsys, "demo", "-cd", "my", "+experiment=kept", "separator=none")[0] == 0
    assert Path("kept/enhance/after.wav").exists()


def test_each_job_of_a_sweep_has_its_folder(capsys, in_this_process):
    os.rename("a.pt", "größe=3.pt")
    sweep = "-m", "checkpoint=null,größe=3.pt", "separator.n_iter=1", "hydra.sweep.dir=jobs"
    status, printed = run(capsys, *ENHANCE, *sweep, "front_end.postfilter=false")
    assert status == 0, printed
    assert printed.index("SpeechExtractor") < printed.index("NGIVA")
    assert sorted(map(str, Path().rglob("out.wav"))) == ["jobs/0/out.wav", "jobs/1/out.wav"]


def test_a_failed_job_fails_the_sweep_but_not_the_other_jobs(capsys, in_this_process):
    status, printed = run(capsys, *ENHANCE, "-m", "separator=mvdr,five")
    assert (status, "job 0" in printed) == (1, True)
    assert [path.parent.name for path in Path("multirun").rglob("out.wav")] == ["1"]


def test_a_sweeper_gets_a_job_that_pickles_and_returns_a_score(
    capsys, in_this_process, monkeypatch
):
    returned, make = [], Plugins.instantiate_sweeper

    def watched(self, task_function, **rest):
        job = pickle.loads(pickle.dumps(task_function))
        return make(self, task_function=lambda config: returned.append(job(config)), **rest)

    monkeypatch.setattr(Plugins, "instantiate_sweeper", watched)
    soundfile.write("talker.wav", talkers(1, 3, rate=8000)[0, :, :6000].T, 8000, "FLOAT")
    line = "evaluate in.wav --references talker.wav -m separator=five,none hydra.sweep.dir=jobs"
    assert run(capsys, *line.split())[0] == 0
    reports = [json.loads(Path(f"jobs/{k}/scores.jsonl").read_text()) for k in range(2)]
    assert returned == [-report["front_end"]["sdr"] for report in reports]
    assert returned[0] != returned[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("out.wav -cd my +experiment=typo", "no setting output.rat"),
        ("out.wav +experiment=quick", "experiment must be one of tablet"),
        ("out.wav -cn mine", "give its folder with --config-dir"),
        ("out.wav -cd in.wav", "must be a folder"),
        ("out.wav -cd my -cn bare hydra.run.dir=", "has no value"),
        ("out.wav -cd my -cn train", "would hide my/train.yaml"),
        ("out.wav -cd my -cn torn", "torn.yaml"),
        ("out.wav corpus.overwrite=maybe", "corpus.overwrite"),
        ("out.wav separator.n_iter=1,2", "--multirun"),
        ("out.wav cue.segments=[[0,1", "key=value"),
        ("out.wav checkpoint=a.pt separator=five", "the checkpoint decides separator=five"),
        ("../out.wav -m separator=five,none", "every job would write ../out.wav"),
    ],
)
def test_a_mistake_gets_one_line(capsys, arguments, message):
    status, printed = run(capsys, "enhance", "in.wav", *arguments.split())
    assert (status, printed.count("\n")) == (1, 1), printed
    assert message in printed
    assert sorted(os.listdir()) == ["a.pt", "in.wav", "my"]

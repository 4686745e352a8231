"""The benchmarks' scenes and baselines, with noise standing in for the public recordings."""

import subprocess
from functools import partial
from pkgutil import resolve_name

import numpy as np
import pytest
import soundfile
import torch
from common import talkers

from benchmarks import everyday, meetings, skilled
from benchmarks.enhancement import sdr
from benchmarks.scenes import __main__ as scenes
from benchmarks.scenes import download, tablet
from benchmarks.scenes.recordings import RATE, Recordings
from benchmarks.scenes.sources import Repository, Source


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)

    def record(name, seconds, channels=1):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        audio = rng.uniform(-0.5, 0.5, (int(seconds * RATE), channels))
        soundfile.write(folder / name, audio, RATE, format="WAV")

    for k in range(8):
        record(f"test-clean/{k}/{k}-1-0.flac", 0.3 + k / 50)
        lines = f"{k}-1-0 {' '.join([f'W{k}'] * 12)}\n{k}-1-1 TOO SHORT\n"
        (folder / f"test-clean/{k}/{k}-1.trans.txt").write_text(lines)
        record(f"talkers/{k}-1-0.flac", 1)
    for name, seconds in ("1-1-0", 4), ("2-1-0", 1):
        record(f"test-other/{name}.flac", seconds)
    (folder / "test-other/texts.tsv").write_text("1-1-0\tlong enough\t[]\n2-1-0\tnot so\t[]\n")
    for name in sorted({name for names, _ in tablet.ENVIRONMENTS.values() for name in names}):
        record(f"ambient/{name}", 1)
    record("events/Dog bark/5-1-A.ogg", 1)
    for azimuth in 0, 45:
        record(f"responses/{azimuth}deg_16k.wav", 0.01, 2)
    return folder


@pytest.fixture(autouse=True)
def _short_and_offline(monkeypatch, tmp_path):
    monkeypatch.setattr("benchmarks.scenes.meetings.LAST_START", 3)
    monkeypatch.setattr("benchmarks.scenes.binaural.SECONDS", 2)
    monkeypatch.setattr(download, "HOST", str(tmp_path))


@pytest.fixture
def command(monkeypatch):
    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["scenes", *map(str, arguments)])
        scenes.main()

    return run


def made(data, name, index):
    return scenes.SETS[name].make(Recordings(data), index, np.random.default_rng([0, index]))


# If these samples change, so do the scenes behind the published figures.
@pytest.mark.parametrize(
    ("name", "index", "label", "shape", "samples"),
    [
        ("anywhere", 25, "pair2_event_0", (2, 2), [-2.0802, -0.3571]),
        ("walking", 0, "pair2_ambient_5", (2, 2), [2.0743, 0.3543]),
        ("meeting", 2, "puck4", (5, 4), [3.5668, 0.0096]),
        ("faulty", 0, "crackle", (3, 6), [-4.7137, 0.3044]),
        ("rival", 1, "rival", (3, 6), [-0.7693, 0.0311]),
        ("binaural", 0, "room_b", (2, 2), [-1.8638, -3.6945]),
    ],
)
def test_a_seed_fixes_the_scene(data, name, index, label, shape, samples):
    scene = made(data, name, index)
    assert (scene.name, scene.images.shape[:2]) == (label, shape)
    middle = scene.images.shape[2] // 2
    assert scene.images[[0, -1], :, middle].sum(1) == pytest.approx(samples, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "index", "count"), [("varied", 0, 1), ("varied", 10, 3), ("crowded", 0, 4)]
)
def test_everyone_speaks_and_only_in_their_turns(data, tmp_path, name, index, count):
    made(data, name, index).save(tmp_path, index)
    scene = meetings.read(next(tmp_path.glob("*.npz")))
    assert (len(scene.dry), len(scene.texts)) == (count, len(scene.turns))
    for talker, dry in enumerate(scene.dry):
        own = [turn for turn in scene.turns if turn.talker == talker]
        inside = sum(scene.cut(dry, turn).square().sum() for turn in own)
        assert 0.95 < inside / dry.square().sum() < 1.001


def test_the_command_writes_what_the_benchmarks_read(data, tmp_path, command, capsys):
    command("anywhere", tmp_path / "out", "--data", data, "--count", 1)
    (path,) = (tmp_path / "out").iterdir()
    wave, dry, rate, text = everyday.read(path)
    assert (path.name, rate, len(text.split())) == ("000_pair2_ambient_0.npz", RATE, 12)
    assert (wave.shape, wave.dtype) == ((2, len(dry)), torch.float32)
    with pytest.raises(SystemExit):
        command("rival", tmp_path / "out", "--data", data)
    assert "already holds scenes" in capsys.readouterr().err


@pytest.fixture
def published(tmp_path, monkeypatch):
    """A dataset whose repository has changed since its pinned commit."""
    (clone := tmp_path / "owner/sounds").mkdir(parents=True)

    def git(*arguments):
        who = "-c", "user.name=test", "-c", "user.email=test@example.org"
        return subprocess.check_output(["git", "-C", clone, *who, *arguments], text=True).strip()

    git("init", "-q")
    for content in "pinned", "later":
        for name in "1 - a.ogg", "other.ogg", "LICENSE":
            (clone / name).write_text(content)
        git("add", ".")
        git("commit", "-q", "--no-gpg-sign", "-m", content)
    source = Source(Repository("owner/sounds", git("rev-parse", "HEAD~")), r"1 - (.+)", "CC0")
    monkeypatch.setitem(download.DATASETS, "talkers", [source])
    return source


@pytest.mark.parametrize("local", [False, True])
def test_download_takes_the_pinned_commit_and_its_credits(published, tmp_path, local):
    data = tmp_path / "data"
    download.download(["talkers"], data, tmp_path / "owner" if local else None)
    assert {path.name for path in data.iterdir()} == {"talkers", "credits"}
    assert {p.name: p.read_text() for p in (data / "talkers").iterdir()} == {"a.ogg": "pinned"}
    assert (data / "credits/talkers/owner/sounds/LICENSE").read_text() == "pinned"
    assert published.repository.commit in (data / "credits/talkers/CREDITS.txt").read_text()


def test_a_failed_download_leaves_no_dataset(published, tmp_path, command):
    gone = published._replace(repository=Repository("owner/gone", "0" * 40))
    download.DATASETS["talkers"].append(gone)
    with pytest.raises(SystemExit, match="cannot read owner/gone"):
        command("rival", tmp_path / "out", "--data", tmp_path / "data")
    assert not any((tmp_path / "data").iterdir())


def test_baseline_gss_separates_an_overlap(monkeypatch):
    monkeypatch.setattr(skilled, "cacgmm", partial(skilled.cacgmm, iterations=2))
    images = talkers(3, mics=3, rate=RATE).float()
    images[0, :, 2 * RATE :] = images[1, :, :RATE] = 0
    wave = images.sum(0) + 1e-3 * images.std() * torch.randn(images.shape[1:])
    turns = [("a", 0, 2), ("b", 1, 3)]
    for image, (_, start, end), y in zip(images, turns, skilled.gss(wave, turns), strict=True):
        target, mic = (x[0, start * RATE : end * RATE] for x in (image, wave))
        assert sdr(target[None], y) > sdr(target[None], mic) + 3


def test_the_chain_loads_the_denoiser_from_a_clone(tmp_path, monkeypatch):
    monkeypatch.setenv("GTCRN", str(tmp_path))
    with pytest.raises(SystemExit, match="GTCRN to name a clone"):
        resolve_name("benchmarks.skilled:chain")
    (tmp_path / "gtcrn.py").write_text("from torch.nn import PReLU as GTCRN")
    (tmp_path / "checkpoints").mkdir()
    weights = tmp_path / "checkpoints/model_trained_on_dns3.tar"
    torch.save({"model": {"weight": torch.ones(1)}}, weights)  # With it, PReLU changes nothing.
    chain, wave = resolve_name("benchmarks.skilled:chain"), torch.randn(2, RATE)
    torch.testing.assert_close(chain.denoise(wave[0]), wave[0], atol=1e-4, rtol=0)
    y = chain(wave)
    assert y.shape == (RATE,)
    assert y.isfinite().all()

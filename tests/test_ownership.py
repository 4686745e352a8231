"""No file that torchbss did not write ever changes."""

import errno
import os
import random
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import soundfile
import torch
from common import run

from torchbss.app.engine import Engine
from torchbss.data import files
from torchbss.data.journal import Journal

HALF_DONE = Path(__file__).parent / "stored" / "half_done_format_1"


def save(name, channels=3, samples=4000):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(name, torch.randn(samples, channels) / 9, 8000)
    return Path(name).read_bytes()


def corpus(capsys, verb="enhance", *arguments):
    return run(capsys, verb, "in", "out", "corpus.workers=1", *arguments)


def test_a_file_made_by_hand_for_a_failed_utterance(here, capsys):
    save("in/a.wav")
    Path("in/b.wav").touch()
    assert corpus(capsys)[0] == 1
    own = save("out/b.wav", 1)
    assert corpus(capsys)[0] == 1
    save("in/b.wav")
    status, printed = corpus(capsys, "enhance", "corpus.overwrite=true")
    assert (status, "b.wav exists, and is not ours" in printed) == (1, True)
    assert Path("out/b.wav").read_bytes() == own


def test_a_source_that_was_never_ours(here, capsys):
    save("in/a.wav")
    assert corpus(capsys, "separate", "separator=auxiva", "separator.n_src=2")[0] == 0
    own = save("out/a_source2.wav", 1)
    save("in/a.wav")
    assert corpus(capsys, "separate", "separator=auxiva", "separator.n_src=2")[0] == 0
    assert Path("out/a_source2.wav").read_bytes() == own


def test_a_list_that_the_first_utterance_is_not_in(here, capsys):
    save("a.wav")
    for name, text in {
        "in/wav.scp": "a a.wav\nb a.wav",
        "in/text": "b hi",
        "out/text": "mine",
    }.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    assert "text exists, and is not ours" in corpus(capsys)[1]
    assert os.listdir("out") == ["text"]
    assert Path("out/text").read_text() == "mine"


@pytest.mark.parametrize("suffix", ["wav", "flac"])
def test_one_recording_replaces_only_an_output_that_is_as_it_was_written(here, capsys, suffix):
    save("in.wav")
    out = Path(f"out.{suffix}")
    for steps in (1, 2):
        assert run(capsys, "enhance", "in.wav", out, f"separator.n_iter={steps}")[0] == 0
    edited = out.read_bytes()[:-9] + b"by a user"
    for theirs in (edited, save(out, 1), save(out, 6), save(out, 6)[:20] + bytes(99), b"notes"):
        out.write_bytes(theirs)
        status, printed = run(capsys, "enhance", "in.wav", out)
        assert (status, out.read_bytes()) == (1, theirs), printed


def test_a_second_run_with_other_settings_is_refused(here, capsys, monkeypatch):
    save("in/a.wav")
    add, second = Journal.add, []

    def interrupted(journal, records, kind="journal"):
        if kind == "journal" and not second:  # Nothing is on record yet.
            second.append(None)
            second[0] = corpus(capsys, "enhance", "separator.n_iter=1", "corpus.overwrite=true")
        add(journal, records, kind)

    monkeypatch.setattr(Journal, "add", interrupted)
    assert corpus(capsys)[0] == 0
    assert (second[0][0], "is writing to" in second[0][1]) == (1, True)
    assert "n_iter: 2" in Path("out/config.yaml").read_text()


def test_a_link_to_another_disk(here, capsys, monkeypatch):
    save("a.wav")
    for folder in ("in", "out", "disk"):
        Path(folder).mkdir()
    Path("in/wav.scp").write_text("a a.wav")
    os.symlink("../disk", "out/audio")
    replace = Path.replace

    def within_one_disk(path, target):
        if (path.parent.name == "audio") != (target.parent.name == "audio"):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", within_one_disk)
    assert corpus(capsys)[0] == 0
    assert os.listdir("disk") == ["a.wav"]


def test_a_run_that_format_1_left_half_done(here, capsys, monkeypatch):
    """It was killed at its third utterance. Its journal knows the outputs by their sizes alone."""
    monkeypatch.setenv("AUDIO", ".")
    done = {key: save(f"out/audio/{key}.wav", 1) for key in "ab"}
    for key in "abc":
        save(f"{key}.wav", 2)
    for folder in ("in", "out/.torchbss/drafts"):
        Path(folder).mkdir(parents=True)
    places = {"wav.scp": "in", "config.yaml": "out", "journal-0.jsonl": "out/.torchbss"}
    for name, folder in places.items():
        shutil.copy(HALF_DONE / name, folder)
    assert "was torchbss.FIVE" in corpus(capsys, "enhance", "corpus.allow_pipes=true")[1]
    settings = "enhance", "corpus.allow_pipes=true", "separator=five"
    assert "n_iter was 2" in corpus(capsys, *settings)[1]
    status, printed = corpus(capsys, *settings, "separator.n_iter=2")
    assert (status, "1 utterances written, 2 kept" in printed) == (0, True), printed
    assert {key: Path(f"out/audio/{key}.wav").read_bytes() for key in done} == done
    assert len(Path("out/wav.scp").read_text().splitlines()) == 3


def test_an_output_that_format_1_cut_short_is_done_again(here, capsys):
    for key in "ab":
        save(f"in/{key}.wav")
    assert corpus(capsys)[0] == 0
    (journal,) = Path("out/.torchbss").glob("journal-*")
    earlier = journal.read_text().replace(', "whole": true', "")
    journal.write_text(earlier.replace('"samples": 4000', '"samples": 1000', 1))
    assert "1 utterances written, 1 kept" in corpus(capsys)[1]


def test_scores_replace_only_scores(here, capsys):
    save("in/a.wav", samples=8000)
    Path("in/0.wav").touch()
    corpus(capsys)
    evaluate = "evaluate", "in", "--references", "in", "--out"
    for _ in range(2):
        assert "1 of 2 could not be scored" in run(capsys, *evaluate, "scores.jsonl")[1]
    with open("scores.jsonl", "a") as file:
        file.write("a note\n")
    for path in map(Path, ("scores.jsonl", "out/report.jsonl")):
        before = path.read_bytes()
        assert (run(capsys, *evaluate, path)[0], path.read_bytes()) == (1, before)


class Killed(BaseException):
    pass


@pytest.mark.parametrize("seed", range(12))
def test_any_sequence_of_runs_kills_and_edits(here, capsys, monkeypatch, seed):
    rng, theirs, fuse = random.Random(seed), {}, [-1]
    names = [f"{key}{end}.wav" for key in "abc" for end in ("", "_source0", "_source2")]
    names += ["text", "a.txt", "a_source0.txt", "notes.txt", "config.yaml", "report.jsonl"]
    for key in "abc":
        save(f"in/{key}.wav")
    Path("in/text").write_text("b two\nc three\n")
    Path("in/a.txt").write_text("one")
    Path("out").mkdir()

    def mortal(function):
        def call(*arguments, **options):
            fuse[0] -= fuse[0] > 0
            if not fuse[0]:  # From then on nothing happens, not even cleaning up.
                raise Killed
            return function(*arguments, **options)

        return call

    for owner, name in (Journal, "add"), (Journal, "remove"), (files, "_move"), (Engine, "batch"):
        monkeypatch.setattr(owner, name, mortal(getattr(owner, name)))

    def attempt(life=-1):
        fuse[0], verb = life, rng.choice(["enhance", "separate"])
        options = [f"separator.n_iter={rng.choice([1, 1, 2])}", "corpus.overwrite=true"]
        options += ["separator=auxiva", f"separator.n_src={rng.choice([2, 3])}"] * (
            verb == "separate"
        )
        with suppress(Killed):
            return corpus(capsys, verb, *options)

    for _ in range(14):
        path = Path("out", rng.choice(names))
        match rng.choice(["run", "run", "kill", "kill", "write", "edit", "delete", "input"]):
            case "run":
                attempt()
            case "kill":
                attempt(rng.randint(1, 16))
            case "write":
                theirs[path] = save(path, 1) if path.suffix == ".wav" else rng.randbytes(9)
                path.write_bytes(theirs[path])
            case "edit" if present := sorted(Path("out").glob("[!.]*")):
                path = rng.choice(present)  # Its size and its time stay the same.
                before, theirs[path] = path.stat(), path.read_bytes()[:-4] + rng.randbytes(4)
                path.write_bytes(theirs[path])
                os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
            case "delete" if theirs:
                path = rng.choice(sorted(theirs))
                del theirs[path]
                path.unlink()
            case "input":
                source = Path(f"in/{rng.choice('abc')}.wav")
                source.write_bytes(rng.choice([b"", save(source)]))
        assert {path: path.read_bytes() for path in theirs} == theirs

    for path in theirs:  # With those out of the way, nothing is left that stops a run.
        path.unlink()
    for key in "abc":
        save(f"in/{key}.wav")
    status, printed = attempt()
    assert status == 0, printed

"""Each kind of corpus in, and the same kind out."""

import json
import os
import re
from pathlib import Path

import lhotse
import pytest
import soundfile
import torch
from common import assert_close, run, talkers
from hypothesis import given, settings
from hypothesis import strategies as st

from torchbss import FIVE, FrontEnd
from torchbss.cues import Activity, Direction
from torchbss.data.corpus import Corpus
from torchbss.data.scenes import TABLET
from torchbss.data.utterance import Utterance

RATE = 8000
WAVE = (
    talkers(2, mics=6).sum(0) + 0.003 * torch.randn(6, 2 * RATE, generator=torch.Generator())
).mul(32768).round() / 32768


def save(name, wave=WAVE, rate=RATE, subtype=None, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(name, wave.T.numpy(), rate, subtype, **options)


def enhance(capsys, source, *arguments, status=0, verb="enhance"):
    blind = [
        "separator=five" if verb == "enhance" else "separator=auxiva"
    ]  # These sounds are not speech.
    found, printed = run(capsys, verb, source, "out", *blind, "corpus.workers=1", *arguments)
    assert found == status, printed
    lines = map(json.loads, Path("out/report.jsonl").read_text("utf-8").splitlines())
    return {line["id"]: line for line in lines}


def check(name, wave, front=None, rate=RATE, kept=slice(None), cue=None):
    found, found_rate = soundfile.read(os.fsencode(name))
    assert found_rate == rate
    assert_close(found, (front or FrontEnd(FIVE(), rate))(wave[None], cue=cue)[0, 0, kept], 5e-3)


def table(name):
    return dict(
        [*line.split(" ", 1), ""][:2] for line in Path(name).read_text("utf-8").splitlines()
    )


def test_a_tree_of_files_as_they_are(here, capsys):
    save("in/a b/x = é.WAV", WAVE[:3], format="WAVEX", subtype="PCM_24")
    save("in/a b/deep/y.flac", WAVE[:4], 16000)
    save("in/z.sph", WAVE[:2], format="NIST")
    save("in/z.wav", WAVE, subtype="PCM_32")
    save("in/mono.wav", WAVE[:1], subtype="FLOAT")
    save("in/lossy.ogg", WAVE[:2])
    for name in ("in/._z.wav", "in/notes.pdf", "in/text"):
        Path(name).write_text("mono hello\n")
    os.symlink("..", "in/a b/loop")
    lines = enhance(capsys, "in")
    assert [*lines] == ["a b/deep/y", "a b/x = é", "lossy", "mono", "z.sph", "z.wav"]
    check("out/a b/x = é.wav", WAVE[:3])
    check("out/a b/deep/y.wav", WAVE[:4], rate=16000)
    check("out/z.sph.wav", WAVE[:2])
    check("out/z.wav.wav", WAVE)
    check("out/lossy.wav", torch.from_numpy(soundfile.read("in/lossy.ogg")[0].T).float())
    assert_close(soundfile.read("out/mono.wav")[0], WAVE[0], 1e-6)
    assert lines["mono"]["flags"] == ["one_channel"]
    assert lines["mono"]["seconds"].keys() == {"read", "fit", "write", "total"}
    assert Path("out/text").read_text() == "mono hello\n"


def test_a_file_for_each_channel(here, capsys):
    for k in range(6):
        save(f"in/F01_X_BUS.CH{k + 1}.wav", WAVE[k, None, : 16000 - k])
        save(f"in/ES2002a.Array{1 + k // 3}-0{1 + k % 3}.wav", WAVE[k, None])
    save("in/F01_X_BUS.CH0.wav", torch.randn(1, 16000) / 9)
    for k in (1, 2):
        save(f"in/uneven.CH{k}.wav", WAVE[k, None, : 8000 * k])
        save(f"in/rates.CH{k}.wav", WAVE[k, None], 8000 * k)
    lines = enhance(capsys, "in", status=1)
    check("out/F01_X_BUS.wav", WAVE[:, :15995])
    check("out/ES2002a.Array2.wav", WAVE[3:])
    assert "uneven.CH1.wav is 1.00 s shorter" in lines["uneven"]["error"]
    assert "rates.CH2.wav is at 16000 Hz" in lines["rates"]["error"]


def test_missing_channels_keep_their_places(here, capsys):
    for k in (0, 2, 3, 4):
        save(f"in/x.CH{k + 1}.wav", WAVE[k, None] * (k != 3))
    save("in/y.CH6.wav", WAVE[:1])
    options = "array=chime_tablet", "cue.towards=[1,1,0]", "separator.reference=4"
    line = enhance(capsys, "in", *options, "channels=[0,2,3,4,5]")["x"]
    assert (line["missing"], line["dropped"], line["reference"]) == ([1, 5], [3], 4)
    cue = Direction([TABLET[k] for k in (0, 2, 4)], [1, 1, 0])
    check("out/x.wav", WAVE[[0, 2, 4]], FrontEnd(FIVE(reference=2), RATE), cue=cue)


def test_kaldi(here, capsys):
    save("my audio/one = é.wav", subtype="FLOAT")
    for k in range(2):
        save(f"my audio/two {k}.wav", WAVE[k, None])
    files = {
        "wav.scp": "r1\tmy audio/one = é.wav \n\nr2 my audio/two 0.wav\tmy audio/two 1.wav",
        "segments": "s2-a r2 0 -1\ns1-b\tr1  0.50 2.3 -1\ns1-../../x r1 0 1\n"
        "s1-late r1 5 6\ns3 r9 0 1",
        "text": "s1-b héllo  there\ns2-a a\ns1-../../x up\ns1-late no",
        "utt2spk": "s1-b s1\ns2-a s2\ns1-../../x s1\ns1-late s1",
        "spk2gender": "s1 f\ns2 m\ns3 m",
        "feats.scp": "s1-b stale.ark:1",
    }
    Path("data").mkdir()
    for name, text in files.items():
        Path("data", name).write_text(text, "utf-8-sig", newline="\r\n")
    lines = enhance(capsys, "data", status=1)
    assert "ends at 2 s" in lines["s1-late"]["error"]
    assert "wav.scp has no r9" in lines["s3"]["error"]
    scp = table("out/wav.scp")
    assert [*scp] == ["s1-../../x", "s1-b", "s2-a"]
    assert {Path(path).parent for path in scp.values()} == {here / "out" / "audio"}
    check(scp["s1-b"], WAVE[:, 4000:])
    check(scp["s2-a"], WAVE[:2])
    assert soundfile.info(scp["s1-b"]).subtype == "PCM_16"
    assert table("out/text") == {"s1-../../x": "up", "s1-b": "héllo  there", "s2-a": "a"}
    assert table("out/spk2utt") == {"s1": "s1-../../x s1-b", "s2": "s2-a"}
    assert table("out/spk2gender") == {"s1": "f", "s2": "m"}
    assert not Path("out/feats.scp").exists()
    recordings, supervisions, _ = lhotse.kaldi.load_kaldi_data_dir("out", RATE)
    assert (recordings["s1-b"].num_samples, supervisions["s1-b"].speaker) == (12000, "s1")


def test_commands_run_only_when_allowed(here, capsys):
    save("a.wav")
    Path("wav.scp").write_text("a touch ran; cat a.wav |\nb cat nothing | cat |\nc a.wav\n")
    lines = enhance(capsys, "wav.scp", status=1)
    assert "corpus.allow_pipes=true" in lines["a"]["error"]
    assert (lines["c"]["status"], Path("ran").exists()) == ("ok", False)
    lines = enhance(capsys, "wav.scp", "corpus.allow_pipes=true", status=1)
    check("out/audio/a.wav", WAVE)
    assert "failed with status 1" in lines["b"]["error"]


def test_nemo(here, capsys):
    save("set/a/x.wav")
    save("set/b/x.wav", WAVE[:2])
    save("set/ch.wav", WAVE[2:3])
    entries = [
        {"audio_filepath": "a/x.wav", "duration": 2.0, "text": "é\u2028one", "lang": "fr"},
        {"audio_filepath": "a/x.wav", "offset": 0.5, "duration": 1, "text": "two"},
        {"audio_filepath": [str(here / "set/b/x.wav"), "ch.wav"], "duration": 1.996},
    ]
    text = "\n\n".join(json.dumps(entry, ensure_ascii=False) for entry in entries)
    Path("set/train.json").write_text(text, "utf-8-sig", newline="\r\n")
    enhance(capsys, "set/train.json", "corpus.format=flac")
    with open("out/train.json", encoding="utf-8") as file:
        found = [*map(json.loads, file)]
    for entry, wave in zip(found, (WAVE, WAVE[:, 4000:12000], WAVE[:3]), strict=True):
        check(entry.pop("audio_filepath"), wave)
    assert found == [
        {"duration": 2.0, "text": "é\u2028one", "lang": "fr"},
        {"duration": 1.0, "text": "two"},
        {"duration": 2.0},
    ]


def test_lhotse_recordings(here, capsys):
    save("a.wav")
    recording = lhotse.Recording.from_file("a.wav")
    piped = lhotse.Recording("b", [lhotse.AudioSource("command", [0], "touch ran")], RATE, 8, 0.001)
    fast = lhotse.fastcopy(recording.perturb_speed(2), id="fast")
    lhotse.RecordingSet([recording, piped, piped.perturb_volume(2), fast]).to_file("in.jsonl.gz")
    lines = enhance(capsys, "in.jsonl.gz", status=1)
    assert [line["status"] for line in lines.values()] == ["ok", "failed", "failed", "ok"]
    assert not Path("ran").exists()
    found = lhotse.load_manifest("out/in.jsonl.gz")
    lhotse.validate(found, read_data=True)
    check(found["a"].sources[0].source, WAVE)
    check(found["fast"].sources[0].source, torch.from_numpy(fast.load_audio()))


@pytest.mark.parametrize("verb", ["enhance", "separate"])
def test_lhotse_cuts(here, capsys, verb):
    save("a.wav")
    said = lhotse.SupervisionSegment("s", "a", 0.1, 0.5, [1, 2, 4], "hi", speaker="Ann")
    said = said.with_alignment("word", [lhotse.supervision.AlignmentItem("hi", 0.75, 0.25)])
    cut = lhotse.MultiCut(
        "c", 0.5, 1.25, [1, 2, 4], [said], recording=lhotse.Recording.from_file("a.wav")
    )
    lhotse.CutSet([cut]).to_file("cuts.json")
    enhance(capsys, "cuts.json", "output.rate=16000", verb=verb)
    found = lhotse.load_manifest("out/cuts.jsonl")
    lhotse.validate(found, read_data=True)
    assert [*found.ids] == (["c"] if verb == "enhance" else [f"c_source{k}" for k in range(3)])
    (supervision,) = found[0].supervisions
    assert (supervision.text, supervision.speaker, supervision.start) == ("hi", "Ann", 0.1)
    assert supervision.alignment["word"][0].start == 0.25
    assert found[0].load_audio().shape == (1, 20000)


@pytest.mark.parametrize("source", ["in", "in/S02_U01.wav", "wav.scp"])
def test_a_file_for_each_turn(here, capsys, source):
    images = talkers(12, mics=3)
    images[0, :, : 4 * RATE], images[1, :, 8 * RATE :] = 0, 0
    wave = images.sum(0) + 1e-3 * torch.randn(3, 12 * RATE)
    save("in/S02_U01.wav", wave, subtype="FLOAT")
    Path("wav.scp").write_text("S02_U01 in/S02_U01.wav\n")
    turns = [("Ann", 4, 4), ("Ann", 8, 4), ("B/ob", 0, 4), ("B/ob", 4, 4), ("B/ob", 4, 4)]
    rows = [f"SPEAKER S02 1\t{t} {d} <NA> <NA> {name} <NA> <NA>" for name, t, d in turns]
    Path("a.rttm").write_text("\n".join([";; a comment", *rows]), "utf-8-sig", newline="\r\n")
    lines = enhance(capsys, source, "--rttm", "a.rttm", "corpus.context=3")
    assert len(lines) == 4
    ann, bob = (
        f"out/{lines[f'{n}-S02_U01-00004000-00008000']['outputs'][0]}" for n in ("Ann", "B/ob")
    )
    cue = Activity.of_segments([(3, 10)])
    check(ann, wave[:, RATE : 11 * RATE], kept=slice(3 * RATE, 7 * RATE), cue=cue)
    for name, image in ((ann, images[0]), (bob, images[1])):
        assert_close(soundfile.read(name)[0], image[0, 4 * RATE : 8 * RATE], 0.35)
    if source == "wav.scp":
        assert table("out/utt2spk")["Ann-S02_U01-00004000-00008000"] == "Ann"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("wav.scp", "a x.wav\na y.wav", "wav.scp:2: a is listed twice"),
        ("wav.scp", "a é.wav".encode("latin-1"), "not UTF-8"),
        ("wav.scp", "\n", "holds no audio"),
        ("a.jsonl", '{"audio_filepath": "x.wav"}\n{"audio', "a.jsonl:2: not valid JSON"),
        ("a.jsonl", '{"audio_filepath": "x.wav", "offset": "soon"}', "time in seconds"),
        ("a.jsonl", '{"wav": "x.wav"}', "expected NeMo's audio_filepath"),
        ("a.jsonl", '{"sources": 3}', "not a Lhotse recording"),
        ("a.jsonl.gz", "plain", "cannot read a.jsonl.gz"),
    ],
)
def test_a_broken_list_is_refused_before_any_work(here, capsys, name, content, message):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    status, printed = run(capsys, "enhance", name, "out")
    assert (status, printed.count("\n"), Path("out").exists()) == (1, 1, False)
    assert message in printed


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.sets(st.text("aA./\\ é\u0301e\0|_") | st.text() | st.just("é" * 300), max_size=8))
def test_any_ids_get_distinct_names_inside_the_folder(ids):
    corpus = Corpus(Path())
    corpus.utterances = [Utterance(key, key, ()) for key in ids]
    names = corpus.names().values()
    assert len({name.casefold() for name in names}) == len(ids)
    assert all(
        re.fullmatch(r"audio/[^./\s\0\\][^/\s\0\\]*", n) and len(n.encode()) < 235 for n in names
    )

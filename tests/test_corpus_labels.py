"""Channels, times, speakers and transcripts mean what their format says."""

import json
import re
from pathlib import Path

import kaldiio
import lhotse
import pytest
import soundfile
import torch
from common import assert_close, run, talkers
from hypothesis import given, settings
from hypothesis import strategies as st
from test_corpus_formats import RATE, WAVE, check, enhance, save, table

from torchbss import FIVE, FrontEnd
from torchbss.data.corpus import cut_into_turns, open_corpus, paired
from torchbss.data.utterance import Reader


def rttm(*turns):
    return "".join(f"SPEAKER {f} 1 {t} {d} <NA> <NA> {s} <NA>\n" for f, t, d, s in turns)


def turns_of(source, text):
    Path("a.rttm").write_text(text, "utf-8")
    cut_into_turns(corpus := open_corpus(Path(source)), Path("a.rttm"), 1)
    return [(u.recording, u.speaker, u.start) for u in corpus.utterances]


@pytest.mark.parametrize(
    "name",
    ["x_ch{}.wav", "x-CH0{}.wav", "x_mic{}.wav", "x_Tr{}.WAV", "x/ch{}.wav", "x/chan{}.sph"],
)
def test_the_usual_names_of_channels(here, name):
    for k in range(3):
        save(f"in/{name.format(k + 1)}", WAVE[k, None], format="NIST" if "sph" in name else "WAV")
    save("in/book_ch1.wav", WAVE[:2])  # These are chapters, since they are not mono.
    save("in/book_ch2.wav", WAVE[:2])
    found = {u.id: u for u in open_corpus(Path("in")).utterances}
    assert sorted(found) == ["book_ch1", "book_ch2", "x"]
    with Reader(found["x"]) as reader:
        assert torch.equal(reader.read(), WAVE[:3])


def test_copies_are_no_success_and_a_pattern_groups_them(here, capsys):
    for k in range(3):
        save(f"in/take.{k}.left.wav", WAVE[k, None])
    status, printed = run(capsys, "enhance", "in", "copies", "corpus.workers=1")
    assert (status, "--channel-pattern" in printed) == (1, True)
    enhance(capsys, "in", "--channel-pattern", "{name}.{channel}.left")
    check("out/take.wav", WAVE[:3])


def test_channel_files_of_uneven_length(here, capsys):
    for k, samples in enumerate((16000, 13600, 16000)):
        save(f"in/x.CH{k + 1}.wav", WAVE[k, None, :samples])
    Path("wav.scp").write_text("x in/x.CH1.wav in/x.CH2.wav in/x.CH3.wav")
    Path("segments").write_text("middle x 0.25 1.25\nwhole x 0 2")
    enhance(capsys, "wav.scp")
    check("out/audio/middle.wav", WAVE[:3, 2000:10000])
    whole = soundfile.read("out/audio/whole.wav")[0]
    assert_close(whole[:13600], FrontEnd(FIVE(), RATE)(WAVE[None, :3, :13600])[0, 0], 5e-3)
    assert len(whole) == 16000


@pytest.mark.parametrize("verb", ["enhance", "separate"])
def test_the_longest_channel_files_give_the_end(here, capsys, verb):
    images = talkers(8, mics=4)[: 1 + (verb == "separate")]
    wave = images.sum(0) + 1e-3 * torch.randn(4, 8 * RATE)
    for k, seconds in enumerate((8, 6.5, 8, 7)):
        save(f"in/x_ch{k}.wav", wave[k, None, : int(seconds * RATE)], subtype="FLOAT")
    line = enhance(capsys, "in", *["separator.n_src=2"] * (verb == "separate"), verb=verb)["x"]
    found = torch.stack([torch.tensor(soundfile.read(f"out/{n}")[0]) for n in line["outputs"]])
    assert (line["dropped"], found.shape) == ([], (len(images), 8 * RATE))
    talker = (found[:, : 6 * RATE] @ images[:, 0, : 6 * RATE].T.double()).argmax(1)
    assert_close(found[:, 52000:], images[talker, 0, 52000:], 0.4)


def test_kaldi_channels_and_archives(here, capsys):
    samples = (WAVE.T * 32768).short().numpy()
    kaldiio.save_ark("a.ark", {"plain": (RATE, samples)}, "wav.scp")
    flac = {"write_function": "soundfile", "write_kwargs": {"format": "flac"}}
    kaldiio.save_ark("b.ark", {"packed": (RATE, samples[:, :3])}, "b.scp", **flac)
    kaldiio.save_ark("c.ark", {"code": [1]}, "c.scp", write_function="pickle")
    Path("wav.scp").write_text("".join(Path(f"{n}.scp").read_text() for n in ("wav", "b", "c")))
    Path("segments").write_text(
        "a plain 0 2\nb packed 0 2\nc plain 0 2 4\nd plain 0 2 6\ne code 0 1"
    )
    lines = enhance(capsys, "wav.scp", status=1)
    check("out/audio/a.wav", WAVE)
    check("out/audio/b.wav", WAVE[:3])
    assert_close(soundfile.read("out/audio/c.wav")[0], WAVE[4], 1e-3)
    assert "no channel 6" in lines["d"]["error"]
    assert "is not audio" in lines["e"]["error"]


def test_nemo_selectors_and_targets(here, capsys):
    save("x.wav")
    save("clean.wav", WAVE[:1])
    entry = {"input_filepath": "x.wav", "input_channel_selector": [4, 1], "offset": 0.5}
    Path("in.json").write_text(json.dumps(entry | {"duration": 1, "target_filepath": "clean.wav"}))
    enhance(capsys, "in.json")
    found = json.loads(Path("out/in.json").read_text())
    assert found.keys() == {"input_filepath", "target_filepath", "duration"}
    check(found["input_filepath"], WAVE[[4, 1], 4000:12000])
    assert_close(soundfile.read(found["target_filepath"])[0], WAVE[0, 4000:12000], 1e-9)


def test_a_lhotse_target_stays_in_time(here, capsys):
    save("x.wav")
    save("clean.wav", WAVE[:1])
    cut = lhotse.Recording.from_file("x.wav").to_cut()
    cut.target_recording = lhotse.Recording.from_file("clean.wav")
    cut = cut.truncate(offset=0.75, duration=1)
    lhotse.CutSet([cut]).to_file("cuts.jsonl")
    for _ in range(2):
        enhance(capsys, "cuts.jsonl")
        found = lhotse.load_manifest("out/cuts.jsonl")[0].load_target_recording()
        assert_close(found, cut.load_target_recording(), 1e-9)


def test_turns_go_to_one_recording_and_one_speaker(here):
    for day in ("day1", "day2"):
        save(f"in/{day}/meeting.wav")
    with pytest.raises(ValueError, match="may be day1/meeting or day2/meeting"):
        turns_of("in", rttm(("meeting", 0, 1, "A")))
    each = [
        rttm((f"day{k}/meeting", 0, 1, "SPEAKER_00"), (f"day{k}/meeting", 1, 1, "Ann"))
        for k in (1, 2)
    ]
    speakers = [speaker for _, speaker, _ in turns_of("in", "\ufeff" + "\ufeff".join(each))]
    assert (len(speakers), len({*speakers}), speakers.count("Ann")) == (4, 3, 2)
    Path("wav.scp").write_text("r1 in/day1/meeting.wav")
    found = turns_of(
        "wav.scp", rttm(("meeting", 0, 1, "Speaker 1"), ("meeting", 1, 1, "Speaker 2"))
    )
    assert found == [("r1", "Speaker_1", 0), ("r1", "Speaker_2", 1)]


def test_a_confidence_is_no_part_of_a_name(here):
    Path("wav.scp").write_text("r x.wav")
    text = rttm(("r", 0, 1, "Ann 1"), ("r", 1, 1, "Ann 0"), ("r", 2, 1, "Bob 1"))
    assert [speaker for _, speaker, _ in turns_of("wav.scp", text)] == ["Ann", "Ann", "Bob"]


def test_turns_are_not_guessed_onto_another_clock_or_array(here):
    save("a.wav")
    cut = lhotse.Recording.from_file("a.wav").to_cut().truncate(offset=1).resample(16000)
    lhotse.CutSet([cut]).to_file("cuts.jsonl")
    with pytest.raises(ValueError, match="no recording has turns"):
        turns_of("cuts.jsonl", rttm(("a", 0.5, 0.2, "A")))
    arrays = [{"audio_filepath": "a.wav", "channel_selector": [k, k + 1]} for k in (0, 2)]
    Path("a.json").write_text(json.dumps(arrays))
    with pytest.raises(ValueError, match="different channels of a"):
        turns_of("a.json", rttm(("a", 0.5, 0.2, "A")))


@pytest.mark.parametrize("start", [0, 0.5])
def test_one_segment_gets_its_part_of_a_whole_reference(here, start):
    save("clean/a.wav")
    Path("a.json").write_text(
        json.dumps({"audio_filepath": "a.wav", "offset": start, "duration": 1})
    )
    (found,) = paired(open_corpus(Path("a.json")), open_corpus(Path("clean"))).values()
    assert (found.start, found.end) == (start, start + 1)


def test_transcripts_follow_their_outputs(here, capsys):
    for k in range(2):
        save(f"in/x.CH{k + 1}.wav", WAVE[k, None])
    save("in/a.flac", WAVE[:2])
    Path("in/text").write_text("x.CH1 one\nx.CH2 one\na.flac two\n")
    Path("in/a.txt").write_text("two")
    enhance(capsys, "in", verb="separate")
    outputs = {path.stem for path in Path("out").glob("*.wav")}
    assert table("out/text") == {name: "one" if "x" in name else "two" for name in outputs}
    assert {path.stem for path in Path("out").glob("*.txt")} == {"a_source0", "a_source1"}

    for folder in ("p", "q"):
        save(f"twins/{folder}/a.wav")
    Path("twins/text").write_text("a whose?")
    assert "may be p/a or q/a" in run(capsys, "enhance", "twins", "other")[1]


@pytest.mark.parametrize("speakers", ["", "utt1 utt1\nutt10 utt10", "utt1 s1\nutt10 s2"])
def test_separated_outputs_keep_kaldis_order(here, capsys, speakers):
    save("a.wav", WAVE[:2])
    Path("wav.scp").write_text("utt1 a.wav\nutt10 a.wav")
    Path("utt2spk").write_text(speakers)
    enhance(capsys, "wav.scp", verb="separate")
    pairs = [*table("out/utt2spk").items()]
    assert len(pairs) == 4
    assert pairs == sorted(pairs) == sorted(pairs, key=lambda pair: pair[::-1])


# Any way of saving a list gives the same utterances.

WORD = st.text("abcXYZ019_-é字", min_size=1, max_size=6)
TIMES = st.integers(1, 99_999).map(lambda milliseconds: milliseconds / 1000)
PROPERTY = settings(max_examples=60, deadline=None, derandomize=True)


def untidy(data, rows, separator=None):
    def pick(*options):
        return data.draw(st.sampled_from(options))

    end = pick("\n", "\r\n", "\r")
    lines = (
        pick("", "\ufeff")
        + (separator or pick(" ", "\t", "  ")).join(map(str, row))
        + pick("", " ")
        for row in rows
    )
    return ((end * pick(1, 2)).join(lines) + pick("", end)).encode()


@PROPERTY
@given(st.data(), st.dictionaries(WORD, st.tuples(WORD, TIMES, TIMES), min_size=1, max_size=5))
def test_any_kaldi_lists(tmp_path_factory, data, segments):
    folder = tmp_path_factory.mktemp("kaldi")
    recordings = {(name, f"/a b/{name}.wav") for name, _, _ in segments.values()}
    (folder / "wav.scp").write_bytes(untidy(data, sorted(recordings)))
    (folder / "segments").write_bytes(untidy(data, ((k, *v) for k, v in segments.items())))
    found = open_corpus(folder).utterances
    assert {u.id: (u.recording, u.start, u.end) for u in found} == segments
    assert {(u.recording, *map(str, u.files)) for u in found} == recordings


@PROPERTY
@given(st.data(), st.lists(st.tuples(st.lists(WORD, min_size=1, max_size=2), TIMES), min_size=1))
def test_any_rttm(tmp_path_factory, data, turns):
    folder, extra = tmp_path_factory.mktemp("rttm"), ["<NA>"] * data.draw(st.integers(0, 2))
    (folder / "wav.scp").write_text("r x.wav")
    rows = (("SPEAKER", "r", 1, t, 1, "<NA>", "<NA>", *name, *extra) for name, t in turns)
    (folder / "rttm").write_bytes(untidy(data, rows))
    cut_into_turns(corpus := open_corpus(folder), folder / "rttm", 1)
    found = {(u.speaker, u.start) for u in corpus.utterances}
    assert found == {("_".join(name), start) for name, start in turns}


@PROPERTY
@given(st.data(), st.lists(st.tuples(WORD, TIMES, st.text()), min_size=1, max_size=5))
def test_any_nemo_manifest(tmp_path_factory, data, entries):
    path, keys = tmp_path_factory.mktemp("nemo") / "a.json", ("audio_filepath", "offset", "text")
    rows = ([json.dumps(dict(zip(keys, e, strict=True)), ensure_ascii=False)] for e in entries)
    path.write_bytes(untidy(data, rows))
    corpus = open_corpus(path)
    assert [(u.files[0].name, u.start, corpus.texts()[u.id]) for u in corpus.utterances] == entries


@PROPERTY
@given(st.sampled_from(["wav.scp", "segments", "a.json", "rttm"]), st.data())
def test_any_damage_to_a_list_is_read_or_named(tmp_path_factory, name, data):
    lists = {"wav.scp": "r x.wav", "segments": "s r 0 1 0", "rttm": rttm(("r", 0, 1, "A"))}
    lists["a.json"] = '{"audio_filepath": "x.wav", "offset": 1, "channel_selector": [0]}'
    parts = re.split(r"([ ,:])", lists[name])
    odd = st.sampled_from(["", "-1", "nan", "1e999", "null", "[]", "{}", "\0", "|", "x:1", "\n"])
    parts[data.draw(st.integers(0, len(parts) - 1))] = data.draw(odd)
    folder, message = tmp_path_factory.mktemp("lists"), None
    for key, text in (lists | {name: "".join(parts)}).items():
        (folder / key).write_text(text)
    try:
        corpus = open_corpus(folder / name if name == "a.json" else folder)
        if name == "rttm":
            cut_into_turns(corpus, folder / name, 1)
        assert all(0 <= u.start < 1e9 for u in corpus.utterances)
    except ValueError as error:
        message = str(error)
    assert message is None or str(folder) in message

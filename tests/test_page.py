"""`--html`, read as a browser would parse it."""

from base64 import b64decode
from html.parser import HTMLParser
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from common import run
from matplotlib.image import imread

from torchbss.app import config
from torchbss.app.engine import Engine
from torchbss.app.outputs import Saved
from torchbss.app.page.writing import Page
from torchbss.cues import Turn
from torchbss.data.scenes import demo_scene
from torchbss.data.utterance import whole_file

MARKUP = "<img src=x onerror=alert(1)>&lt;{{7*7}}\"'"
QUICK = "separator=five", "separator.n_iter=1"


class Parsed(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.text, self.elements = "", []
        self.feed(Path(path).read_text("utf-8"))
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def contents(self, wanted):
        urls = [attributes["src"] for tag, attributes in self.elements if tag == wanted]
        return [BytesIO(b64decode(url.partition(";base64,")[2])) for url in urls]

    def check_is_inert(self):
        """It loads nothing, and runs only its own script."""
        assert [tag for tag, _ in self.elements].count("script") == 1
        for _, attributes in self.elements:
            assert attributes.get("src", "data:").startswith("data:")
            assert attributes.get("href", "#").startswith("#")
            assert not any(name.startswith("on") for name in attributes)


@pytest.fixture(scope="module")
def images():
    return torch.stack(demo_scene()[:2])[..., :24000]


def test_a_recording_with_two_faults_and_markup_for_a_name(here, capsys, images):
    wave = images.sum(0)
    wave[0] = 0
    wave[4] += 30 * wave.std() * torch.randn(24000) * (torch.arange(24000) % 4000 < 200)
    soundfile.write(f"{MARKUP}.wav", wave.T, 16000, "FLOAT")
    line = "enhance", f"{MARKUP}.wav", f"o{MARKUP}.wav", *QUICK, "channels=[0,1,3,4,5]"
    assert run(capsys, *line, "--html", "page.html")[0] == 0
    page = Parsed("page.html")
    page.check_is_inert()
    assert f"After: o{MARKUP}.wav" in page.text
    assert "0 silent left out: it is dead 1" in page.text
    assert "used: the reference 2 left out: it was not selected" in page.text
    assert "left out: it crackles, clicks or drops out 5" in page.text
    assert "so channel 1 took its place" in page.text
    played = [soundfile.read(clip)[0][1:24001] for clip in page.contents("audio")]
    for clip, sound in zip(played, (wave[1], soundfile.read(line[2])[0]), strict=True):
        assert np.corrcoef(clip, sound)[0, 1] > 0.95
    before, after = (imread(image, "webp").mean() for image in page.contents("img"))
    assert after < before


def test_a_page_replaces_only_a_page_that_is_as_it_was_written(here, capsys, images):
    soundfile.write("in.wav", images.sum(0)[:2, :4000].T, 16000)
    line = "enhance", "in.wav", "out.wav", "separator=online_auxiva", "--html"
    Path("mine.html").write_text("mine")
    assert "not ours" in run(capsys, *line, "mine.html")[1]
    assert "ends in .html" in run(capsys, *line, "in.wav")[1]
    assert not Path("out.wav").exists()
    assert [run(capsys, *line, "page.html")[0] for _ in range(2)] == [0, 0]
    Path("page.html").write_bytes(edited := Path("page.html").read_bytes() + b"<p>mine")
    assert "not ours" in run(capsys, *line, "page.html")[1]
    assert Path("page.html").read_bytes() == edited


def test_the_worst_of_a_finished_corpus_without_doing_it_again(here, capsys, images):
    Path("in").mkdir()
    target, noise = images[:, :3]
    waves = {"a": target + 0.01 * noise, f"b{MARKUP}": target + 3 * noise, "c": 0 * noise}
    for name, wave in waves.items():
        soundfile.write(f"in/{name}.wav", wave.T, 16000, "FLOAT")
        Path(f"in/{name}.txt").write_text(f"</blockquote><script>{name}</script>")
    Path("in/<torn>.wav").write_text("not audio")
    line = "enhance", "in", "out", *QUICK, "corpus.workers=1"
    run(capsys, *line)
    printed = run(capsys, *line, "--html", "page.html", "--worst", "2")[1]
    assert "0 utterances written, 3 kept from before" in printed
    page = Parsed("page.html")
    page.check_is_inert()
    assert page.text.index("1. c") < page.text.index(f"2. b{MARKUP}")
    assert f"</blockquote><script>b{MARKUP}</script>" in page.text
    assert "cannot read in/<torn>.wav" in page.text
    assert len(page.contents("audio")) == 4


def test_a_long_meeting_gets_an_overview_and_an_excerpt_for_each_talker(here):
    rate, seconds, turns = 1000, 200, [Turn(0, 5, 9), Turn(0, 30, 40), Turn(1, 180, 190)]
    sources = np.zeros((2, rate * seconds))
    for talker, start, end in turns:
        sources[talker, start * rate : end * rate] = np.sin(np.arange((end - start) * rate))
    for name, wave in {"in": sources.T, "0": sources[0], "1": sources[1]}.items():
        soundfile.write(f"{name}.wav", wave, rate)
    engine = Engine(config.load(QUICK))
    saved = Saved(rate, [Path("0.wav"), Path("1.wav")], reference=0, turns=turns)
    with engine.open(whole_file(Path("in.wav"))) as reader:
        Page(Path("page.html")).of_recording(reader, saved, engine)
    page = Parsed("page.html")
    assert "talker 0: 0:05.0 to 0:09.0, 0:30.0 to 0:40.0" in page.text
    assert "from 2:59.0 to 3:19.0 Before: channel 0 8 kHz0 After: talker 1" in page.text
    assert [round(soundfile.info(clip).duration) for clip in page.contents("audio")] == [20] * 4
    overview = imread(page.contents("img")[2], "webp")[..., :3].max((0, 2))
    lit = np.flatnonzero(overview > 128) * seconds / len(overview)
    assert (lit.min(), lit.max()) == pytest.approx((180, 190), abs=1)

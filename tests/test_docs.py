import re
import shlex
from pathlib import Path

import pytest

from torchbss.app import arguments, config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    ("page", "result"),
    [
        ("README.md", "speech"),
        ("docs/start.md", "speech"),
        ("docs/python.md", "Y"),
        ("docs/streaming.md", "y"),
        ("docs/training.md", "speech"),
        ("docs/extending.md", "gains"),
        ("docs/stages.md", "piece"),
        ("docs/functional.md", "Y"),
        ("docs/gpu.md", "speech"),
        ("docs/meetings.md", "talkers"),
    ],
)
def test_examples_run(page, result, here):
    text, names = (ROOT / page).read_text(encoding="utf-8"), {}
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(example, names)
    assert names[result].isfinite().all()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_their_overrides_exist(page):
    text = page.read_text(encoding="utf-8").replace("$SLURM_ARRAY_TASK_ID", "1")
    for line in re.findall(r"^(?:\$ )?torchbss (.*?)(?: < .*)?$", text, re.MULTILINE):
        args = arguments.parse(shlex.split(line))
        name = "enhance" if args.command == "demo" else args.command
        if line.startswith("enhance - -"):
            name = "live"
        if not getattr(args, "multirun", False):
            assert config.load(args.overrides, name).separator


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((docs/[\w-]+\.md)\)", PAGES[0].read_text("utf-8"), re.M)
    assert {ROOT / name for name in listed} == {*PAGES[1:]}

"""What an import loads and registers, however the program was started."""

import subprocess
import sys
from pathlib import Path

import pytest

STATE = Path(__file__).parent / "stored" / "stream_format_1.pt"


def python(*arguments, **options):
    return subprocess.check_output([sys.executable, *arguments], text=True, **options)


@pytest.mark.parametrize(
    "imports",
    [
        "import torch, torchbss",
        "import torchbss, importlib.util; importlib.util.find_spec('torch'); import torch",
        "import torchbss.linalg, torch",
        "import torchbss, importlib; importlib.reload(torchbss); import torch",
    ],
)
def test_another_tool_that_names_torchbss_in_its_arguments(imports, tmp_path):
    (tmp_path / "mytool").mkdir()
    (tmp_path / "mytool" / "__init__.py").write_text(imports)
    (tmp_path / "mytool" / "__main__.py").write_text(
        f"import torch; torch.load({str(STATE)!r}, weights_only=True)\n"
        "torch.ops.torchbss.new_rows\n"
        "import torchbss; print(torchbss.priors.Gauss(), torchbss.FIVE.__name__)"
    )
    assert python("-m", "mytool", "--frontend", "torchbss", cwd=tmp_path) == "Gauss() FIVE\n"


def test_help_does_not_wait_for_torch():
    command = "-X", "importtime", "-m", "torchbss", "enhance", "--help"
    printed = python(*command, stderr=subprocess.STDOUT)
    assert "separator=" in printed
    assert "corpus.shard" in printed
    assert "numpy" not in printed
    assert " torch\n" not in printed


def test_a_name_loads_nothing_heavy_and_the_default_does_not_load_the_compiler():
    heavy = {"hydra", "lightning", "matplotlib", "numba", "soundfile", "torchaudio"}
    code = (
        "import sys, torchbss; torchbss.priors.Gauss; from torchbss import *; functional.mvdr;"
        "assert 'MVDR' in dir(torchbss) and not hasattr(torchbss, 'nothing');"
        f"print([*{heavy} & {{*sys.modules}}]);"
        "import torch; FrontEnd()(torch.randn(1, 2, 8000));"
        "print([*{'torch._dynamo', 'sympy', 'triton'} & {*sys.modules}])"
    )
    assert python("-c", code) == "[]\n[]\n"

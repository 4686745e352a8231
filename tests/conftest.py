import os
from importlib.util import find_spec

if "PYTEST_XDIST_WORKER" in os.environ:  # The workers already fill the cores.
    os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when the kernels are imported


@pytest.fixture(autouse=True, scope="session")
def _mended_interpreter():
    """Two faults of Triton 3.9's interpreter."""
    if torch.cuda.is_available() or not find_spec("triton"):
        return
    from triton.runtime import interpreter

    builder, scope, patched = interpreter.InterpreterBuilder, interpreter._LangPatchScope, {}
    splat, patch, restore = builder.create_splat, interpreter._patch_lang, scope.restore

    def keeping_booleans(self, kind, scalar):
        """It broadcasts a scalar condition as integers, and then rejects them as a mask."""
        block = splat(self, kind, scalar)
        block.data = block.data != 0 if scalar.data.dtype == bool else block.data
        return block

    def once_a_launch(function):
        """It patches the language anew for every inner call, which takes most of its time."""
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    builder.create_splat, interpreter._patch_lang = keeping_booleans, once_a_launch
    scope.restore = lambda self: (patched.clear(), restore(self))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty working directory."""
    monkeypatch.chdir(tmp_path)
    return tmp_path

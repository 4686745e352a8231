import os
from importlib.util import find_spec

if "PYTEST_XDIST_WORKER" in os.environ:  # The workers already fill the cores.
    os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when the kernels are imported


@pytest.fixture(autouse=True, scope="session")
def _boolean_masks():
    """Triton 3.9's interpreter broadcasts a scalar condition as integers, and then rejects them."""
    if find_spec("triton"):
        from triton.runtime.interpreter import InterpreterBuilder, np

        splat = InterpreterBuilder.create_splat

        def keeping_booleans(builder, kind, scalar):
            block = splat(builder, kind, scalar)
            block.data = block.data != 0 if scalar.data.dtype == np.bool_ else block.data
            return block

        InterpreterBuilder.create_splat = keeping_booleans


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty working directory."""
    monkeypatch.chdir(tmp_path)
    return tmp_path

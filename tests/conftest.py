import gc
import os
from importlib.util import find_spec

if "PYTEST_XDIST_WORKER" in os.environ:  # The workers already fill the cores.
    os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when the kernels are imported

gc.set_threshold(100_000)  # The imports would set off many vain collections.


def pytest_collection_modifyitems(items):
    """The longest test goes first, so that no worker is left alone with it at the end."""
    items.sort(key=lambda item: item.name != "test_the_gpu_branches")


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(autouse=True, scope="session")
def _interpreter():
    if not torch.cuda.is_available() and find_spec("triton"):
        import interpreter

        interpreter.patch()


@pytest.fixture(autouse=True, scope="module")
def _frozen_heap():
    """Spare the garbage collector the millions of objects that imports and caches have made."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty working directory."""
    monkeypatch.chdir(tmp_path)
    return tmp_path

"""What takes over where a machine lacks something."""

import subprocess
import sys

import pytest
import torch
from common import assert_close, mixture

from torchbss import AuxIVA, OnlineNGIVA, ops
from torchbss.ops.cpu import kernels, machine
from torchbss.stages.start import decorrelated_start


def test_without_numba_there_is_one_warning_and_the_torch_form():
    code = (
        "import sys, warnings; sys.modules['numba'] = None; import torch, torchbss\n"
        "X = torch.randn(1, 5, 2, 30, dtype=torch.cfloat); warnings.simplefilter('always')\n"
        "for separator in torchbss.OnlineNGIVA(), torchbss.AuxIVA(2):\n"
        "    Y = separator(X)[0]\n"
        "    with torchbss.ops.backend('torch'): assert torch.equal(Y, separator(X)[0])"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Warning: Numba cannot start") == 1


@pytest.mark.parametrize(
    ("owner", "name", "separator"),
    [(kernels, "correlate", AuxIVA(2)), (machine, "loaded", OnlineNGIVA())],
    ids=["numba", "llvm"],
)
def test_where_nothing_compiles_the_torch_form_takes_over(owner, name, separator, monkeypatch):
    def fail(*_):
        raise OSError("no executable memory")

    monkeypatch.setattr(owner, name, fail)
    monkeypatch.setattr(ops.backends, "_numba_works", {})
    X = mixture(dtype=torch.cfloat)
    with pytest.warns(UserWarning, match="Numba cannot start.*no executable memory") as caught:
        first, second = separator(X)[0], separator(X)[0]
    assert len(caught) == 1
    with ops.backend("torch"):
        assert torch.equal(first, separator(X)[0])
    assert torch.equal(first, second)


def test_the_first_choice_of_a_backend_breaks_no_compiled_graph(monkeypatch):
    def doubled_on_kernels(X):
        return X * (1 + (ops.backend_for(X.device, X.dtype, 2, traced=True) == "numba"))

    monkeypatch.setattr(ops.backends, "_numba_works", {})
    X = mixture(dtype=torch.cfloat)
    assert torch.equal(torch.compile(doubled_on_kernels, backend="eager", fullgraph=True)(X), 2 * X)


def test_single_precision_drops_only_the_dependent_rows_of_a_start():
    colour = torch.tensor([[1, 0, 0], [1, 0.01, 0], [1, 0, 0j]]).view(1, 1, 3, 3)
    ones = torch.ones(1, 1, 1, 3, dtype=torch.cfloat)
    rows = decorrelated_start(ones / 3, ones, colour)[0, 0]
    assert_close(rows @ rows.mH, torch.diag(torch.tensor([1.0, 1, 0])), 1e-4)

"""What may go wrong only if it is the first thing that a process does with torchbss."""

import subprocess
import sys

import pytest
import torch
from test_citizen import awkward_batch

from torchbss import FIVE, FrontEnd

SCRIPTS = {
    "export": """
        X = torch.randn(1, 9, 2, 30, dtype=torch.cfloat)
        program = torch.export.export(torchbss.FIVE(1, screen=False), (X,))
        assert "torchbss.covariances" in str(program.graph)
        program.module()(X)
    """,
    "load an export": """
        x, y = torch.load("case.pt")
        assert torch.allclose(torch.export.load("front.pt2").module()(x), y, atol=1e-4)
    """,
    "compile": """
        front = torchbss.FrontEnd(torchbss.OGIVE(3))
        for module, make in [(front, lambda wave: wave), (front.separator, front.stft)]:
            compiled = torch.compile(module, backend="aot_eager")
            for samples in (4000, 5000, 6000):
                x = make(torch.randn(1, 3, samples)).requires_grad_()
                y = compiled(x)
                y.real.sum().backward()
                assert torch.equal(y, module(x)) and x.grad.isfinite().all()
    """,
    "single precision where the default is double": """
        torch.set_default_dtype(torch.double)
        wave = torch.randn(1, 2, 4000).float()
        for kind in (torchbss.FIVE, torchbss.AuxIVA, torchbss.OGIVE, torchbss.NGIVA):
            assert torchbss.FrontEnd(kind(2))(wave.requires_grad_()).dtype == torch.float32
        assert torchbss.StreamingFrontEnd()(wave)[0].dtype == torch.float32
    """,
}
# Each script gets a fork of a process that has only imported, which takes most of the time.
EACH_IN_A_FORK = """
import multiprocessing, sys, textwrap, torchbss, torch, torch._dynamo
for script in map(textwrap.dedent, sys.argv[1:]):
    child = multiprocessing.get_context("fork").Process(target=exec, args=(script, globals()))
    child.start(), child.join()
    print(child.exitcode)
"""


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    front, wave = FrontEnd(FIVE(1, screen=False), postfilter=False), awkward_batch(4000)[:1]
    torch.export.save(torch.export.export(front, (wave,)), folder / "front.pt2")
    torch.save((wave, front(wave)), folder / "case.pt")
    command = [sys.executable, "-c", EACH_IN_A_FORK, *SCRIPTS.values()]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return dict(zip(SCRIPTS, done.stdout.split(), strict=False)), done.stderr


@pytest.mark.parametrize("name", SCRIPTS)
def test_as_the_first_call(name, outcomes):
    statuses, printed = outcomes
    assert statuses.get(name) == "0", printed

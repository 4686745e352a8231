"""Compile the Triton kernels for NVIDIA cards and list their resources. Needs no GPU.

    python -m benchmarks.registers [--mics 2 6 16] [--bins 257] [--arch 80 89 90] [--traced]

--traced lists the kernels that are traced from torch code, in place of the written ones. Exits with
an error if a kernel spills more than 256 bytes.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from itertools import product
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import torchbss
from torchbss import (
    FIVE,
    NGIVA,
    OGIVE,
    AuxIVA,
    FrontEnd,
    OnlineAuxIVA,
    OnlineNGIVA,
    SpeechExtractor,
)
from torchbss.ops import gpu

MOST_SPILLED = 256  # bytes


def use_every_pass(mics, bins):
    """Make each launch that the separators make, forward and backward."""
    passes = gpu.Kernels(torch.tensor([4]), bins, 4)
    Z, coeffs = passes.pack(torch.ones(1, bins, mics, 4, dtype=torch.cfloat)), torch.ones(3)

    def matrix(rows):
        return torch.ones(1, bins, rows, mics, dtype=torch.cfloat)

    for basis in (None, matrix(mics)):
        for q in (None, matrix(1).real):
            passes.ogive_steps(matrix(1), q, basis, coeffs, torch.ones(1), Z)
    for lags in ([1, 2], [*range(1, 1 + 64 // mics)]):
        ridge = torch.ones(1, bins, len(lags) * mics)
        W = passes.regress(torch.ones(1, bins, 1, 4), ridge, lags, None, Z)
        passes.correlate_past(passes.project_past(W, lags, Z), lags, Z)
    passes.energy(Z)
    C = torch.ones(bins, mics, mics, dtype=torch.cdouble)
    gpu.cholesky(torch.ones(bins, mics, dtype=torch.double), C, C, C)
    V = torch.ones(1, bins, mics, mics, mics)
    for grad in (None, matrix(mics)):
        gpu.eigenvector(matrix(1), V, grad, matrix(1), None if grad is None else V)
        gpu.projected(matrix(mics), V, grad, matrix(mics), V, True, False)
        gpu.steered(matrix(mics), V, grad, matrix(mics), V)
    for rows in (1, mics):
        W = matrix(rows)
        passes.correlate(passes.project(W, Z), Z)
        passes.project(W.mH, passes.project(W, Z))
        passes.power_law_moment(W, coeffs, Z)
        for width in (1, bins):
            passes.covariances(torch.ones(1, width, rows, 4), Z)
            passes.power(W, width == 1, Z)
            passes.cross_power(W, matrix(rows), width == 1, Z)
            for n in (rows, 2 * rows, 3 * rows):
                passes.moment(matrix(n), torch.ones(1, width, n, 4), Z)
                passes.spread(matrix(n), torch.ones(1, width, n, 4), matrix(n), Z, Z)
    yield "all"


def use_traced_kernels(mics, bins):
    import_module("torchbss.ops.scan.gpu")  # so that these keep the real `launch`
    import_module("torchbss.ops.fusion.gpu")
    X = torch.randn(1, bins, mics, 4 * mics, dtype=torch.cfloat)
    modules = OGIVE(1), NGIVA(1), AuxIVA(1), OnlineAuxIVA(), OnlineNGIVA()
    uses = [(module, X) for module in (SpeechExtractor(1), *modules)]
    uses.append((FrontEnd(FIVE(2), 2000), torch.randn(1, mics, 3000)))
    # Nothing is launched, so results are what their memory held. That must be safe as an index.
    zeroed = mock.patch.object(torch, "empty", torch.zeros)
    with torchbss.ops.backend("triton"), mock.patch.object(gpu, "launch"), zeroed:
        for module, x in uses:
            y = module(x.clone().requires_grad_())
            (y[0] if isinstance(y, tuple) else y).abs().sum().backward()
            yield type(module).__name__


def compile_kernels(use, mics, bins, arch):
    """Go through Triton's own launch path with a stand-in card, stopping short of the launch."""
    card = mock.Mock()
    card.get_current_device.return_value = arch
    card.get_current_target.return_value = GPUTarget("cuda", arch, 32)
    triton.runtime.driver.set_active(card)
    run, compiled = triton.JITFunction.run, {}

    def warm_up(kernel, *arguments, grid, warmup, **options):
        start = time.perf_counter()
        result = run(kernel, *arguments, grid=grid, warmup=True, **options)
        compiled.setdefault(result.hash, (result, time.perf_counter() - start, options))

    with mock.patch.object(triton.JITFunction, "run", warm_up):
        for user in use(mics, bins):
            yield from ((user, *found) for found in compiled.values() if found)
            compiled = dict.fromkeys(compiled)


def resources(compiled):
    """Registers per thread, and bytes of stack, which is where spills go."""
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
        usage = subprocess.check_output(command, text=True)
    return map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mics", type=int, nargs="+", default=[2, 6, 16])
    parser.add_argument("--bins", type=int, default=257)
    parser.add_argument("--arch", type=int, nargs="+", default=[80, 89, 90])
    parser.add_argument("--traced", action="store_true")
    args = parser.parse_args()
    spills, use = 0, use_traced_kernels if args.traced else use_every_pass
    print("arch  mics  kernel           registers  spilled  shared  seconds  for")
    for mics, arch in product(args.mics, args.arch):
        for user, compiled, seconds, options in compile_kernels(use, mics, args.bins, arch):
            registers, stack = resources(compiled)
            spills += stack > MOST_SPILLED
            print(
                f"sm_{arch} {mics:4}  {compiled.name:16} {registers:9} {stack:8} "
                f"{compiled.metadata.shared:7} {seconds:8.1f}  {user if args.traced else options}",
                flush=True,
            )
    sys.exit("some kernels spill" if spills else 0)


if __name__ == "__main__":
    main()

"""What a process pays before it is warm: imports, compilation, and a new length."""

import json
import os
import subprocess
import sys
import tempfile
from typing import NamedTuple

CALLS = {
    "FrontEnd": "FrontEnd(FIVE())",
    "SpeechExtractor": "FrontEnd()",
    "OGIVE": "FrontEnd(OGIVE())",
    "NGIVA": "FrontEnd(NGIVA())",
    "AuxIVA": "FrontEnd(AuxIVA())",
    "StreamingFrontEnd": "StreamingFrontEnd()",
}

SCRIPT = """
import json, time, torch
times = [time.perf_counter()]
from torchbss import *
times.append(time.perf_counter())
module = {call}
for samples in (32000, 32000, 33333, 33333):
    wave = torch.randn(1, {mics}, samples, device="{device}", requires_grad={backward})
    y = module(wave)
    y = y[0] if isinstance(y, tuple) else y
    if {backward}:
        y.square().mean().backward()
    assert y.isfinite().all()
    times.append(time.perf_counter())
print(json.dumps([after - before for before, after in zip(times, times[1:])]))
"""


class Start(NamedTuple):
    """Seconds beyond a warm call. The first two include `import torchbss`, but not torch's."""

    job: str
    mics: int
    direction: str
    new_machine: float
    cached: float
    new_length: float


def measure(job, mics, backward, device):
    """In two fresh processes, which share a cache that starts empty."""
    script = SCRIPT.format(call=CALLS[job], mics=mics, device=device, backward=backward)
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"NUMBA_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
        runs = [
            json.loads(subprocess.check_output([sys.executable, "-c", script], env=environment))
            for _ in range(2)
        ]
    new, cached = (imports + first - warm for imports, first, warm, *_ in runs)
    longer = max(runs[0][3] - runs[0][4], 0)
    return Start(job, mics, "backward" if backward else "forward", new, cached, longer)

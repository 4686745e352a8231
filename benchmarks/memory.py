"""The most memory that tensors take during a call."""

import ctypes
import math
import os
import re
import sys
from itertools import accumulate
from pathlib import Path

import torch


def peak_bytes(function, device):
    """Beyond what was held before it."""
    if device.type == "cuda":
        with Peak(device) as peak:
            function()
        return peak.bytes
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        function()
    events = (event for event in profile.kineto_results.events() if event.name() == "[memory]")
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))


def capacity(device):
    """Bytes."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


class Peak:
    """Within `with`, the most bytes added: on a GPU by tensors, and on Linux by anything."""

    def __init__(self, device):
        self.device, self.bytes = device, math.nan

    def __enter__(self):
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
        elif sys.platform == "linux":
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")
        self._before = self._most()
        return self

    def __exit__(self, *_):
        self.bytes = self._most() - self._before

    def _most(self):
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        if sys.platform != "linux":
            return math.nan
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

"""How fast this machine can read memory and multiply."""

from functools import cache

import torch

from ..timing import seconds


def _best(function, device):
    return min(seconds(function, device) for _ in range(6))


@cache
def bandwidth(size, device):
    """Bytes a second in summing 2^size bytes again and again, from whichever cache they fit."""
    data = torch.ones(1 << size - 2, device=device)
    repeats = max((1 << 24) // data.nbytes, 1)
    return repeats * data.nbytes / _best(lambda: [data.sum() for _ in range(repeats)], device)


@cache
def arithmetic(device):
    """Single-precision operations a second in a large matrix product, by torch or NumPy."""
    matrix = torch.ones((1536, 1536) if device.type == "cpu" else (8192, 8192), device=device)
    choices = [matrix, matrix.numpy()] if matrix.is_cpu else [matrix]
    return 2 * len(matrix) ** 3 / min(_best(lambda m=m: m @ m, device) for m in choices)


def floor(read, working_set, operations, device):
    """The least seconds for so many bytes and operations, and which of the two sets it."""
    size = min(max(int(working_set).bit_length() - 1, 20), 29)
    return max(
        (read / bandwidth(size, device), "memory"), (operations / arithmetic(device), "arithmetic")
    )

"""The host's work in a call of a kernel, written out as Python.

On short inputs it takes longer than the kernel does, so it has no loops.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..memory import empty
from .nodes import Shape, length_rank
from .schedule import Stage

SEARCH = 8  # what looking for a rank costs, in passes over its axis
MOST_MICS = 20  # With more, torch multiplies their matrices faster than these loops do.

# The inputs and then the outputs; the kernel's whole and real numbers; each stage's steps for an
# item; the bytes of scratch space for an item; and the number of items.
type Call = tuple[Sequence[Tensor], tuple, tuple, tuple[int, ...], int, int]


class Field(NamedTuple):
    shape: Shape  # It starts with "batch".
    dtype: torch.dtype


def compiled(text: str) -> Callable[[Sequence[Tensor], Sequence[float]], Call | None]:
    scope: dict[str, Any] = {"torch": torch, "empty": empty, "inf": math.inf}
    exec(text, scope)
    return scope["bind"]


def source(
    inputs: Sequence[Field],
    outputs: Sequence[Field],
    numbers: int,
    stages: Sequence[Stage],
    scratch: str,
    texts: Sequence[Sequence[str]],
    on_gpu: bool,
) -> str:
    """Of a function that makes the outputs. It gives None for tensors that do not fit."""
    fields, count = [*inputs, *outputs], len(inputs)
    loops = dict.fromkeys(size for stage in stages for size in stage.sizes)
    entries = dict.fromkeys(" * ".join(stage.sizes) for stage in stages if stage.sizes)
    limits = *(f"{size} < 1" for size in loops), *(f"{total} >> 31" for total in entries)
    limits += (f"mic > {MOST_MICS}",) * any(map(_multiplies_matrices, stages))
    lines = [
        f"{_row(f't{k}' for k in range(count))} = tensors",
        f"{_row(f'number{k}' for k in range(numbers))} = numbers",
        *_checks(inputs),
        f"if {' or '.join(['batch < 1', *limits])}: return None",
        *(f"t{k} = {_new(field, on_gpu)}" for k, field in enumerate(outputs, count)),
        *(
            f"{_row(f'stride{k}_{axis}' for axis in range(len(field.shape)))} = t{k}.stride()"
            for k, field in enumerate(fields)
        ),
        *(f"stride{k}_0 *= size{k}_0 > 1" for k in range(count)),
        f"scratch = {scratch}",
    ]
    rows = (f"t{k}" for k in range(len(fields))), *texts, map(_work, stages)
    lines.append(f"return {', '.join(map(_row, rows))}, scratch, batch")
    return "def bind(tensors, numbers):" + "".join(f"\n    {line}" for line in lines)


def _multiplies_matrices(stage: Stage) -> bool:
    short = [size for size in stage.sizes if not length_rank(size)]
    return len(short) > 2 and stage.reduced is not None and stage.sizes[stage.reduced] == "mic"


def _row(texts: Any) -> str:
    return "(" + "".join(f"{text}, " for text in texts) + ")"


def _checks(inputs: Sequence[Field]) -> Iterator[str]:
    """They also give each axis's name its size."""
    seen: set[str] = set()
    yield "device = t0.device"
    for k, (shape, dtype) in enumerate(inputs):
        wrong = [f"t{k}.dtype is not {dtype}", f"t{k}.ndim != {len(shape)}"]
        wrong += [f"t{k}.device != device"] * (k > 0) + [f"t{k}.is_conj()"] * dtype.is_complex
        yield f"if {' or '.join([*wrong, f't{k}.is_neg()'])}: return None"
        sizes, wrong = [f"size{k}_{axis}" for axis in range(len(shape))], ["False"]
        for axis, name in enumerate(shape[1:], 1):
            if name.isidentifier() and name not in seen:
                sizes[axis] = name
                seen.add(name)
                wrong.append(f"{name} < 2")
            else:
                wrong.append(f"{sizes[axis]} != {name}")
        yield f"{_row(sizes)} = t{k}.shape"
        yield f"if {' or '.join(wrong)}: return None"
    batches = [f"size{k}_0" for k in range(len(inputs))]
    yield f"batch = max({', '.join(batches)}, 0)"
    yield f"if {' or '.join(f'1 != {size} != batch' for size in batches)}: return None"


def _new(field: Field, on_gpu: bool) -> str:
    """An output lies in memory as the passes over the data read it.

    So bins are innermost in what also has frames, and on a GPU in filters. Frames are outermost
    in a weight for all bins, and blocks of frames lie outside their frames.
    """
    (shape, dtype), ranks = field, [length_rank(size) for size in field.shape]
    if shape[:2] == ("batch", "1") and shape[3:] == ("frame",):
        return f"empty({_row(shape)}, {dtype}, device, (0, 3, 2, 1))"
    if sum(map(bool, ranks)) > 1 or (on_gpu and "freq" in shape and dtype == torch.cfloat):
        keys = [
            (rank == max(ranks), size != "block", not rank)
            for size, rank in zip(shape, ranks, strict=True)
        ]
        order = sorted(range(1, len(shape)), key=keys.__getitem__)
        return f"empty({_row(shape)}, {dtype}, device, {(0, *order)})"
    return f"torch.empty({', '.join(shape)}, dtype={dtype}, device=device)"


def _work(stage: Stage) -> str:
    search = [str(SEARCH), stage.searched] if stage.searched else []
    return " * ".join([str(len(stage.steps)), *stage.sizes, *search])

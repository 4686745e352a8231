"""The PTX of `ops.scan.ptx` in NumPy, for Triton's interpreter, which has no inline assembly."""

import re
from functools import cache
from types import SimpleNamespace

import numpy as np
from triton._C.libtriton import interpreter as memory
from triton.runtime.interpreter import TensorHandle

INSTRUCTIONS = {
    "mov.f32": lambda a: a,
    "mov.b64": lambda a: a,
    "neg.f32": np.negative,
    "add.f32": np.add,
    "mul.f32": np.multiply,
    "fma.rn.f32": lambda a, b, c: (np.float64(a) * b + c).astype(np.float32),
    "rcp.approx.f32": np.reciprocal,
    "rsqrt.approx.f32": lambda a: 1 / np.sqrt(a),
    "ex2.approx.f32": np.exp2,
    "lg2.approx.f32": np.log2,
    "set.gt.f32.f32": lambda a, b: np.float32(a > b),
    "setp.ne.b32": np.not_equal,
    "setp.neu.f32": np.not_equal,
    "selp.f32": lambda a, b, chosen: np.where(chosen, a, b),
}


@cache
def parsed(code):
    """Its lines as words, and the values of the numbers among them."""
    lines = [re.findall(r"[^\s,\[\]]+", line) for line in code.strip("{}").split(";")]
    numbers = {
        word: np.uint32(int(word[2:], 16)).view(np.float32) for word in re.findall(r"0f\w{8}", code)
    }
    skipped = ".reg", "prefetch.global.L2"
    return [line for line in lines if line and line[0] not in skipped], numbers | {"0": 0}


def run(code, kinds, operands, types, *_):
    (lines, numbers), shape = parsed(code), operands[0].data.shape
    assert len(kinds.split(",")) == len(types) + len(operands)
    held = numbers | {f"${k}": x.data for k, x in enumerate(operands, len(types))}
    zeros = np.zeros(shape, np.float32)

    def address(word):
        base, offset = word.split("+")
        return (held[base] + int(offset)).astype(np.uint64)

    with np.errstate(all="ignore"):
        for name, *words in lines:
            if name == "ld.global.f32":
                held[words[0]] = memory.load(address(words[1]), zeros == 0, zeros, zeros.dtype)
            elif name.startswith("@"):
                assert words[0] == "st.global.f32"
                values = np.broadcast_to(held[words[2]], shape).copy()
                memory.store(address(words[1]), values, held[name[1:]])
            else:
                held[words[0]] = INSTRUCTIONS[name](*(held[word] for word in words[1:]))

    def result(k):
        return TensorHandle(np.broadcast_to(held.get(f"${k}", zeros), shape), types[k].scalar)

    return SimpleNamespace(get_result=result)

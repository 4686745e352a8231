"""One frame of a `Program` as PTX, in a block for each sweep.

Triton would take minutes over so many operations, and a large step has far more values than a
thread has registers. What the compiler spills, the driver reserves for every thread that the card
can hold. So values wait in a buffer of our own instead: when too many are held, the one that is
needed last leaves (Belady's rule). The state stays in memory between frames.
"""

import math
import struct
from collections import defaultdict
from collections.abc import Iterator
from ctypes import c_float
from typing import NamedTuple

from .graph import Value
from .program import Program

HELD = 160  # values in registers, not counting loads that are under way
EARLY = 48  # instructions by which a load comes before its use

BUFFERS = "state", "input", "output", "scratch"

OPERATIONS = {
    "add": "add.f32 {y}, {0}, {1}",
    "multiply": "mul.f32 {y}, {0}, {1}",
    "multiply_add": "fma.rn.f32 {y}, {0}, {1}, {2}",
    "reciprocal": "rcp.approx.f32 {y}, {0}",
    "rsqrt": "rsqrt.approx.f32 {y}, {0}",
    "exp": "mul.f32 {y}, {0}, 0f3FB8AA3B; ex2.approx.f32 {y}, {y}",  # log₂ e
    "log": "lg2.approx.f32 {y}, {0}; mul.f32 {y}, {y}, 0f3F317218",  # ln 2
    "greater": "set.gt.f32.f32 {y}, {0}, {1}",
    "where": "setp.neu.f32 chosen, {0}, 0f00000000; selp.f32 {y}, {1}, {2}, chosen",
}

type Place = tuple[str, int]  # a buffer and a slot


class Block(NamedTuple):
    """Its results are the terms of its sums and then the values that it hands on; or else one that
    it does not set. Its operands are the addresses of the `BUFFERS`, whether the thread has a bin
    of its own, and the results of the block before, with sums in the place of their terms.
    """

    code: str
    given: int  # such results
    results: int


class Step(NamedTuple):
    """One of the `OPERATIONS`; the name of a buffer to write to; or "sums", which ends a block."""

    kind: str
    operands: tuple[Value, ...] = ()
    result: Value = 0
    slot: int = 0


class Frame:
    """For rows of so many floats in the scratch space, and in the other buffers.

    Attributes:
        blocks: One for each sweep.
        scratch: The slots of scratch space that they need.
    """

    def __init__(self, program: Program, scratch_row: int, row: int) -> None:
        self.program, steps = program, [*_steps(program)]
        self.rows = dict.fromkeys(BUFFERS, row) | {"scratch": scratch_row}
        self.uses = defaultdict[Value, list[int]](list)  # the latest first
        for time, step in reversed([*enumerate(steps)]):
            for value in step.operands:
                self.uses[abs(value)].append(time)
        self.homes: dict[Value, Place] = {
            index: (kind, int(slot))
            for index, (kind, _, slot) in enumerate(program.graph.nodes)
            if kind in BUFFERS
        }
        self.old_state = {
            slot: index for index, (kind, slot) in self.homes.items() if kind == "state"
        }
        self.held: dict[Value, str] = {}
        self.lines: list[tuple[float, str]] = []  # each with its place in the block
        self.written: dict[Place, int] = {}
        self.blocks, self.free = list[Block](), list[int]()
        self.scratch = self.registers = self.given = 0
        for step in steps:
            self._take(step)

    def _take(self, step: Step) -> None:
        operands = [*map(self._operand, step.operands)]
        for index in map(abs, step.operands):
            self._used(index)
        if step.kind == "sums":
            self._end_block(operands)
        elif step.kind in BUFFERS:
            self._write((step.kind, step.slot), step.operands[0], operands[0])
        else:
            self.held[step.result] = self._register()
            self._emit(OPERATIONS[step.kind].format(*operands, y=self.held[step.result]))
        while len(self.held) > HELD:
            self._evict(max(self.held, key=lambda index: self.uses[index][-1]))

    def _operand(self, value: Value) -> str:
        kind, _, number = self.program.graph.nodes[index := abs(value)]
        if kind == "constant":
            single = c_float(math.copysign(number, value)).value  # infinite if it is too large
            return "0f" + struct.pack(">f", single).hex().upper()
        if index not in self.held:
            place, self.held[index] = self.homes[index], self._register()
            time = max(len(self.lines) - EARLY, self.written.get(place, -1)) + 0.5
            self.lines.append((time, f"ld.global.f32 {self.held[index]}, {self._address(place)}"))
        if value > 0:
            return self.held[index]
        self._emit(f"neg.f32 {(negative := self._register())}, {self.held[index]}")
        return negative

    def _used(self, index: Value) -> None:
        self.uses[index].pop()
        if not self.uses[index]:
            self.held.pop(index, None)
            if (home := self.homes.pop(index, None)) and home[0] == "scratch":
                self.free.append(home[1])

    def _write(self, place: Place, value: Value, operand: str) -> None:
        old = self.old_state.get(place[1], 0)
        if place[0] == "state" and self.uses[old] and self.homes.get(old) == place:
            self._operand(old)
            del self.homes[old]
        self._store(place, operand)
        if value in self.held:
            self.homes.setdefault(value, place)

    def _evict(self, index: Value) -> None:
        register = self.held.pop(index)
        if index not in self.homes:
            if not self.free:
                self.free, self.scratch = [self.scratch], self.scratch + 1
            self.homes[index] = "scratch", self.free.pop()
            self._store(self.homes[index], register)

    def _store(self, place: Place, operand: str) -> None:
        self.written[place] = len(self.lines)
        self._emit(f"@inside st.global.f32 {self._address(place)}, {operand}")

    def _end_block(self, terms: list[str]) -> None:
        """The next block finds what it is given in its first registers."""
        results = [*terms, *self.held.values()]
        first = max(len(results), 1)
        head = [f".reg .f32 v<{self.registers + 1}>", ".reg .pred inside, chosen"]
        head.append(f".reg .b64 {', '.join(BUFFERS)}")
        head += (f"mov.b64 {name}, ${k}" for k, name in enumerate(BUFFERS, first))
        head.append(f"setp.ne.b32 inside, ${(first := first + len(BUFFERS))}, 0")
        head += (f"mov.f32 v{k}, ${first + k}" for k in range(1, self.given + 1))
        if not self.blocks:
            following = self.program.inputs * (-1 if self.program.backwards else 1)
            places = (("input", following + slot) for slot in range(self.program.inputs))
            head += (f"prefetch.global.L2 {self._address(place)}" for place in places)
        body = (text for _, text in sorted(self.lines, key=lambda line: line[0]))
        tail = (f"mov.f32 ${k}, {value}" for k, value in enumerate(results))
        values = [*self.program.sweeps[len(self.blocks)].pools, *self.held]
        code = "{\n" + ";\n".join([*head, *body, *tail]) + ";\n}"
        self.blocks.append(Block(code, self.given, len(results)))
        self.lines, self.written, self.registers, self.given = [], {}, 0, len(values)
        self.held = {index: self._register() for index in values}

    def _address(self, place: Place) -> str:
        buffer, slot = place
        return f"[{buffer}+{4 * slot * self.rows[buffer]}]"

    def _register(self) -> str:
        self.registers += 1
        return f"v{self.registers}"

    def _emit(self, text: str) -> None:
        self.lines.append((len(self.lines), text))


def _steps(program: Program) -> Iterator[Step]:
    """Results are written once they are known, and a product joins the one sum that uses it."""
    nodes, targets = program.graph.nodes, defaultdict[Value, list[Step]](list)
    results = {"output": dict(enumerate(program.outputs)), "state": program.changed}
    for buffer, values in results.items():
        for slot, value in values.items():
            targets[abs(value)].append(Step(buffer, (value,), slot=slot))
    steps = {i: Step(*nodes[i][:2], i) for i in program.order if nodes[i][0] in OPERATIONS}
    for index, product, rest in program.multiply_adds():
        x, y = steps.pop(abs(product)).operands
        steps[index] = Step("multiply_add", (x if product > 0 else -x, y, rest), index)
    for own, pools in program.sweeps:
        for index in own:
            if index in steps:
                yield steps[index]
            yield from targets[index]
        yield Step("sums", tuple(nodes[index][1][0] for index in pools))
        yield from (step for index in pools for step in targets[index])

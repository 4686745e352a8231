"""What a kernel does for one frame, and in which order."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from .graph import Graph, Value


class Sweep(NamedTuple):
    """One pass over the bins."""

    nodes: list[Value]  # what it computes, operands first
    pools: list[Value]  # the sums over bins that are known after it


@dataclass(frozen=True, eq=False)
class Program:
    """Reads the slots of a state and of a frame's input; writes the state and an output."""

    graph: Graph
    bins: int
    inputs: int
    state: list[Value]
    outputs: list[Value]
    shared: list[Value]  # the arguments that are the same in every bin
    backwards: bool = False  # whether the frames are taken last first

    @cached_property
    def recording(self) -> "Program":
        """Takes each frame's input and its output's gradient, and puts the state before them."""
        inputs = self.inputs + len(self.outputs)
        seen = self.graph.arguments("state", len(self.state)) + self.graph.arguments(
            "input", inputs
        )
        return replace(self, inputs=inputs, outputs=seen)

    @cached_property
    def adjoint(self) -> "Program":
        """From the output of `recording` to the input's gradient. Its state is the state's."""
        slots, old, graph = len(self.state), self.graph, Graph()
        recorded = graph.arguments("input", len(self.recording.outputs))
        new = [0] * len(old.nodes)

        def moved(value: Value) -> Value:
            return new[value] if value >= 0 else -new[-value]

        for index in sorted(self.order):
            kind, operands, detail = old.nodes[index]
            if kind in ("state", "input"):
                new[index] = recorded[int(detail) + slots * (kind == "input")]
            elif index:
                new[index] = graph.node(kind, *map(moved, operands), detail=detail)
        causes, given = recorded[: slots + self.inputs], recorded[slots + self.inputs :]
        after = [moved(self.changed[k]) if k in self.changed else causes[k] for k in range(slots)]
        results = [*after, *map(moved, self.outputs)]
        seeds = zip(results, graph.arguments("state", slots) + given, strict=True)
        found, shared = graph.gradients(seeds, causes), [*map(moved, self.shared)]
        return Program(graph, self.bins, len(recorded), found[:slots], found[slots:], shared, True)

    @cached_property
    def changed(self) -> dict[int, Value]:
        """The new value of each slot of the state that gets one."""
        before = self.graph.arguments("state", len(self.state))
        return {slot: value for slot, value in enumerate(self.state) if value != before[slot]}

    @cached_property
    def size(self) -> int:
        return sum(len(sweep.nodes) for sweep in self.sweeps)

    @cached_property
    def pools(self) -> dict[Value, int]:
        """The sums over bins, each with its number."""
        return {p: k for k, p in enumerate(p for sweep in self.sweeps for p in sweep.pools)}

    @cached_property
    def order(self) -> list[Value]:
        """Every node that is needed, operands first."""
        return [index for sweep in self.sweeps for part in sweep for index in part]

    @cached_property
    def uses(self) -> Counter[Value]:
        """How often each node is an operand or a result."""
        operands = (value for index in self.order for value in self.graph.operands(index))
        return Counter(map(abs, [*operands, *self.changed.values(), *self.outputs]))

    def multiply_adds(self) -> Iterator[tuple[Value, Value, Value]]:
        """Each sum with a product that nothing else uses: that sum, the product and the rest."""
        nodes = self.graph.nodes
        for index in (index for index in self.order if nodes[index][0] == "add"):
            a, b = nodes[index][1]
            for product, rest in ((b, a), (a, b)):
                if nodes[abs(product)][0] == "multiply" and self.uses[abs(product)] == 1:
                    yield index, product, rest
                    break

    @cached_property
    def sweeps(self) -> list[Sweep]:
        """A sweep for each round of sums over bins, and a last one for the results.

        Each node is in the first sweep that needs it.
        """
        nodes, depth = self.graph.nodes, [0] * len(self.graph.nodes)
        results = sorted(map(abs, [*self.changed.values(), *self.outputs]))
        rounds: dict[int, list[Value]] = {}
        for index in self._needed(results, set()):
            kind, operands, _ = nodes[index]
            depth[index] = max((depth[abs(v)] for v in operands), default=0) + (kind == "pool")
            if kind == "pool":
                rounds.setdefault(depth[index], []).append(index)
        sweeps: list[Sweep] = []
        done: set[Value] = set()
        for _, pools in sorted(rounds.items()):
            sweeps.append(
                Sweep(self._needed((self.graph.operands(p)[0] for p in pools), done), pools)
            )
            done.update(pools)
        return [*sweeps, Sweep(self._needed(results, done), [])]

    def _needed(self, results: Iterable[Value], done: set[Value]) -> list[Value]:
        """What the results need beyond `done`, depth first, so that few values wait for a use."""
        order, stack, nodes = [], [*results][::-1], self.graph.nodes
        while stack:
            index = stack.pop()
            if index < 0:  # Its operands are done.
                order.append(~index)
            elif index not in done:
                done.add(index)
                stack.append(~index)
                stack += map(abs, nodes[index][1][::-1])
        return order

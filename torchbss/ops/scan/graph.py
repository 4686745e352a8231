"""Straight-line arithmetic on real numbers, and its derivative.

A number has one value per frequency bin. A `Value` is the index of the node that computes it,
negated for the negative of that node, and 0 is zero. Equal expressions share one node.
"""

from collections.abc import Iterable, Iterator, Sequence

Value = int
# Its kind, its operands, and a constant's value or the slot that an argument is read from.
Node = tuple[str, tuple[Value, ...], float]


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Node] = [("constant", (), 0)]
        self._known: dict[Node, Value] = {}
        self.one = self.constant(1)

    def node(self, kind: str, *operands: Value, detail: float = 0) -> Value:
        node, count = (kind, operands, detail), len(self.nodes)
        if (index := self._known.setdefault(node, count)) == count:
            self.nodes.append(node)
        return index

    def operands(self, index: Value) -> tuple[Value, ...]:
        return self.nodes[index][1]

    def arguments(self, kind: str, count: int, first: int = 0) -> list[Value]:
        """Values that are read from consecutive slots of the "state" or the "input"."""
        return [self.node(kind, detail=slot) for slot in range(first, first + count)]

    def uniform(self, given: Iterable[Value]) -> set[Value]:
        """The nodes that are the same in every bin, if the given arguments are."""
        found = {*given}
        for index, (kind, operands, _) in enumerate(self.nodes):
            if kind in ("constant", "pool") or (operands and found.issuperset(map(abs, operands))):
                found.add(index)
        return found

    def constant(self, number: float) -> Value:
        return _sign(number) * self.node("constant", detail=abs(number)) if number else 0

    def add(self, a: Value, b: Value) -> Value:
        if abs(a) > abs(b):
            a, b = b, a
        if a == 0 or a == -b:
            return b if a == 0 else 0
        return self.node("add", a, b) if a > 0 else -self.node("add", -a, -b)

    def multiply(self, a: Value, b: Value) -> Value:
        negative, a, b = a * b < 0, abs(a), abs(b)
        if a > b:
            a, b = b, a
        product = self.node("multiply", a, b) if a > self.one else a * b
        return -product if negative else product

    def where(self, condition: Value, a: Value, b: Value) -> Value:
        """a if the condition, which is zero or one, holds, else b."""
        if a == b or condition in (0, self.one):
            return a if condition else b
        return self.node("where", condition, a, b)

    def pool(self, a: Value) -> Value:
        """The sum over bins, in every bin."""
        return _sign(a) * self.node("pool", abs(a)) if a else 0

    def gradients(self, seeds: Iterable[tuple[Value, Value]], of: Sequence[Value]) -> list[Value]:
        """Reverse-mode differentiation. A seed is a result with the gradient that it receives."""
        totals: dict[Value, Value] = {}

        def receive(shares: Iterable[tuple[Value, Value]]) -> None:
            for value, share in shares:
                totals[abs(value)] = self.add(totals.get(abs(value), 0), _sign(value) * share)

        receive(seeds)
        for value in range(max(totals), 0, -1):
            if totals.get(value):
                shares = self._derive(value, totals[value])
                receive(zip(self.operands(value), shares, strict=False))
        return [totals.get(value, 0) for value in of]

    def _derive(self, y: Value, dy: Value) -> Iterator[Value]:
        """Each operand's share of the gradient dy of node y."""
        times = self.multiply
        match self.nodes[y][:2]:
            case "add", _:
                yield from (dy, dy)
            case "multiply", (a, b):
                yield from (times(dy, b), times(dy, a))
            case "where", (condition, _, _):
                yield from (0, self.where(condition, dy, 0), self.where(condition, 0, dy))
            case "pool", _:
                yield self.pool(dy)
            case "reciprocal", _:
                yield -times(times(dy, y), y)
            case "rsqrt", _:
                yield times(times(times(dy, y), y), times(y, self.constant(-0.5)))
            case "exp", _:
                yield times(dy, y)
            case "log", (a,):
                yield times(dy, self.node("reciprocal", a))


def _sign(number: float) -> int:
    return (number > 0) - (number < 0)

"""The graph's intermediate representation: typed values, and the nodes between them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from graphlib import TopologicalSorter
from typing import Self

from ringlet.graph.ops.base import BatchShape, Layout, Op, Type, Work
from ringlet.graph.ops.lora import LoraScale
from ringlet.graph.ops.state import StateSpec
from ringlet.graph.ops.view import Columns

# The least bytes in which a kernel can move one element. An op's own `work` counts the routes.
ELEMENT_BYTES = dict.fromkeys(Layout, 2) | {Layout.DENSE: 4, Layout.ROUTES: 0}


@dataclass(frozen=True, eq=False)
class Value:
    type: Type

    @property
    def width(self) -> int:
        return self.type.width


@dataclass(eq=False)
class Node:
    op: Op
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]

    @classmethod
    def of(cls, op: Op, *inputs: Value) -> Self:
        """Apply `op` to `inputs`, with new values for its outputs."""
        return cls(op, inputs, tuple(map(Value, op.infer(*(value.type for value in inputs)))))

    @property
    def is_view(self) -> bool:
        """Whether the node only names memory that something else has written, and so launches nothing."""
        return isinstance(self.op, Columns | LoraScale)

    def work(self, batch: BatchShape) -> Work:
        row_bytes = sum(ELEMENT_BYTES[v.type.layout] * v.width for v in self.inputs + self.outputs)
        own = self.op.work(batch)
        return own._replace(nbytes=own.nbytes + batch.rows * row_bytes)

    def __str__(self) -> str:
        return self.op.describe(len(self.inputs))


class Graph:
    def __init__(self, inputs: Sequence[Value], nodes: Iterable[Node], outputs: Sequence[Value]) -> None:
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        self.producer: dict[Value, Node] = {}
        self.readers: defaultdict[Value, list[Node]] = defaultdict(list)
        self._nodes: dict[Node, None] = {}
        self._order: list[Node] | None = None
        for node in nodes:
            self._add(node)

    def __contains__(self, node: Node) -> bool:
        return node in self._nodes

    def read_only_by(self, value: Value, node: Node) -> bool:
        return self.readers[value] == [node] and value not in self.outputs

    def replace(self, old: Iterable[Node], new: Iterable[Node]) -> None:
        """Swap nodes. The new must produce every value of the old that is still read, with the same type."""
        self._order = None
        for node in old:
            del self._nodes[node]
            for value in node.outputs:
                del self.producer[value]
            for value in node.inputs:
                self.readers[value].remove(node)
        for node in new:
            node.op.expect([v.type for v in node.outputs], *node.op.infer(*(v.type for v in node.inputs)))
            self._add(node)

    def _add(self, node: Node) -> None:
        self._nodes[node] = None
        self.producer.update(dict.fromkeys(node.outputs, node))
        for value in node.inputs:
            self.readers[value].append(node)

    def schedule(self) -> list[Node]:
        """Order the nodes. Narrow ones run first among those ready, while wide ones prefetch weights."""
        if self._order is None:
            self._order = self._sorted()
        return list(self._order)

    def _sorted(self) -> list[Node]:
        needs = {n: [self.producer[v] for v in n.inputs if v not in self.inputs] for n in self._nodes}
        sorter, order = TopologicalSorter(needs), list[Node]()
        sorter.prepare()
        while ready := sorter.get_ready():
            order += sorted(ready, key=lambda node: [value.width for value in node.outputs[:1]])
            sorter.done(*ready)
        return order

    def independent_runs(self) -> list[list[Node]]:
        """Cut the schedule into runs in which no node reads another's output. Views are left out."""
        runs: list[list[Node]] = [[]]
        fresh: set[Value] = set()
        for node in self.schedule():
            if node.is_view:
                fresh.update(() if fresh.isdisjoint(node.inputs) else node.outputs)
                continue
            if not fresh.isdisjoint(node.inputs):
                runs.append([])
                fresh.clear()
            runs[-1].append(node)
            fresh.update(node.outputs)
        return runs

    def then(self, later: "Graph") -> "Graph":
        """Feed these outputs to `later`. The result shares both graphs' ops, and so their weights."""
        joined = dict(zip(later.inputs, self.outputs, strict=True))
        moved = (replace(n, inputs=tuple(joined.get(v, v) for v in n.inputs)) for n in later.schedule())
        return Graph(self.inputs, [*self.schedule(), *moved], later.outputs)

    def with_outputs(self, outputs: Sequence[Value]) -> "Graph":
        return Graph(self.inputs, self.schedule(), outputs)

    def up_to(self, last: Node) -> "Graph":
        """Return the subgraph that `last` depends on."""
        needed = {last}
        for node in reversed(nodes := self.schedule()):
            if node in needed:
                needed.update(self.producer[value] for value in node.inputs if value not in self.inputs)
        return Graph(self.inputs, [node for node in nodes if node in needed], last.outputs)

    def ops(self) -> list[Op]:
        """Return the ops that launch kernels, in order."""
        return [node.op for node in self.schedule() if not node.is_view]

    def states(self) -> dict[str, StateSpec]:
        """Return the states of all ops, by name. Ops that share a name must agree on its shape."""
        states: dict[str, StateSpec] = {}
        for state in filter(None, (op.state() for op in self.ops())):
            if states.setdefault(state.name, state) != state:
                raise TypeError(f"Two ops disagree about the state {state.name!r}")
        return states

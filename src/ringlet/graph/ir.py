"""Values and the nodes between them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from graphlib import TopologicalSorter

from ringlet.ops.op import Op


@dataclass(frozen=True, eq=False)
class Value:
    """fp32 `[rows, width]`. The rows are a step's tokens, or those of them that need logits."""

    width: int


@dataclass(frozen=True)
class Columns:
    """Not an op: its output is a view of its input, from this column on."""

    start: int


@dataclass(frozen=True, eq=False)
class Node:
    op: Op | Columns
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]


class Graph:
    def __init__(self, inputs: Sequence[Value], nodes: Iterable[Node], outputs: Sequence[Value]) -> None:
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        self.producer: dict[Value, Node] = {}
        self.readers: defaultdict[Value, list[Node]] = defaultdict(list)
        self.replace((), nodes)

    def __contains__(self, node: Node) -> bool:
        return self.producer.get(node.outputs[0]) is node

    def read_only_by(self, value: Value, node: Node) -> bool:
        return self.readers[value] == [node] and value not in self.outputs

    def replace(self, old: Iterable[Node], new: Iterable[Node]) -> None:
        """The new nodes must produce every value of the old ones that is still read."""
        for node in old:
            for value in node.outputs:
                del self.producer[value]
            for value in node.inputs:
                self.readers[value].remove(node)
        for node in new:
            self.producer.update(dict.fromkeys(node.outputs, node))
            for value in node.inputs:
                self.readers[value].append(node)

    def schedule(self) -> list[Node]:
        """Of nodes that are ready together the narrow go first, while the wide ones fetch their weights."""
        needs = {
            node: [self.producer[v] for v in node.inputs if v not in self.inputs]
            for node in self.producer.values()
        }
        sorter, order = TopologicalSorter(needs), list[Node]()
        sorter.prepare()
        while ready := sorter.get_ready():
            order += sorted(ready, key=lambda node: node.outputs[0].width)
            sorter.done(*ready)
        return order

    def then(self, later: "Graph") -> "Graph":
        """`later` reads these outputs. Both lend their ops, so the weights and caches are the same."""
        joined = dict(zip(later.inputs, self.outputs, strict=True))
        moved = (replace(n, inputs=tuple(joined.get(v, v) for v in n.inputs)) for n in later.schedule())
        return Graph(self.inputs, [*self.schedule(), *moved], later.outputs)

    def giving(self, outputs: Sequence[Value]) -> "Graph":
        return Graph(self.inputs, self.schedule(), outputs)

    def as_far_as(self, last: Node) -> "Graph":
        needed = {last}
        for node in reversed(nodes := self.schedule()):
            if node in needed:
                needed.update(self.producer[value] for value in node.inputs if value not in self.inputs)
        return Graph(self.inputs, [node for node in nodes if node in needed], last.outputs)

    def ops(self) -> list[Op]:
        return [node.op for node in self.schedule() if isinstance(node.op, Op)]

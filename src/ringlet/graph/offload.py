"""Cuts routed experts out of a traced graph, so that the CPU can hold their weights."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from ringlet.graph.ir import Graph, Node, Value
from ringlet.graph.ops.base import Op, Type
from ringlet.graph.ops.elementwise import Elementwise
from ringlet.graph.ops.moe import MoeDown


@dataclass(frozen=True, eq=False)
class Offload(Op):
    """Runs `graph`, which keeps no state, on the host in the middle of another device's step."""

    graph: Graph

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        self.expect(inputs, *(value.type for value in self.graph.inputs))
        return tuple(value.type for value in self.graph.outputs)

    def describe(self, inputs: int) -> str:
        return "experts, offloaded to the CPU"


def offload_experts(graph: Graph, count: int, optimize: Callable[[Graph], Graph]) -> Graph:
    """Offload the first `count` MoE layers of an unfused graph. Routers' matrices and shared experts stay."""
    for down in [node for node in graph.schedule() if isinstance(node.op, MoeDown)][:count]:
        routes = down.inputs[1]
        gate_ups = [node for node in graph.readers[routes] if node is not down]
        moved = list(dict.fromkeys([graph.producer[routes], *_onward(graph, gate_ups, down)]))
        # Each device rounds its own operands, so these are copied: other nodes here may read them too.
        epilogues = [each for node in gate_ups for each in _epilogues_before(graph, node.inputs[0])]
        nodes = list(dict.fromkeys(epilogues + moved))
        made = {value for node in nodes for value in node.outputs}
        inputs = tuple(dict.fromkeys(value for node in nodes for value in node.inputs if value not in made))
        offload = Offload(optimize(Graph(inputs, nodes, down.outputs)))
        graph.replace(moved, [Node(offload, inputs, down.outputs)])
        for node in epilogues:
            if node in graph and not graph.readers[node.outputs[0]]:
                graph.replace([node], [])
    return graph


def _onward(graph: Graph, nodes: Iterable[Node], last: Node) -> Iterator[Node]:
    for node in nodes:
        yield node
        if node is not last:
            yield from _onward(graph, graph.readers[node.outputs[0]], last)


def _epilogues_before(graph: Graph, value: Value) -> Iterator[Node]:
    """Yield the chain of nodes that only rotate or round on the way to `value`, the nearest first."""
    node = graph.producer.get(value)
    if node and isinstance(node.op, Elementwise) and node.op == Elementwise(epilogue=node.op.epilogue):
        yield node
        yield from _epilogues_before(graph, node.inputs[0])

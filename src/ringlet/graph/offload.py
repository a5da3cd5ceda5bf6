"""Cuts routed experts out of a traced graph, so that another device can hold their weights."""

from collections.abc import Iterable, Iterator

from ringlet.graph.errand import Away
from ringlet.graph.ir import Graph, Node, Value
from ringlet.graph.rules import fuse
from ringlet.ops.elementwise import Elementwise
from ringlet.ops.experts import FanIn


def send_experts_away(graph: Graph, count: int, rules: Iterable[str]) -> Graph:
    """Those of the first `count` mixtures, before any fusion. Routers' matrices and shared experts stay."""
    for fan_in in [node for node in graph.schedule() if isinstance(node.op, FanIn)][:count]:
        routes = fan_in.inputs[1]
        fan_outs = [node for node in graph.readers[routes] if node is not fan_in]
        moved = list(dict.fromkeys([graph.producer[routes], *_onward(graph, fan_outs, fan_in)]))
        # Each device rounds its own operands, and others here may read the same sinks.
        sinks = [sink for node in fan_outs for sink in _sinks_before(graph, node.inputs[0])]
        nodes = list(dict.fromkeys(sinks + moved))
        made = {value for node in nodes for value in node.outputs}
        inputs = tuple(dict.fromkeys(value for node in nodes for value in node.inputs if value not in made))
        away = Away(fuse(Graph(inputs, nodes, fan_in.outputs), rules))
        graph.replace(moved, [Node(away, inputs, fan_in.outputs)])
        for sink in sinks:
            if sink in graph and not graph.readers[sink.outputs[0]]:
                graph.replace([sink], [])
    return graph


def _onward(graph: Graph, nodes: Iterable[Node], last: Node) -> Iterator[Node]:
    for node in nodes:
        yield node
        if node is not last:
            yield from _onward(graph, graph.readers[node.outputs[0]], last)


def _sinks_before(graph: Graph, value: Value) -> Iterator[Node]:
    """The nearest first."""
    node = graph.producer.get(value)
    if node and isinstance(node.op, Elementwise) and node.op == Elementwise(sink=node.op.sink):
        yield node
        yield from _sinks_before(graph, node.inputs[0])

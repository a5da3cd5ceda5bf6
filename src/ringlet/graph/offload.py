"""Cuts routed experts out of a traced graph, so that the host can hold their weights."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from ringlet.graph.ir import Graph, Node, Value
from ringlet.graph.ops.base import Op, Type
from ringlet.graph.ops.elementwise import Elementwise
from ringlet.graph.ops.expert_cache import CachedRoute, ExpertCache
from ringlet.graph.ops.moe import MoeDown, MoeMatmul, TopKRoute
from ringlet.weights import ExpertWeights

Optimize = Callable[[Graph], Graph]


@dataclass(frozen=True, eq=False)
class Offload(Op):
    """Starts `graph`, which keeps no state, on the host. Only a `Join` may read the output.

    `on_device` does the work of both ops, and takes the inputs of this one and then the `Join`'s later ones.
    """

    graph: Graph
    on_device: Graph

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        self.expect(inputs, *(value.type for value in self.graph.inputs))
        return tuple(value.type for value in self.graph.outputs)

    def describe(self, inputs: int) -> str:
        return "experts, offloaded to the CPU"


@dataclass(frozen=True)
class Join(Op):
    """Awaits an `Offload`'s output, and adds a shared expert's as `MoeDown` does."""

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        out = inputs[0].dense()
        self.expect(inputs, out, *[out.dense(1)] * (len(inputs) > 2), *[out] * (len(inputs) > 1))
        return (out,)

    def describe(self, inputs: int) -> str:
        return f"await the CPU's experts{' + shared' * (inputs > 1)}"


def offload_experts(
    graph: Graph, chosen: Container[int], host: Optimize, device: Optimize, cache_bytes: int = 0
) -> Graph:
    """Offload the `chosen` of an unfused graph's MoE layers, which are counted from 0.

    Routers' matrices and shared experts stay, and the device runs the latter while it waits. So it does
    with the experts that it caches, of which `cache_bytes` holds the same share in every layer.
    """
    downs = [node for node in graph.schedule() if isinstance(node.op, MoeDown)]
    layers = [_routed_nodes(graph, down) for i, down in enumerate(downs) if i in chosen]
    nbytes = sum(weights.matrix.nbytes for nodes in layers for weights in _stacks(nodes))
    for moved in layers:
        route, down = moved[0], moved[-1]
        assert isinstance(route.op, TopKRoute)
        # Each device rounds its own operands, so these are copied: other nodes here may read them too.
        gate_ups = (node for node in graph.readers[route.outputs[0]] if node is not down)
        epilogues = [each for node in gate_ups for each in _epilogues_before(graph, node.inputs[0])]
        before = list(dict.fromkeys(epilogues + moved[:-1]))
        made = _outputs(before)
        inputs = tuple(dict.fromkeys(value for node in before for value in node.inputs if value not in made))
        operand, routes, *shared = down.inputs
        router, kept = route.op.router, list[Node]()
        if size := min(router.experts * cache_bytes // nbytes, router.experts):
            cache = ExpertCache(_stacks(moved), router.experts, size)
            hits = [replace(node, op=_on_hits(node.op, cache)) for node in moved]
            outer = {value for node in moved for value in node.inputs} - _outputs(moved)
            shared = [Value(down.outputs[0].type)]
            kept = [*_applied(Graph([*outer], hits, down.outputs), [*outer], shared)]
            misses = replace(route, op=CachedRoute(router, cache, hits=False))
            before = [misses if node is route else node for node in before]
        routed, whole = Node.of(down.op, operand, routes), Node.of(down.op, operand, routes, *shared)
        on_host = host(Graph(inputs, [*before, routed], routed.outputs))
        on_device = device(Graph((*inputs, *shared), [*before, whole], whole.outputs))
        offload = Node.of(Offload(on_host, on_device), *inputs)
        graph.replace(moved, [offload, *kept, Node(Join(), (*offload.outputs, *shared), down.outputs)])
        for node in epilogues:
            if node in graph and not graph.readers[node.outputs[0]]:
                graph.replace([node], [])
    return graph


def inline_offloads(graph: Graph) -> Graph:
    """Return a graph in which the device runs each offload itself. It shares all weights with `graph`."""
    nodes: list[Node] = []
    for node in graph.schedule():
        if isinstance(node.op, Join):
            sent = graph.producer[node.inputs[0]]
            assert isinstance(sent.op, Offload)
            nodes += _applied(sent.op.on_device, sent.inputs + node.inputs[1:], node.outputs)
        elif not isinstance(node.op, Offload):
            nodes.append(node)
    return Graph(graph.inputs, nodes, graph.outputs)


def _applied(graph: Graph, inputs: Sequence[Value], outputs: Sequence[Value]) -> Iterator[Node]:
    """Yield copies of a graph's nodes that lie between these inputs and outputs."""
    values = {value: Value(value.type) for value in graph.producer}
    values |= zip(graph.inputs + graph.outputs, (*inputs, *outputs), strict=True)
    for node in graph.schedule():
        yield Node(node.op, tuple(values[x] for x in node.inputs), tuple(values[x] for x in node.outputs))


def _routed_nodes(graph: Graph, down: Node) -> list[Node]:
    """Return a layer's nodes from its routing, which comes first, to `down`, which comes last."""
    routes = down.inputs[1]
    later = _onward(graph, graph.readers[routes], down)
    return [graph.producer[routes], *dict.fromkeys(node for node in later if node is not down), down]


def _outputs(nodes: Iterable[Node]) -> set[Value]:
    return {value for node in nodes for value in node.outputs}


def _stacks(nodes: Iterable[Node]) -> list[ExpertWeights]:
    return [node.op.weights for node in nodes if isinstance(node.op, MoeMatmul)]


def _on_hits(op: Op, cache: ExpertCache) -> Op:
    if isinstance(op, TopKRoute):
        return CachedRoute(op.router, cache, hits=True)
    return replace(op, weights=cache.copies[op.weights]) if isinstance(op, MoeMatmul) else op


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

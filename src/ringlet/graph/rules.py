"""Fusion: each rule looks at one node, and may offer new nodes in place of it and its neighbours."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import accumulate

from ringlet.graph.ir import Columns, Graph, Node, Value
from ringlet.ops.elementwise import Elementwise
from ringlet.ops.flash_attention import Attention
from ringlet.ops.matrix import Matrix
from ringlet.ops.norm import Norm
from ringlet.ops.packed_matmul import Matmul
from ringlet.ops.sink import Sink

# The old nodes and the new; or why a node of the right kind stays as it is; or None for any other node.
Rewrite = tuple[Sequence[Node], Sequence[Node]] | str | None

READ_ELSEWHERE = "its input is read elsewhere too"
HEADS_DIFFER = "the rotation regroups other heads than the norm takes"


def merge_projections(graph: Graph, node: Node) -> Rewrite:
    """Matmuls of one type over one input become one matmul."""
    if not isinstance(node.op, Matmul):
        return None
    siblings = {
        other: other.op.matrix
        for other in graph.readers[node.inputs[0]]
        if isinstance(other.op, Matmul) and other.op.matrix.type == node.op.matrix.type
    }
    if len(siblings) < 2:
        shares = any(isinstance(other.op, Matmul) for other in graph.readers[node.inputs[0]] if other != node)
        return "the other matrices on its input have other types" if shares else None
    matrix = Matrix.stack(*siblings.values())
    merged, starts = (Value(matrix.rows),), accumulate((m.rows for m in siblings.values()), initial=0)
    views = [Node(Columns(start), merged, old.outputs) for old, start in zip(siblings, starts, strict=False)]
    return list(siblings), [Node(Matmul(matrix), node.inputs, merged), *views]


def bias_into_attention(graph: Graph, node: Node) -> Rewrite:
    """Attention adds the biases of q, k and v as it loads them."""
    if not isinstance(node.op, Attention):
        return None
    for i, value in enumerate(node.inputs):
        add = graph.producer.get(value)
        if not add or not isinstance(add.op, Elementwise) or not (bias := add.op.fixed):
            continue
        if add.op != Elementwise("add", fixed=bias) or node.op.biases[i] is not None:
            continue
        if not graph.read_only_by(value, node):
            return READ_ELSEWHERE
        biases, inputs = list(node.op.biases), list(node.inputs)
        biases[i], inputs[i] = bias.values, add.inputs[0]
        return [add, node], [Node(replace(node.op, biases=tuple(biases)), tuple(inputs), node.outputs)]
    return None


def add_into_norm(graph: Graph, node: Node) -> Rewrite:
    """norm(a + b) is one launch, which also keeps the sum."""
    if node.op == Elementwise("add") and not any(
        isinstance(reader.op, Norm) for reader in graph.readers[node.outputs[0]]
    ):
        return "no norm follows it in this segment"
    if not isinstance(node.op, Norm) or len(node.inputs) != 1:
        return None
    add = graph.producer.get(node.inputs[0])
    if add is None or add.op != Elementwise("add"):
        return None
    return [add, node], [Node(node.op, add.inputs, node.outputs + add.outputs)]


def head_norm_into_formula(graph: Graph, node: Node) -> Rewrite:
    """formula(a, norm of each head(b)) is one launch."""
    if not isinstance(node.op, Elementwise) or node.op.head_norm or len(node.inputs) != 2:
        return None
    norm = graph.producer.get(node.inputs[1])
    if (
        not norm
        or not isinstance(norm.op, Elementwise)
        or norm.op != Elementwise(head_norm=norm.op.head_norm)
    ):
        return None
    if not graph.read_only_by(node.inputs[1], node):
        return READ_ELSEWHERE
    if not _keeps_heads(norm, node.op.sink):
        return HEADS_DIFFER
    fused = replace(node.op, head_norm=norm.op.head_norm)
    return [norm, node], [Node(fused, (node.inputs[0], *norm.inputs), node.outputs)]


def sink_into_formula(graph: Graph, node: Node) -> Rewrite:
    """Signs, Hadamard and rounding join the formula before them, if nothing else reads its result."""
    later, source = _lone_sink(graph, node)
    if not later or not source or isinstance(source.op, Norm):
        return None
    if not isinstance(source.op, Elementwise):
        return f"it follows {type(source.op).__name__}, which cannot rotate or round its result"
    if (sink := source.op.sink.then(later)) is None:
        return "the formula before it already rotates or rounds"
    if not graph.read_only_by(node.inputs[0], node):
        return READ_ELSEWHERE
    if not _keeps_heads(source, sink):
        return HEADS_DIFFER
    return [source, node], [Node(replace(source.op, sink=sink), source.inputs, node.outputs)]


def sink_into_norm(graph: Graph, node: Node) -> Rewrite:
    """A norm writes its result in each form that is wanted."""
    later, source = _lone_sink(graph, node)
    if not later or not source or not isinstance(source.op, Norm):
        return None
    if later.regroup:
        return "a norm cannot regroup heads"
    sinks = dict(zip(source.outputs, source.op.sinks, strict=False))
    sums, (value,) = source.outputs[len(sinks) :], node.inputs
    if value not in sinks:
        return "it reads the sum, which a norm keeps only in fp32"
    if (sink := sinks[value].then(later)) is None:
        return "the norm before it already rotates or rounds"
    sinks[node.outputs[0]] = sink
    if graph.read_only_by(value, node):
        del sinks[value]
    return [source, node], [
        Node(replace(source.op, sinks=tuple(sinks.values())), source.inputs, (*sinks, *sums))
    ]


def _lone_sink(graph: Graph, node: Node) -> tuple[Sink | None, Node | None]:
    """If the node is nothing but a sink: that sink, and the node that feeds it."""
    if isinstance(node.op, Elementwise) and node.op == Elementwise(sink=node.op.sink):
        return node.op.sink, graph.producer.get(node.inputs[0])
    return None, None


def _keeps_heads(node: Node, sink: Sink) -> bool:
    """A kernel regroups as it loads, so the node's norm must take the very heads that move."""
    if not sink.regroup or not isinstance(node.op, Elementwise) or not node.op.head_norm:
        return True
    return node.op.head_norm.width * sink.regroup[1] == node.outputs[0].width


RULES: dict[str, Callable[[Graph, Node], Rewrite]] = {
    rule.__name__: rule
    for rule in (
        merge_projections,
        bias_into_attention,
        add_into_norm,
        head_norm_into_formula,
        sink_into_formula,
        sink_into_norm,
    )
}


def fuse(graph: Graph, rules: Iterable[str] = RULES) -> Graph:
    """Applies each named rule, in turn, until it matches no more."""
    for name in rules:
        pending = deque(graph.schedule())
        while pending:
            node = pending.popleft()
            if node in graph and isinstance(rewrite := RULES[name](graph, node), tuple):
                graph.replace(*rewrite)
                pending.extend(rewrite[1])
    return graph

"""The fusion pass. Each rule looks at one node, and may offer new nodes in place of it and its neighbours."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

from ringlet.graph.ir import Graph, Node
from ringlet.graph.ops.attention import Attention, LatentAttention, Rope
from ringlet.graph.ops.base import Op
from ringlet.graph.ops.elementwise import BinaryOp, Elementwise
from ringlet.graph.ops.epilogue import Epilogue
from ringlet.graph.ops.matmul import Matmul
from ringlet.graph.ops.norm import RMSNorm, RMSNormWeight
from ringlet.graph.ops.ssm import CausalConv1d, Recurrence
from ringlet.graph.ops.view import Columns
from ringlet.weights import Matrix

# A rule returns the old nodes and the new, or why a node of its kind stays as it is, or None for other nodes.
Rewrite = tuple[Sequence[Node], Sequence[Node]] | str | None

READ_ELSEWHERE = "its input is read elsewhere too"
HEADS_DIFFER = "the rotation regroups other heads than the norm takes"
ADD = Elementwise(BinaryOp.ADD)


def merge_projections(graph: Graph, node: Node) -> Rewrite:
    """Matmuls of one weight type over one input become one matmul."""
    if not isinstance(node.op, Matmul):
        return None
    readers, kind = graph.readers[node.inputs[0]], node.op.matrix.type
    siblings = {n: n.op.matrix for n in readers if isinstance(n.op, Matmul) and n.op.matrix.type == kind}
    if len(siblings) < 2:
        shares = any(isinstance(other.op, Matmul) for other in graph.readers[node.inputs[0]] if other != node)
        return "the other matrices on its input have other types" if shares else None
    merged = Node.of(Matmul(Matrix.stack(*siblings.values())), *node.inputs)
    starts = accumulate((matrix.rows for matrix in siblings.values()), initial=0)
    views = [
        Node(Columns(start, matrix.rows), merged.outputs, old.outputs)
        for (old, matrix), start in zip(siblings.items(), starts, strict=False)
    ]
    return list(siblings), [merged, *views]


def rope_into_attention(graph: Graph, node: Node) -> Rewrite:
    """Attention applies RoPE to q and k on their way to the KV cache."""
    if not isinstance(op := node.op, Attention) or op.rope or any(op.norms[:2]) or _has_bias(op):
        return None
    q, *k = (graph.producer.get(value) for value in node.inputs[:2])
    if not (q and isinstance(q.op, Rope)):
        return None
    if not all(each and each.op is q.op for each in k) or q.op.dim != op.dim:
        return "its queries and keys do not take one RoPE over its own heads"
    return _absorb(graph, node, replace(op, rope=q.op), dict(enumerate(filter(None, (q, *k)))))


def head_norm_into_attention(graph: Graph, node: Node) -> Rewrite:
    """Attention normalizes each head of q, k and v as it loads them."""
    if not isinstance(op := node.op, Attention):
        return None
    for i, value in enumerate(node.inputs[:3]):
        source = graph.producer.get(value)
        gain = _plain_norm(source) if source and not op.norms[i] and op.biases[i] is None else None
        if source and gain and gain.width == op.dim:
            norms = *op.norms[:i], gain, *op.norms[i + 1 :]
            return _absorb(graph, node, replace(op, norms=norms), {i: source})
    return None


def bias_into_attention(graph: Graph, node: Node) -> Rewrite:
    """Attention adds the biases of q, k and v as it loads them."""
    if not isinstance(op := node.op, Attention):
        return None
    for i, value in enumerate(node.inputs[:3]):
        add = graph.producer.get(value)
        if not add or not isinstance(add.op, Elementwise) or not (bias := add.op.fixed):
            continue
        if add.op == replace(ADD, fixed=bias) and op.biases[i] is None:
            biases = *op.biases[:i], bias.values, *op.biases[i + 1 :]
            return _absorb(graph, node, replace(op, biases=biases), {i: add})
    return None


def conv_into_delta_rule(graph: Graph, node: Node) -> Rewrite:
    """The delta rule, or Mamba-2's scan, convolves its input as it loads it."""
    if not isinstance(node.op, Recurrence) or node.op.conv:
        return None
    conv = graph.producer.get(node.inputs[0])
    if not conv or not isinstance(conv.op, CausalConv1d):
        return None
    return _absorb(graph, node, replace(node.op, conv=conv.op), {0: conv})


def add_into_norm(graph: Graph, node: Node) -> Rewrite:
    """`norm(a + b)` becomes one launch, which also keeps the sum."""
    if node.op == ADD and not any(isinstance(other.op, RMSNorm) for other in graph.readers[node.outputs[0]]):
        return "no norm follows it in this graph"
    if not isinstance(node.op, RMSNorm) or len(node.inputs) != 1:
        return None
    add = graph.producer.get(node.inputs[0])
    if add is None or add.op != ADD:
        return None
    return [add, node], [Node(node.op, add.inputs, node.outputs + add.outputs)]


def head_norm_into_elementwise(graph: Graph, node: Node) -> Rewrite:
    """`fn(a, head_norm(b))` becomes one launch."""
    if not isinstance(node.op, Elementwise) or node.op.head_norm or len(node.inputs) != 2:
        return None
    norm = graph.producer.get(node.inputs[1])
    if not norm or not isinstance(norm.op, Elementwise) or not (gain := _plain_norm(norm)):
        return None
    if not _keeps_heads(norm, node.op.epilogue):
        return HEADS_DIFFER
    return _absorb(graph, node, replace(node.op, head_norm=gain), {1: norm})


def epilogue_into_elementwise(graph: Graph, node: Node) -> Rewrite:
    """Signs, Hadamard and rounding join the elementwise op before them, if nothing else reads its result."""
    later, source = _lone_epilogue(graph, node)
    if not later or not source or isinstance(source.op, RMSNorm):
        return None
    if not isinstance(source.op, Elementwise):
        return f"it follows {type(source.op).__name__}, which cannot rotate or round its result"
    if (epilogue := source.op.epilogue.then(later)) is None:
        return "the op before it already rotates or rounds"
    if not graph.read_only_by(node.inputs[0], node):
        return READ_ELSEWHERE
    if not _keeps_heads(source, epilogue):
        return HEADS_DIFFER
    return [source, node], [Node(replace(source.op, epilogue=epilogue), source.inputs, node.outputs)]


def epilogue_into_norm(graph: Graph, node: Node) -> Rewrite:
    """A norm writes its result in each layout that its readers want."""
    later, source = _lone_epilogue(graph, node)
    if not later or not source or not isinstance(source.op, RMSNorm):
        return None
    if later.regroup:
        return "a norm cannot regroup heads"
    epilogues = dict(zip(source.outputs, source.op.epilogues, strict=False))
    sums, (value,) = source.outputs[len(epilogues) :], node.inputs
    if value not in epilogues:
        return "it reads the sum, which a norm keeps only in fp32"
    if (epilogue := epilogues[value].then(later)) is None:
        return "the norm before it already rotates or rounds"
    epilogues[node.outputs[0]] = epilogue
    if graph.read_only_by(value, node):
        del epilogues[value]
    fused = replace(source.op, epilogues=tuple(epilogues.values()))
    return [source, node], [Node(fused, source.inputs, (*epilogues, *sums))]


def _absorb(graph: Graph, node: Node, fused: Op, sources: Mapping[int, Node]) -> Rewrite:
    """Replace `node`, and the one-input `sources` that feed its inputs of those numbers, by `fused`."""
    if not all(graph.read_only_by(node.inputs[i], node) for i in sources):
        return READ_ELSEWHERE
    inputs = tuple(sources[i].inputs[0] if i in sources else value for i, value in enumerate(node.inputs))
    return [*sources.values(), node], [Node(fused, inputs, node.outputs)]


def _has_bias(op: Attention) -> bool:
    return any(bias is not None for bias in op.biases[:2])


def _plain_norm(node: Node) -> RMSNormWeight | None:
    """Return the node's weight if the node does nothing but normalize its one input."""
    if isinstance(op := node.op, Elementwise) and op == Elementwise(head_norm=op.head_norm):
        return op.head_norm
    return op.gain if isinstance(op, RMSNorm) and op == RMSNorm(op.gain) and len(node.inputs) == 1 else None


def _lone_epilogue(graph: Graph, node: Node) -> tuple[Epilogue | None, Node | None]:
    """If the node is nothing but an epilogue, return that epilogue and the node that feeds it."""
    if isinstance(node.op, Elementwise) and node.op == Elementwise(epilogue=node.op.epilogue):
        return node.op.epilogue, graph.producer.get(node.inputs[0])
    return None, None


def _keeps_heads(node: Node, epilogue: Epilogue) -> bool:
    """A kernel regroups as it loads, so the node's norm must take the very heads that move."""
    if not epilogue.regroup or not isinstance(node.op, Elementwise) or not node.op.head_norm:
        return True
    return node.op.head_norm.width * epilogue.regroup[1] == node.outputs[0].width


# The keys are public, as values of `no_fuse`, and are listed again in `config.FUSION_RULES`.
RULES: dict[str, Callable[[Graph, Node], Rewrite]] = {
    "merge_projections": merge_projections,
    "rope_into_attention": rope_into_attention,
    "head_norm_into_attention": head_norm_into_attention,
    "bias_into_attention": bias_into_attention,
    "conv_into_delta_rule": conv_into_delta_rule,
    "add_into_norm": add_into_norm,
    "head_norm_into_formula": head_norm_into_elementwise,
    "sink_into_formula": epilogue_into_elementwise,
    "sink_into_norm": epilogue_into_norm,
}


def fuse(graph: Graph, rules: Iterable[str] = RULES) -> Graph:
    """Apply each named rule in turn, until it matches no more."""
    for name in rules:
        pending = deque(graph.schedule())
        while pending:
            node = pending.popleft()
            if node in graph and isinstance(rewrite := RULES[name](graph, node), tuple):
                graph.replace(*rewrite)
                pending.extend(rewrite[1])
    return graph


def set_cache_types(graph: Graph, keys: str, values: str) -> Graph:
    """Give these types to the KV cache of every attention that has none of its own."""
    for node in graph.schedule():
        if isinstance(op := node.op, Attention | LatentAttention):
            node.op = replace(op, key_type=op.key_type or keys, value_type=op.value_type or values)
    return graph

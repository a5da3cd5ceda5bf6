"""A fusion of this back end's own: attention's last launch rounds its result for the next matmul."""

from dataclasses import dataclass, fields

from ringlet.graph.ir import Graph, Node
from ringlet.graph.ops.attention import Attention
from ringlet.graph.ops.base import Layout, Type
from ringlet.graph.ops.elementwise import Elementwise
from ringlet.graph.ops.epilogue import Epilogue


@dataclass(frozen=True, eq=False)
class RoundedAttention(Attention):
    layout: Layout = Layout.DENSE

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        return tuple(x._replace(layout=self.layout) for x in super().infer(*inputs))

    def describe(self, inputs: int) -> str:
        return f"Attention -> {self.layout.value}"


def round_in_attention(graph: Graph) -> Graph:
    for node in graph.schedule():
        if not isinstance(node.op, Elementwise):
            continue
        layout, source = node.op.epilogue.layout, graph.producer.get(node.inputs[0])
        only_rounds = node.op == Elementwise(epilogue=Epilogue(layout=layout))
        if not (only_rounds and source and graph.read_only_by(node.inputs[0], node)):
            continue
        if type(op := source.op) is Attention and op.dim % 32 == 0:
            rounded = RoundedAttention(**{f.name: getattr(op, f.name) for f in fields(op)}, layout=layout)
            graph.replace([source, node], [Node(rounded, source.inputs, node.outputs)])
    return graph

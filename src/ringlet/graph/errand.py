"""A part of a graph that runs on another device, in the middle of a step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from ringlet.graph.ir import Graph
from ringlet.ops.op import Context, Launch, Op


@dataclass(frozen=True, eq=False)
class Away(Op):
    """Its inputs and outputs are those of `graph`, which keeps no cache."""

    graph: Graph

    def reference(self, context: Context, *inputs: Tensor) -> Sequence[Tensor]:
        values = dict(zip(self.graph.inputs, inputs, strict=True))
        for node in self.graph.schedule():
            given = [values[value] for value in node.inputs]
            if isinstance(node.op, Op):
                values.update(zip(node.outputs, node.op.reference(context, *given), strict=True))
            else:
                values[node.outputs[0]] = given[0].narrow(1, node.op.start, node.outputs[0].width)
        return [values[value] for value in self.graph.outputs]

    def gpu(self, context: Context, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Launch]:
        return [Errand(self.graph, context, inputs, outputs)]

    cpu = gpu


class Errand:
    """A launch that waits for the host, so no recording can hold it. It runs once it is connected."""

    name = "CPU"

    def __init__(
        self, graph: Graph, context: Context, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> None:
        self.graph, self._context, self._inputs, self._outputs = graph, context, inputs, outputs

    def connect(
        self, run: Callable[[], None], live: Tensor, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> None:
        """To the graph as the host has bound it."""
        self._run, self._live = run, live
        self._there = list(zip(self._inputs, inputs, strict=True))
        self._back = list(zip(outputs, self._outputs, strict=True))

    def __call__(self) -> None:
        rows = self._context.batch.live_rows
        for source, out in self._there:
            out[:rows].copy_(source[:rows])
        self._live.fill_(rows)
        self._run()
        for source, out in self._back:
            self._context.device.upload(source[:rows], out[:rows])

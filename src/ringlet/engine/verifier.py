"""The devices' side of checking drafts: one pass over all of them, then a commit of those that were right.

Keys and values need no undoing, for later tokens overwrite them. A recurrent op writes its state to a spare
slot instead, and its inputs are kept. The commit runs those ops alone again, on the accepted rows.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ringlet.engine.drafts import MOST_ROWS
from ringlet.engine.plan import round_up
from ringlet.engine.runner import Head, Runner, Trunk
from ringlet.engine.workspace import Workspace
from ringlet.graph.ir import Graph
from ringlet.graph.segment import Segment
from ringlet.ops.batch import Batch, Bucket, Chunk
from ringlet.ops.op import Launch, Op

BUCKET = Bucket(0, MOST_ROWS)


class Commit(NamedTuple):
    workspace: Workspace
    batch: Batch
    segment: Segment


class Verifier:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._commits = runner, list[Commit]()
        self._trunks = [self._bind(workspace) for workspace in runner.workspaces]
        self._chunks: Sequence[Chunk] = ()
        self._starts: list[int] = []

    def forward(self, chunks: Sequence[Chunk]) -> None:
        spare = self._runner.budget.slots
        trunk = self._runner.run(self._trunks, [], [chunk._replace(write_slot=spare) for chunk in chunks])
        self._chunks, self._starts = chunks, [rows.start for rows, _ in trunk.batch.chunks]

    def head_for(self, places: Sequence[tuple[int, int]]) -> Head:
        """Ready for a draw at each place: a chunk, and one of its tokens."""
        head = self._runner.head(round_up(len(places)))
        for row, (chunk, token) in enumerate(places):
            head.sampler.logits[row] = self._trunks[-1].hidden[self._starts[chunk] + token]
        return head

    def commit(self, counts: Sequence[int]) -> None:
        """Of each chunk's tokens, so many stand."""
        kept = [c._replace(tokens=c.tokens[:count]) for c, count in zip(self._chunks, counts, strict=True)]
        for workspace, batch, segment in self._commits:
            with workspace.device.in_use():
                batch.load([], kept, starts=self._starts)
                segment.run()

    def _bind(self, workspace: Workspace) -> Trunk:
        """The last stage's ends with the head, so its output is every row's logits."""
        trunk, head, caches = workspace.stage.trunk, workspace.stage.head, workspace.stage.caches
        nodes = trunk.schedule()
        if head:
            joined = dict(zip(head.inputs, trunk.outputs, strict=True))
            nodes += [replace(n, inputs=tuple(joined.get(v, v) for v in n.inputs)) for n in head.schedule()]
        recurrent = {
            node.op: node
            for node in nodes
            if isinstance(node.op, Op) and node.op in caches and not caches[node.op].paged
        }
        kept = [value for node in recurrent.values() for value in node.inputs + node.outputs]
        with self._runner.compiling(device := workspace.device):
            graph = Graph(trunk.inputs, nodes, [*(head or trunk).outputs, *kept])
            context, (launches, inputs, outputs, served) = workspace.bind(graph, BUCKET, arena=trunk)
            if recurrent:
                views, again = dict(zip(graph.outputs, outputs, strict=True)), workspace.context(BUCKET)
                replays: list[Launch] = []
                for op, node in recurrent.items():
                    given, made = ([views[v] for v in values] for values in (node.inputs, node.outputs))
                    replays += op.bind(again, given, made)
                self._commits.append(Commit(workspace, again.batch, Segment(replays, device)))
            return Trunk(device, Segment(launches, device), served, context.batch, inputs, outputs[0])

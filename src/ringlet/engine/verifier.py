"""The devices' side of checking drafts: one pass over all of them, then a commit of those that were right.

Keys and values need no undoing, for later tokens overwrite them. A recurrent op writes its state to a spare
slot instead, and its inputs are kept. The commit runs those ops alone again, on the accepted rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ringlet.engine.drafts.costs import step_sizes
from ringlet.engine.plan import round_up
from ringlet.engine.runner import Head, Runner, Trunk
from ringlet.engine.workspace import Workspace
from ringlet.graph.segment import Segment
from ringlet.ops.batch import Batch, Bucket, Chunk
from ringlet.ops.op import Launch, Op


class Commit(NamedTuple):
    workspace: Workspace
    batch: Batch
    segment: Segment


class Recorded(NamedTuple):
    trunks: list[Trunk]
    commits: list[Commit]


class Verifier:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._recorded = runner, dict[int, Recorded]()
        self._sizes = step_sizes(runner.device, runner.plan.main_type)
        self._last = Recorded([], [])
        self._chunks: Sequence[Chunk] = ()
        self._starts: list[int] = []

    def bind_all(self) -> None:
        for size in self._sizes:
            self.recorded(size)

    def recorded(self, rows: int) -> Recorded:
        size = next(size for size in self._sizes if size >= rows)
        if size not in self._recorded:
            commits: list[Commit] = []
            trunks = [
                self._bind(workspace, Bucket(0, size), commits) for workspace in self._runner.workspaces
            ]
            self._recorded[size] = Recorded(trunks, commits)
        return self._recorded[size]

    def forward(self, chunks: Sequence[Chunk]) -> None:
        self._last, spare = (
            self.recorded(sum(len(chunk.tokens) for chunk in chunks)),
            self._runner.budget.slots,
        )
        trunk = self._runner.run(
            self._last.trunks, [], [chunk._replace(write_slot=spare) for chunk in chunks]
        )
        self._chunks, self._starts = chunks, [rows.start for rows, _ in trunk.batch.chunks]

    def head_for(self, places: Sequence[tuple[int, int]]) -> Head:
        """Ready for a draw at each place: a chunk, and one of its tokens."""
        head, rows = (
            self._runner.head(round_up(len(places))),
            [self._starts[c] + token for c, token in places],
        )
        self._runner.gather(self._last.trunks[-1], rows, head, head.sampler.logits)
        return head

    def commit(self, counts: Sequence[int]) -> None:
        """Of each chunk's tokens, so many stand."""
        kept = [c._replace(tokens=c.tokens[:count]) for c, count in zip(self._chunks, counts, strict=True)]
        for workspace, batch, segment in self._last.commits:
            with workspace.device.in_use():
                batch.load([], kept, starts=self._starts)
                segment.run()

    def _bind(self, workspace: Workspace, bucket: Bucket, commits: list[Commit]) -> Trunk:
        """The last stage's ends with the head, so its output is every row's logits."""
        trunk, head, caches = workspace.stage.trunk, workspace.stage.head, workspace.stage.caches
        whole = trunk.then(head) if head else trunk
        recurrent = {
            node.op: node
            for node in whole.schedule()
            if isinstance(node.op, Op) and node.op in caches and not caches[node.op].paged
        }
        kept = [value for node in recurrent.values() for value in node.inputs + node.outputs]
        with self._runner.compiling(device := workspace.device):
            graph = whole.giving([*whole.outputs, *kept])
            context, (launches, inputs, outputs, served) = workspace.bind(graph, bucket, arena=trunk)
            if recurrent:
                views, again = dict(zip(graph.outputs, outputs, strict=True)), workspace.context(bucket)
                replays: list[Launch] = []
                for op, node in recurrent.items():
                    given, made = ([views[v] for v in values] for values in (node.inputs, node.outputs))
                    replays += op.bind(again, given, made)
                commits.append(Commit(workspace, again.batch, Segment(replays, device)))
            return Trunk(device, Segment(launches, device), served, context.batch, inputs, outputs[0])

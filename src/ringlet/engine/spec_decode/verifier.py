"""The device's side of verifying drafts: one forward pass over all of them, then a commit of the accepted.

The KV cache needs no undoing, because later tokens overwrite it. A recurrent op writes its state to a spare
slot instead, and its inputs are kept. The commit runs those ops alone again, on the accepted rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ringlet.backends.base import Backend, Bucket, Program, ScheduledSeq
from ringlet.engine.planning.buckets import round_up
from ringlet.engine.planning.spec_costs import MAX_VERIFY_ROWS
from ringlet.engine.worker.model_runner import LmHead, ModelRunner
from ringlet.engine.worker.workspace import Workspace
from ringlet.graph.ir import Graph


class VerifyPrograms(NamedTuple):
    backbones: list[Program]  # The last one ends with the LM head, and outputs every row's logits.
    commits: list[tuple[Backend, Program]]


class Verifier:
    def __init__(self, runner: ModelRunner) -> None:
        self._runner, self._programs = runner, dict[int, VerifyPrograms]()
        plan = runner.plan
        self._sizes = runner.backend.verify_sizes(plan.main_type, MAX_VERIFY_ROWS, plan.main_block)
        self._last = VerifyPrograms([], [])
        self._seqs: Sequence[ScheduledSeq] = ()
        self._starts: list[int] = []

    def warm_up(self) -> None:
        for size in self._sizes:
            self.programs(size)

    def programs(self, rows: int) -> VerifyPrograms:
        size = next(size for size in self._sizes if size >= rows)
        if size not in self._programs:
            programs = VerifyPrograms([], [])
            for workspace in self._runner.workspaces:
                self._compile(workspace, Bucket(0, size), programs)
            self._programs[size] = programs
        return self._programs[size]

    def forward(self, seqs: Sequence[ScheduledSeq]) -> None:
        self._last = self.programs(sum(len(seq.tokens) for seq in seqs))
        into_spare = [seq._replace(write_slot=self._runner.budget.slots) for seq in seqs]
        backbone = self._runner.run(self._last.backbones, [], into_spare)
        self._seqs, self._starts = seqs, [rows.start for rows, _ in backbone.batch.seqs]

    def head_for(self, places: Sequence[tuple[int, int]]) -> LmHead:
        """Return a head that holds the logits of each place: a sequence's index, and one of its tokens."""
        head = self._runner.head(round_up(len(places)))
        rows = [self._starts[seq] + token for seq, token in places]
        self._runner.gather(self._last.backbones[-1], rows, head.logits)
        return head

    def commit(self, counts: Sequence[int]) -> None:
        """Advance each sequence's recurrent state by its `counts[i]` accepted tokens."""
        kept = [seq._replace(tokens=seq.tokens[:n]) for seq, n in zip(self._seqs, counts, strict=True)]
        for backend, program in self._last.commits:
            with backend.in_use():
                program.batch.load([], kept, starts=self._starts)
                program.run()

    @property
    def counts_on_device(self) -> bool:
        """Whether the last pass may take `commit_on_device`. Only the sampling device sees its count."""
        is_alone = len(self._runner.workspaces) == 1
        calls_host = any(program.calls_host for _, program in self._last.commits)
        return is_alone and self._runner.backend.info.counts_accepted and not calls_host

    def commit_on_device(self) -> None:
        """Let the device count the accepted tokens, so that the commit need not wait for the host.

        Every row must have been sampled, into the draft slot of the same index.
        """
        sampled = self._runner.latest[self._runner.budget.draft_slots.start :]
        for backend, program in self._last.commits:
            (batch := program.batch).load([], self._seqs)
            for i, (rows, _) in enumerate(batch.seqs):
                backend.count_accepted(batch.tokens[rows][1:], sampled[rows][:-1], batch.token_count(i))
            program.run()

    def _compile(self, workspace: Workspace, bucket: Bucket, programs: VerifyPrograms) -> None:
        backbone, head = workspace.stage.backbone, workspace.stage.head
        whole = backbone.then(head) if head else backbone
        recurrent = [node for node in whole.schedule() if (state := node.op.state()) and not state.paged]
        made = [value for node in recurrent for value in node.outputs]
        read = [value for node in recurrent for value in node.inputs if value not in made]
        with self._runner.compiling(workspace.backend):
            exposed = whole.with_outputs([*whole.outputs, *read, *made])
            program = workspace.compile(exposed, bucket, arena=backbone)
            programs.backbones.append(program)
            if recurrent:
                commit = workspace.compile_over(Graph(read, recurrent, made), bucket, program.bindings.values)
                programs.commits.append((workspace.backend, commit))

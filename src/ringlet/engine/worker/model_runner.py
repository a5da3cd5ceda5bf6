"""The model runner. It compiles a program for each stage and each bucket, and queues steps on them."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringlet.backends.base import Backend, Bucket, Buffer, Program, ScheduledSeq
from ringlet.backends.base.sampling import SamplingMetadata, SamplingTable
from ringlet.engine.core.scheduler import SchedulerOutput
from ringlet.engine.kv_cache.prefix_cache import Copy, CopyKind
from ringlet.engine.planning.buckets import (
    MIN_HEAD_ROWS,
    bucket_for,
    common_buckets,
    max_head_rows,
    powers_up_to,
    round_up,
)
from ringlet.engine.planning.budget import Budget
from ringlet.engine.planning.plan import Plan, Stage
from ringlet.engine.worker.backbones import Backbones
from ringlet.engine.worker.workspace import Plane, Workspace
from ringlet.graph.ir import Graph, Node
from ringlet.graph.ops.sample import Sample
from ringlet.graph.ops.state import PAGE


class LmHead(NamedTuple):
    """The head and the sampler for one number of rows. Biases and masks go on `logits` between the two."""

    program: Program
    hidden: Buffer
    logits: Buffer
    sampler: Program
    table: SamplingTable


class ModelRunner:
    def __init__(
        self,
        plan: Plan,
        budget: Budget,
        allowed_token_mask: Sequence[bool] | None = None,
        *,
        stages: Sequence[Stage] = (),
    ) -> None:
        """Load `stages`, or by default the whole plan. Other processes hold the stages left out."""
        self.plan, self.budget, self.backend = plan, budget, plan.backend
        self.compile_seconds = 0.0
        stage, *later = stages or plan.stages
        first = Workspace(stage, budget, plan.file, None)
        if not first.weights.is_done:
            first.weights.start()
        try:
            self.workspaces = [first, *(Workspace(stage, budget, plan.file, first) for stage in later)]
        except BaseException:
            first.weights.stop()
            raise
        self.latest = self.workspaces[-1].latest
        allowed = np.ones(plan.vocabulary, np.int8)
        if allowed_token_mask is not None:
            allowed = _padded(np.array(allowed_token_mask, np.int8), plan.vocabulary)
        self.allowed, self._allowed = allowed.astype(bool), self.backend.constant(allowed)
        self._backbones = Backbones(partial(_compile_backbones, self.workspaces))
        self._heads: dict[int, LmHead] = {}

    def execute(self, step: SchedulerOutput, hidden: Buffer | None = None) -> Program:
        self.copy(step.copies_before)
        backbone = self.forward(step.decodes, step.prefills, hidden)
        self.copy(step.copies_after)
        return backbone

    def forward(
        self, decodes: Sequence[ScheduledSeq], prefills: Sequence[ScheduledSeq], hidden: Buffer | None = None
    ) -> Program:
        """Queue a forward pass, and return the last stage's program, whose output holds until the next.

        `hidden` is the residual stream from the stage before, if another process has that stage.
        """
        bucket = bucket_for(len(decodes), sum(len(seq.tokens) for seq in prefills))
        backbones = self._backbones.without_waiting(bucket) or self.backbones(bucket)
        if hidden is not None:
            self.workspaces[0].backend.copy(hidden, backbones[0].inputs[0][: len(hidden)])
        return self.run(backbones, decodes, prefills)

    def run(
        self, backbones: Sequence[Program], decodes: Sequence[ScheduledSeq], prefills: Sequence[ScheduledSeq]
    ) -> Program:
        first = self.workspaces[0]
        if not first.weights.is_done:
            with self.compiling(first.backend):
                first.weights.finish()
        if self.workspaces[-1].expert_caches.before_step():
            self.plan.file.release()
        if len(backbones) > 1 and any(seq.tokens[-1] < 0 for seq in (*decodes, *prefills)):
            # The pending token was sampled on the last stage.
            first.backend.upload(self.backend.download(self.latest)(), first.latest)
        for i, program in enumerate(backbones):
            program.batch.load(decodes, prefills)
            self.workspaces[i].lora_scales.load_step(program.batch.seqs, range(program.batch.live_rows))
            if i:
                rows = program.batch.live_rows
                hidden = self.workspaces[i - 1].backend.download(backbones[i - 1].outputs[0][:rows])()
                self.workspaces[i].backend.upload(hidden, program.inputs[0][:rows])
            if self.workspaces[i].stage.takes_pictures:
                _upload_pictures(self.workspaces[i].backend, program)
            program.run()
        return backbones[-1]

    def copy(self, copies: Sequence[Copy]) -> None:
        for copy in copies:
            for workspace in self.workspaces if copy.source != copy.target else ():
                with workspace.backend.in_use():
                    workspace.copy(copy)

    def planes(self, kind: CopyKind) -> list[Plane]:
        return [plane for workspace in self.workspaces for plane in workspace.planes(kind)]

    def download(self, kind: CopyKind, index: int) -> list[Callable[[], np.ndarray]]:
        """Queue the download of one page or slot, as a piece for each of `planes(kind)`."""
        return [read for workspace in self.workspaces for read in workspace.download(kind, index)]

    def logits(self, backbone: Program, rows: Sequence[int]) -> Iterator[Buffer]:
        """Yield the logits of these rows, a few at a time. Each buffer holds until the next is asked for."""
        step = max_head_rows(self.budget.slots)
        for first in range(0, len(rows), step):
            some = rows[first : first + step]
            yield self._run_head(backbone, some).logits[: len(some)]

    def head_for(self, backbone: Program, samples: Sequence[SamplingMetadata]) -> LmHead:
        """Queue the head on the last token of each sampled sequence."""
        last_rows = {seq.write_slot: rows.stop - 1 for rows, seq in backbone.batch.seqs}
        return self._run_head(backbone, [last_rows[sample.slot] for sample in samples])

    def sample(
        self, head: LmHead, samples: Sequence[SamplingMetadata], chosen: Mapping[int, int] | None = None
    ) -> Callable[[], list[int]]:
        """Queue a sample from each row of the head's logits. Calling the result waits for the tokens.

        `chosen` has the tokens of the rows that the host has sampled.
        """
        if len(chosen := chosen or {}) < len(samples):
            head.table.load(samples)
            head.sampler.run()
        for row, token in chosen.items():
            self.backend.upload(np.array([token], np.int32), self.latest[samples[row].slot :][:1])
        download = self.backend.download(self.latest)

        def read() -> list[int]:
            latest = download().tolist()
            return [latest[sample.slot] for sample in samples]

        return read

    def mask(self, logits: Buffer, allowed: NDArray[np.bool_]) -> None:
        """Ban from one row of logits the tokens that `allowed` leaves out, or ends before."""
        self.backend.mask_logits(logits, ~_padded(allowed, self.plan.vocabulary))

    def gather(self, backbone: Program, rows: Sequence[int], target: Buffer) -> None:
        """Copy rows of the backbone's output to `target`, whose further rows repeat the first."""
        self.backend.gather(backbone.outputs[0], [*rows] + [rows[0]] * (len(target) - len(rows)), target)

    @contextmanager
    def warming_up(self, host_states: int) -> Iterator[None]:
        """Compile together what the block asks for, while a thread pins the host's states."""
        with ThreadPoolExecutor(1) as pool:
            pinned = [pool.submit(workspace.pin_host_states, host_states) for workspace in self.workspaces]
            with self.compiling_together():
                yield
        for job in pinned:
            job.result()

    def warm_up(self, advance: Callable[[float], None]) -> None:
        """Compile a bucket that can take any step, so that no request waits for the compiler."""
        buckets = common_buckets(self.budget.slots, self.budget.prefill_tokens)
        for bucket in buckets:
            self.backbones(bucket)
            advance(1 / len(buckets))
        for rows in powers_up_to(max_head_rows(self.budget.slots)) if self.workspaces[-1].stage.head else ():
            self.head(rows)
        self._backbones.allow_stand_ins()

    def prepare_first_reply(self, prompt_tokens: int, *, decodes: bool) -> None:
        """Compile what a reply needs all at once, and so that its second token need not wait."""
        buckets = [Bucket(1, 0)] * decodes
        if not self._backbones.ready:
            buckets.append(bucket_for(0, min(prompt_tokens, self.budget.prefill_tokens)))
        if missing := [bucket for bucket in buckets if bucket not in self._backbones.ready]:
            with self.compiling_together():
                for bucket in missing:
                    self.backbones(bucket)
                self.head(1)

    def backbones(self, bucket: Bucket) -> list[Program]:
        """Return each stage's program for a bucket, compiled on first use."""
        if bucket in self._backbones.ready:
            return self._backbones.ready[bucket]
        with self.compiling(self.backend):
            return self._backbones.exactly(bucket)

    def head(self, rows: int) -> LmHead:
        if rows not in self._heads:
            workspace, bucket, graph = self.workspaces[-1], Bucket(rows, 0), self.plan.head
            with self.compiling(self.backend):
                program, table = workspace.compile(graph, bucket), self.sampling_table(rows)
                sampling = Graph(graph.outputs, [Node.of(Sample(), *graph.outputs)], [])
                sampler = workspace.compile_over(sampling, bucket, program.bindings.values, sampling=table)
                self._heads[rows] = LmHead(program, program.inputs[0], program.outputs[0], sampler, table)
        return self._heads[rows]

    def sampling_table(self, rows: int) -> SamplingTable:
        """Make a table with room for rows that repeat one history, as shared prefixes and drafts do."""
        history = max(self.budget.pages * PAGE, self.budget.context * min(rows, MIN_HEAD_ROWS))
        return SamplingTable(self.backend, rows, self._allowed, max_history=history)

    @contextmanager
    def compiling(self, backend: Backend) -> Iterator[None]:
        """Count the time inside as compiling, which the reported speeds leave out."""
        start = time.perf_counter() - self.compile_seconds  # Nested calls are then counted once.
        with backend.in_use():
            yield
        self.compile_seconds = time.perf_counter() - start

    @contextmanager
    def compiling_together(self) -> Iterator[None]:
        with self.compiling(self.backend), self.backend.compiling_together():
            yield

    def close(self) -> None:
        """Wait for the bucket that is being compiled, and for the matrices that are being loaded."""
        self.workspaces[0].weights.stop()
        self._backbones.close()

    def _run_head(self, backbone: Program, rows: Sequence[int]) -> LmHead:
        head = self.head(round_up(len(rows)))
        self.gather(backbone, rows, head.hidden)
        self.workspaces[-1].lora_scales.load_step(backbone.batch.seqs, rows)
        head.program.run()
        return head


def _upload_pictures(backend: Backend, program: Program) -> None:
    for rows, seq in program.batch.seqs:
        for start, embeddings in seq.pictures:
            backend.upload(embeddings, program.inputs[-1][rows.start + start :][: len(embeddings)])


def _compile_backbones(workspaces: Sequence[Workspace], bucket: Bucket) -> list[Program]:
    programs = []
    for workspace in workspaces:
        with workspace.backend.in_use():
            stage = workspace.stage
            programs.append(workspace.compile(stage.backbone_for(bucket), bucket, arena=stage.backbone))
    return programs


def _padded(mask: np.ndarray, size: int) -> np.ndarray:
    """Pad with zeros, or cut, to `size`: an LM head may be wider or narrower than the vocabulary."""
    padded = np.zeros(size, mask.dtype)
    padded[: len(mask)] = mask[:size]
    return padded

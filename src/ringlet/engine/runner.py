"""The devices' side of the engine: a recorded segment for each stage and each shape of step."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringlet.device import Device
from ringlet.engine.biases import add_biases
from ringlet.engine.budget import Budget
from ringlet.engine.plan import LEAST_HEAD_ROWS, Plan, Stage, bucket_for, most_head_rows, round_up
from ringlet.engine.prefixes import Copy
from ringlet.engine.scheduler import Step
from ringlet.engine.scores import Score, queue_scores
from ringlet.engine.workspace import Workspace
from ringlet.graph.ir import Node
from ringlet.graph.segment import Segment
from ringlet.ops.batch import PAGE, Batch, Bucket, Chunk
from ringlet.ops.op import Context
from ringlet.ops.sample import Draw, Sampler


class Trunk(NamedTuple):
    """One stage's part of a step."""

    device: Device
    segment: Segment
    nodes: list[Node]
    batch: Batch
    inputs: list[Tensor]  # the residual stream of the stage before, if there is one
    hidden: Tensor


class Head(NamedTuple):
    segment: Segment
    nodes: list[Node]
    rows: Tensor  # of the trunk's output, which `hidden` gathers
    hidden: Tensor
    sampler: Sampler
    sampling: Segment


class Runner:
    def __init__(
        self,
        plan: Plan,
        budget: Budget,
        drawable: Sequence[bool] | None = None,
        *,
        stages: Sequence[Stage] = (),
    ) -> None:
        """With `stages`, other processes have the rest of the plan's."""
        self.plan, self.budget, self.device = plan, budget, plan.device
        self.compile_seconds = 0.0
        stage, *later = stages or plan.stages
        first = Workspace(stage, budget, plan.file, None)
        self.workspaces = [first, *(Workspace(stage, budget, plan.file, first) for stage in later)]
        self._latest, place = self.workspaces[-1].latest, plan.device.place
        allowed = [True] * plan.vocabulary if drawable is None else drawable[: plan.vocabulary]
        self._drawable = torch.zeros(plan.vocabulary, dtype=torch.int8, device=place)
        self._drawable[: len(allowed)] = self._drawable.new_tensor(allowed)
        self._banned = torch.zeros(plan.vocabulary, dtype=torch.bool, device=place)
        self._trunks: dict[Bucket, list[Trunk]] = {}
        self._heads: dict[int, Head] = {}

    def take(self, step: Step, hidden: Tensor | None = None) -> Trunk:
        self.copy(step.before)
        trunk = self.forward(step.decodes, step.prefills, hidden)
        self.copy(step.after)
        return trunk

    def forward(
        self, decodes: Sequence[Chunk], prefills: Sequence[Chunk], hidden: Tensor | None = None
    ) -> Trunk:
        """Queues a step, and returns the last stage's part, which holds until the next.

        `hidden` is the residual stream from the stage before, if another process has that.
        """
        trunks = self.trunks(bucket_for(len(decodes), sum(len(chunk.tokens) for chunk in prefills)))
        if hidden is not None:
            _hand_over(hidden, trunks[0].inputs[0][: len(hidden)], trunks[0].device)
        return self.run(trunks, decodes, prefills)

    def run(self, trunks: Sequence[Trunk], decodes: Sequence[Chunk], prefills: Sequence[Chunk]) -> Trunk:
        trunk, *later = trunks
        if later and any(chunk.tokens[-1] < 0 for chunk in (*decodes, *prefills)):
            _hand_over(self._latest, trunk.batch.latest, trunk.device)  # drawn in the last stage
        trunk.batch.load(decodes, prefills)
        trunk.segment.run()
        for following in later:
            live = trunk.batch.live_rows
            following.batch.load(decodes, prefills)
            _hand_over(trunk.hidden[:live], following.inputs[0][:live], following.device)
            following.segment.run()
            trunk = following
        return trunk

    def logits(self, trunk: Trunk, rows: Sequence[int], out: Tensor) -> None:
        step = most_head_rows(self.budget.slots)
        for first in range(0, len(rows), step):
            some = rows[first : first + step]
            out[first : first + step] = self._run_head(trunk, some).sampler.logits[: len(some)]

    def copy(self, copies: Sequence[Copy]) -> None:
        for copy in copies:
            for workspace in self.workspaces if copy.source != copy.target else ():
                with workspace.device.in_use():
                    workspace.copy(copy)

    def score(self, trunk: Trunk, rows: Sequence[int], tokens: Sequence[int]) -> list[Score]:
        """Of each token after its row. The host waits for them."""
        step, scores = most_head_rows(self.budget.slots), list[Score]()
        for first in range(0, len(rows), step):
            some = torch.tensor(tokens[first : first + step], device=self.device.place)
            logits = self._run_head(trunk, rows[first : first + step]).sampler.logits[: len(some)]
            read = queue_scores(logits.log_softmax(1), some)
            self.device.synchronize()
            scores += read()
        return scores

    def draw(self, trunk: Trunk, draws: Sequence[Draw]) -> Callable[[], list[int]]:
        """Queues a draw after the last token of each slot's chunk. Calling the result waits for them."""
        return self._sample(self.head_for(trunk, draws), draws)

    def draw_watched(
        self,
        head: Head,
        draws: Sequence[Draw],
        masks: Mapping[int, NDArray[np.bool_]],
        biases: Sequence[Mapping[int, float]],
        scored: list[int],
    ) -> tuple[Callable[[], list[int]], Callable[[], list[Score]]]:
        """From the head's logits. The other arguments go by places in `draws`. Read the tokens first."""
        logits = head.sampler.logits
        logprobs = torch.stack([logits[row] for row in scored]).log_softmax(1) if scored else None
        if any(biases):
            add_biases(logits, biases, self.device)
        for row, allowed in masks.items():
            banned = np.ones(logits.shape[1], np.bool_)
            banned[: len(allowed)] = ~allowed[: len(banned)]
            self.device.upload(torch.from_numpy(banned), self._banned)
            logits[row].masked_fill_(self._banned, -torch.inf)
        read = self._sample(head, draws)
        if logprobs is None:
            return read, list
        scores = queue_scores(logprobs, torch.stack([self._latest[draws[row].slot] for row in scored]))
        return self._read_later(draws), scores

    def warm_up(self, advance: Callable[[float], None], host_states: int) -> None:
        """Compiles and records every shape of step, and pins memory, so that no request waits for that."""
        for workspace in self.workspaces:
            workspace.pin_host_states(host_states)
        slots, tokens = self.budget.slots, self.budget.prefill_tokens
        buckets = {bucket_for(d, p) for d in _sizes_up_to(slots) for p in range(tokens + 1) if d or p}
        for bucket in sorted(buckets, reverse=True):
            self.trunks(bucket)
            advance(1 / len(buckets))
        for rows in _sizes_up_to(most_head_rows(slots))[1:] if self.workspaces[-1].stage.head else ():
            self.head(rows)

    def head_for(self, trunk: Trunk, draws: Sequence[Draw]) -> Head:
        last_rows = {chunk.write_slot: rows.stop - 1 for rows, chunk in trunk.batch.chunks}
        return self._run_head(trunk, [last_rows[draw.slot] for draw in draws])

    def _sample(self, head: Head, draws: Sequence[Draw]) -> Callable[[], list[int]]:
        head.sampler.load(draws)
        head.sampling.run()
        return self._read_later(draws)

    def _read_later(self, draws: Sequence[Draw]) -> Callable[[], list[int]]:
        latest = self._latest.to("cpu", non_blocking=True, copy=True)
        arrival = torch.cuda.current_stream(self.device.place).record_event() if self.device.is_gpu else None

        def read() -> list[int]:
            if arrival:
                arrival.synchronize()
            tokens = latest.tolist()
            return [tokens[draw.slot] for draw in draws]

        return read

    def trunks(self, bucket: Bucket) -> list[Trunk]:
        if bucket not in self._trunks:
            self._trunks[bucket] = [self._bind_trunk(workspace, bucket) for workspace in self.workspaces]
        return self._trunks[bucket]

    def head(self, rows: int) -> Head:
        if rows not in self._heads:
            with self.compiling(self.device):
                context, (launches, (hidden,), (logits,), nodes) = self.workspaces[-1].bind(
                    self.plan.head, Bucket(rows, 0)
                )
                sampler = self.sampler(context, logits)
                gathered = torch.zeros(rows, dtype=torch.int64, device=self.device.place)
                segment, sampling = Segment(launches, self.device), Segment(sampler.bind(), self.device)
                self._heads[rows] = Head(segment, nodes, gathered, hidden, sampler, sampling)
        return self._heads[rows]

    def sampler(self, context: Context, logits: Tensor) -> Sampler:
        """Its rows may all look back on the same tokens: a shared prefix, or those before some drafts."""
        history = max(self.budget.pages * PAGE, self.budget.context * min(len(logits), LEAST_HEAD_ROWS))
        return Sampler(context, logits, self._drawable, max_history=history)

    def gather(self, trunk: Trunk, rows: Sequence[int], head: Head, out: Tensor) -> None:
        padded = [*rows] + [rows[0]] * (len(head.rows) - len(rows))
        self.device.upload(torch.tensor(padded, device="cpu"), head.rows)
        torch.index_select(trunk.hidden, 0, head.rows, out=out)

    def _run_head(self, trunk: Trunk, rows: Sequence[int]) -> Head:
        head = self.head(round_up(len(rows)))
        self.gather(trunk, rows, head, head.hidden)
        head.segment.run()
        return head

    def _bind_trunk(self, workspace: Workspace, bucket: Bucket) -> Trunk:
        with self.compiling(device := workspace.device):
            context, (launches, inputs, (hidden,), nodes) = workspace.bind(workspace.stage.trunk, bucket)
            return Trunk(device, Segment(launches, device), nodes, context.batch, inputs, hidden)

    @contextmanager
    def compiling(self, device: Device) -> Iterator[None]:
        start = time.perf_counter()
        with device.in_use():
            yield
        self.compile_seconds += time.perf_counter() - start


def _sizes_up_to(count: int) -> list[int]:
    return [0, *(1 << power for power in range(round_up(count).bit_length()))]


def _hand_over(source: Tensor, out: Tensor, device: Device) -> None:
    """Copies to `device`. The host waits only for what it must read itself."""
    if source.is_cpu:
        device.upload(source, out)
    else:
        out.copy_(source)

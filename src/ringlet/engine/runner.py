"""The devices' side of the engine: a recorded segment for each stage and each shape of step."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from ringlet.device import Device
from ringlet.engine.budget import Budget
from ringlet.engine.plan import Plan, bucket_for, most_head_rows, round_up
from ringlet.engine.workspace import Workspace
from ringlet.graph.ir import Node
from ringlet.graph.segment import Segment
from ringlet.ops.batch import PAGE, Batch, Bucket, Chunk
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
    def __init__(self, plan: Plan, budget: Budget, drawable: Sequence[bool] | None = None) -> None:
        self.plan, self.budget, self.device = plan, budget, plan.device
        self.compile_seconds = 0.0
        self.workspaces = [Workspace(stage, budget) for stage in plan.stages]
        self._latest, place = self.workspaces[-1].latest, plan.device.place
        allowed = (
            torch.ones(plan.vocabulary) if drawable is None else torch.tensor(drawable[: plan.vocabulary])
        )
        self._drawable = torch.zeros(plan.vocabulary, dtype=torch.int8, device=place)
        self._drawable[: len(allowed)] = allowed
        self._trunks: dict[Bucket, list[Trunk]] = {}
        self._heads: dict[int, Head] = {}

    def forward(self, decodes: Sequence[Chunk], prefills: Sequence[Chunk]) -> Trunk:
        """Queues a step, and returns the last stage's part, which holds until the next."""
        trunk, *later = self.trunks(bucket_for(len(decodes), sum(len(chunk.tokens) for chunk in prefills)))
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

    def draw(self, trunk: Trunk, draws: Sequence[Draw]) -> Callable[[], list[int]]:
        """Queues a draw after the last token of each slot's chunk. Calling the result waits for them."""
        last_rows = {chunk.write_slot: rows.stop - 1 for rows, chunk in trunk.batch.chunks}
        head = self._run_head(trunk, [last_rows[draw.slot] for draw in draws])
        head.sampler.load(draws)
        head.sampling.run()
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
            with self._compiling(self.device):
                context, (launches, (hidden,), (logits,), nodes) = self.workspaces[-1].bind(
                    self.plan.head, Bucket(rows, 0)
                )
                sampler = Sampler(context, logits, self._drawable, max_history=self.budget.pages * PAGE)
                gathered = torch.zeros(rows, dtype=torch.int64, device=self.device.place)
                segment, sampling = Segment(launches, self.device), Segment(sampler.bind(), self.device)
                self._heads[rows] = Head(segment, nodes, gathered, hidden, sampler, sampling)
        return self._heads[rows]

    def _run_head(self, trunk: Trunk, rows: Sequence[int]) -> Head:
        head = self.head(round_up(len(rows)))
        self.device.upload(torch.tensor([*rows] + [rows[0]] * (len(head.rows) - len(rows))), head.rows)
        torch.index_select(trunk.hidden, 0, head.rows, out=head.hidden)
        head.segment.run()
        return head

    def _bind_trunk(self, workspace: Workspace, bucket: Bucket) -> Trunk:
        with self._compiling(device := workspace.device):
            context, (launches, inputs, (hidden,), nodes) = workspace.bind(workspace.stage.trunk, bucket)
            return Trunk(device, Segment(launches, device), nodes, context.batch, inputs, hidden)

    @contextmanager
    def _compiling(self, device: Device) -> Iterator[None]:
        start = time.perf_counter()
        with device.in_use():
            yield
        self.compile_seconds += time.perf_counter() - start


def _hand_over(source: Tensor, out: Tensor, device: Device) -> None:
    """Copies to `device`. The host waits only for what it must read itself."""
    if source.is_cpu:
        device.upload(source, out)
    else:
        out.copy_(source)

"""The device's side of the engine: weights, caches, and a recorded segment for each shape of step."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from ringlet.engine.budget import Budget
from ringlet.engine.plan import Plan, bucket_for, most_head_rows, round_up
from ringlet.graph.ir import Graph
from ringlet.graph.memory import plan_memory
from ringlet.graph.segment import Bound, Segment, bind
from ringlet.ops.batch import PAGE, Batch, Bucket, Chunk, count_pages
from ringlet.ops.op import Context, Store
from ringlet.ops.packed_matmul.layout import make_resident
from ringlet.ops.sample import Draw, Sampler
from ringlet.progress import progress


class Trunk(NamedTuple):
    segment: Segment
    batch: Batch
    hidden: Tensor


class Head(NamedTuple):
    segment: Segment
    rows: Tensor  # of the trunk's output, which `hidden` gathers
    hidden: Tensor
    sampler: Sampler
    sampling: Segment


class Runner:
    def __init__(self, plan: Plan, budget: Budget, drawable: Sequence[bool] | None = None) -> None:
        self.plan, self.budget, self.device = plan, budget, plan.device
        self.compile_seconds = 0.0
        self._store, place = Store(plan.device), plan.device.place
        if self.device.kernels == "triton":
            with progress("Loading", plan.weight_bytes) as advance:
                for matrix in plan.matrices:
                    make_resident(self._store, matrix, advance)
            torch.cuda.empty_cache()
            # Whole from the start: a scratch that grows leaves its smaller selves to the earlier launches.
            self._store.scratch(((plan.unpacking_bytes(budget.slots, budget.prefill_tokens),), torch.uint8))
        self._caches = {
            op: [
                torch.empty(
                    (budget.pages if cache.paged else budget.slots, *shape), dtype=cache.dtype, device=place
                )
                for shape in cache.shapes
            ]
            for op, cache in plan.caches.items()
        }
        sizes = plan.arena_sizes(budget.slots, budget.prefill_tokens)
        self._arenas = {
            graph: torch.empty(size, device=place)
            for graph, size in zip((plan.trunk, plan.head), sizes, strict=True)
        }
        self._latest = torch.zeros(budget.slots, dtype=torch.int32, device=place)
        allowed = (
            torch.ones(plan.vocabulary) if drawable is None else torch.tensor(drawable[: plan.vocabulary])
        )
        self._drawable = torch.zeros(plan.vocabulary, dtype=torch.int8, device=place)
        self._drawable[: len(allowed)] = allowed
        self._trunks: dict[Bucket, Trunk] = {}
        self._heads: dict[int, Head] = {}

    def forward(self, decodes: Sequence[Chunk], prefills: Sequence[Chunk]) -> Trunk:
        """Queues a step. What it returns holds until the next."""
        trunk = self._trunk(bucket_for(len(decodes), sum(len(chunk.tokens) for chunk in prefills)))
        trunk.batch.load(decodes, prefills)
        trunk.segment.run()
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
        arrival = torch.cuda.current_stream().record_event() if self.device.is_gpu else None

        def read() -> list[int]:
            if arrival:
                arrival.synchronize()
            tokens = latest.tolist()
            return [tokens[draw.slot] for draw in draws]

        return read

    def _run_head(self, trunk: Trunk, rows: Sequence[int]) -> Head:
        head = self._head(round_up(len(rows)))
        self.device.upload(torch.tensor([*rows] + [rows[0]] * (len(head.rows) - len(rows))), head.rows)
        torch.index_select(trunk.hidden, 0, head.rows, out=head.hidden)
        head.segment.run()
        return head

    def _trunk(self, bucket: Bucket) -> Trunk:
        if bucket not in self._trunks:
            with self._compiling():
                context, bound = self._bind(self.plan.trunk, bucket)
                self._trunks[bucket] = Trunk(
                    Segment(bound.launches, self.device), context.batch, *bound.outputs
                )
        return self._trunks[bucket]

    def _head(self, rows: int) -> Head:
        if rows not in self._heads:
            with self._compiling():
                context, (launches, (hidden,), (logits,)) = self._bind(self.plan.head, Bucket(rows, 0))
                sampler = Sampler(context, logits, self._drawable, max_history=self.budget.pages * PAGE)
                gathered = torch.zeros(rows, dtype=torch.int64, device=self.device.place)
                segment, sampling = Segment(launches, self.device), Segment(sampler.bind(), self.device)
                self._heads[rows] = Head(segment, gathered, hidden, sampler, sampling)
        return self._heads[rows]

    def _bind(self, graph: Graph, bucket: Bucket) -> tuple[Context, Bound]:
        batch = Batch(bucket, self.device, max_pages=count_pages(self.budget.context), latest=self._latest)
        context, memory = (
            Context(self.device, self._store, batch, self._caches),
            plan_memory(graph, bucket.rows, self.device),
        )
        if memory.size > len(self._arenas[graph]):  # few rows may share less memory than many
            self._arenas[graph] = self._arenas[graph].new_empty(memory.size)
        return context, bind(graph, context, memory, self._arenas[graph])

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.compile_seconds += time.perf_counter() - start

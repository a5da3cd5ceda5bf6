"""Runs a small traced graph step by step, as the engine would, with all memory first filled with NaN."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringlet.backends.base import Batch, Bindings, Bucket, ScheduledSeq
from ringlet.backends.common.backend import TorchBackend, run_each
from ringlet.backends.common.context import torch_dtype
from ringlet.backends.reference.backend import REFERENCE
from ringlet.check.harness.case import Case
from ringlet.check.harness.inputs import SLOTS, Step, normal
from ringlet.engine.planning.buckets import bucket_for
from ringlet.graph.ir import Graph
from ringlet.graph.memory import plan_memory
from ringlet.graph.ops.state import StateSpec
from ringlet.graph.trace import Rows, trace
from ringlet.quant import DType

MakeInput = Callable[[int, Tensor], Tensor]  # makes an input from its index and normal random values


def as_drawn(index: int, x: Tensor) -> Tensor:
    return x


@dataclass
class StepCase(Case):
    function: Callable[..., Rows]
    widths: Sequence[int]
    steps: Sequence[Step]
    make_input: MakeInput = as_drawn
    fused: bool = True
    replays: int = 1  # runs of each step; more than 1 needs a graph that keeps no state
    far: bool = False  # If true, slots and pages lie beyond the reach of 32-bit offsets.
    bucket: Bucket | None = None  # a bucket to use in place of the engine's usual one
    with_caches: bool = False  # If true, what the steps leave in fp32 caches is compared too.
    simplified: Callable[..., Rows] | None = None  # a cheaper `function` for the reference to run

    def run(self, backend: TorchBackend, *, eagerly: bool = False) -> Tensor:
        return self._run(self.adjusted(backend), torch.float32, eagerly)

    def reference(self) -> Tensor:
        plain = replace(self, function=self.simplified or self.function, fused=False, replays=1, far=False)
        return plain._run(REFERENCE, torch.float64, eagerly=True)

    def bind(
        self, backend: TorchBackend, dtype: torch.dtype = torch.float32
    ) -> Iterator[tuple[Graph, Bindings]]:
        """Yield the graph with each step's bindings."""
        graph = (backend if self.fused else backend.unfused()).optimize(trace(self.function, *self.widths))
        store, place, states = backend.new_store(), backend.device.place, graph.states()
        sizes = [math.prod(shape) for state in states.values() for shape in state.shapes]
        skipped = 2**31 // max(sizes) + 1 if self.far else 0
        pages = 1 + max(max(chunk.pages) for step in self.steps for chunks in step for chunk in chunks)
        caches = {
            name: _poisoned(state, skipped + (pages if state.paged else SLOTS), place, dtype)
            for name, state in states.items()
        }
        latest = torch.arange(SLOTS, dtype=torch.int32, device=place)
        for step in self.steps:
            decodes, prefills = ([_moved(chunk, skipped) for chunk in chunks] for chunks in step)
            bucket = self.bucket or bucket_for(len(decodes), sum(len(chunk.tokens) for chunk in prefills))
            max_pages = max(len(chunk.pages) for chunk in decodes + prefills)
            batch = Batch(bucket, backend, max_pages=max_pages, latest=latest)
            batch.load(decodes, prefills)
            plan = plan_memory(graph, bucket.rows, backend.needs)
            arena = torch.full((plan.size,), torch.nan, dtype=dtype, device=place)
            values = {value: backend.view(arena, each) for value, each in plan.places.items()}
            yield graph, Bindings(store, batch, values, caches)

    def _run(self, backend: TorchBackend, dtype: torch.dtype, eagerly: bool) -> Tensor:
        """Return `[replays, rows, width]`, with every row that is not padding."""
        outputs = []
        for step, (graph, bindings) in enumerate(self.bind(backend, dtype)):
            live = [row for rows, _ in bindings.batch.seqs for row in range(rows.start, rows.stop)]
            ends = *graph.inputs, graph.outputs[0]
            *places, out = (cast(Tensor, bindings.values[value]) for value in ends)
            drawn = [normal(len(live), x.shape[1], seed=10 * step + i + 1) for i, x in enumerate(places)]
            inputs = [self.make_input(i, drawn[i]).to(x) for i, x in enumerate(places)]
            launches = [launch for _, launch in backend.lower(graph, bindings)]
            run = partial(run_each, launches) if eagerly else backend.link(launches, bindings.store)
            results = []
            for _ in range(self.replays):
                for place, x in zip(places, inputs, strict=True):
                    place[live] = x
                run()
                results.append(out[live])
            outputs.append(torch.stack(results).cpu())
            if self.with_caches:
                planes = [cast(Tensor, x) for cache in bindings.caches.values() for x in cache]
                cached = torch.cat([x[~x.isnan()] for x in planes]).cpu()
                outputs.append(
                    pad(cached, (0, -len(cached) % out.shape[1]), value=1).view(1, -1, out.shape[1])
                )
        return torch.cat(outputs, 1)


def _poisoned(state: StateSpec, count: int, place: torch.device, precision: torch.dtype) -> list[Tensor]:
    dtype = precision if state.dtype == DType.F32 else torch_dtype(state.dtype)
    return [torch.full((count, *shape), torch.nan, dtype=dtype, device=place) for shape in state.shapes]


def _moved(chunk: ScheduledSeq, by: int) -> ScheduledSeq:
    pages = [page + by for page in chunk.pages]
    return chunk._replace(pages=pages, read_slot=chunk.read_slot + by, write_slot=chunk.write_slot + by)

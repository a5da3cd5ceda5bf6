"""Runs a small traced graph step by step, as the engine would, with all memory first filled with NaN."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ringlet.backends.base import Backend, Batch, Bindings, Bucket, Buffer, ScheduledSeq
from ringlet.backends.common.context import torch_dtype
from ringlet.backends.common.kernel_backend import run_each
from ringlet.backends.reference.backend import REFERENCE
from ringlet.check.harness.buffers import poisoned, to_tensor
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

    def run(self, backend: Backend, *, eagerly: bool = False) -> Tensor:
        return self._run(self.adjusted(backend), torch.float32, eagerly)

    def reference(self) -> Tensor:
        plain = replace(self, function=self.simplified or self.function, fused=False, replays=1, far=False)
        return plain._run(REFERENCE, torch.float64, eagerly=True)

    def bind(self, backend: Backend, dtype: torch.dtype = torch.float32) -> Iterator[tuple[Graph, Bindings]]:
        """Yield the graph with each step's bindings."""
        graph = (backend if self.fused else backend.unfused()).optimize(trace(self.function, *self.widths))
        store, states = backend.new_store(), graph.states()
        sizes = [math.prod(shape) for state in states.values() for shape in state.shapes]
        skipped = 2**31 // max(sizes) + 1 if self.far else 0
        pages = 1 + max(max(chunk.pages) for step in self.steps for chunks in step for chunk in chunks)
        caches = {
            name: _poisoned(backend, state, skipped + (pages if state.paged else SLOTS), dtype)
            for name, state in states.items()
        }
        latest = backend.constant(np.arange(SLOTS, dtype=np.int32))
        for step in self.steps:
            decodes, prefills = ([_moved(chunk, skipped) for chunk in chunks] for chunks in step)
            bucket = self.bucket or bucket_for(len(decodes), sum(len(chunk.tokens) for chunk in prefills))
            max_pages = max(len(chunk.pages) for chunk in decodes + prefills)
            batch = Batch(bucket, backend, max_pages=max_pages, latest=latest)
            batch.load(decodes, prefills)
            plan = plan_memory(graph, bucket.rows, backend.needs)
            arena = poisoned(backend, (plan.size,), dtype)
            values = {value: backend.view(arena, each) for value, each in plan.places.items()}
            yield graph, Bindings(store, batch, values, caches)

    def _run(self, backend: Backend, dtype: torch.dtype, eagerly: bool) -> Tensor:
        """Return `[replays, rows, width]`, with every row that is not padding."""
        outputs = []
        for step, (graph, bindings) in enumerate(self.bind(backend, dtype)):
            live = [row for rows, _ in bindings.batch.seqs for row in range(rows.start, rows.stop)]
            drawn = [normal(len(live), x.width, seed=10 * step + i + 1) for i, x in enumerate(graph.inputs)]
            inputs = [self.make_input(i, x).to(dtype).contiguous().numpy() for i, x in enumerate(drawn)]
            launches = [launch for _, launch in backend.lower(graph, bindings)]
            run = partial(run_each, launches) if eagerly else backend.link(launches, bindings.store)
            results = []
            for _ in range(self.replays):
                for value, x in zip(graph.inputs, inputs, strict=True):
                    for rows, _ in bindings.batch.seqs:
                        some = x[live.index(rows.start) :][: rows.stop - rows.start]
                        backend.upload(some, bindings.values[value][rows])
                run()
                results.append(to_tensor(backend, bindings.values[graph.outputs[0]])[live])
            outputs.append(torch.stack(results).cpu())
            if self.with_caches:
                planes = [to_tensor(backend, x) for cache in bindings.caches.values() for x in cache]
                cached = torch.cat([x[~x.isnan()] for x in planes]).cpu()
                width = graph.outputs[0].width
                outputs.append(pad(cached, (0, -len(cached) % width), value=1).view(1, -1, width))
        return torch.cat(outputs, 1)


def _poisoned(backend: Backend, state: StateSpec, count: int, precision: torch.dtype) -> list[Buffer]:
    dtype = precision if state.dtype == DType.F32 else torch_dtype(state.dtype)
    return [poisoned(backend, (count, *shape), dtype) for shape in state.shapes]


def _moved(chunk: ScheduledSeq, by: int) -> ScheduledSeq:
    pages = [page + by for page in chunk.pages]
    return chunk._replace(pages=pages, read_slot=chunk.read_slot + by, write_slot=chunk.write_slot + by)

"""A small traced graph, run step by step as the engine would, with all memory poisoned first."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ringlet.check.case import Case
from ringlet.check.inputs import PAGES_EACH, SLOTS, Step, normal
from ringlet.device import CPU, Device
from ringlet.engine.plan import bucket_for
from ringlet.graph.memory import plan_memory
from ringlet.graph.rules import RULES, fuse
from ringlet.graph.segment import Bound, Segment, bind
from ringlet.graph.trace import Rows, trace
from ringlet.ops.batch import Batch, Bucket, Chunk
from ringlet.ops.op import Cache, Context, Store

MakeInput = Callable[[int, Tensor], Tensor]  # from an input's index and normal values


def as_drawn(index: int, x: Tensor) -> Tensor:
    return x


@dataclass
class StepCase(Case):
    function: Callable[..., Rows]
    widths: Sequence[int]
    steps: Sequence[Step]
    make_input: MakeInput = as_drawn
    rules: Iterable[str] = tuple(RULES)
    replays: int = 1  # of each step, for a graph that keeps no state
    far: bool = False  # its slots and pages lie beyond the reach of 32-bit offsets
    bucket: Bucket | None = None  # in place of the engine's usual one
    simplified: Callable[..., Rows] | None = None  # `function`, less what no reference could afford

    def run(self, device: Device, *, eagerly: bool = False) -> Tensor:
        return self._run(self.adjusted(device), torch.float32, eagerly)

    def reference(self) -> Tensor:
        plain = replace(self, function=self.simplified or self.function, rules=(), replays=1, far=False)
        return plain._run(CPU, torch.float64, eagerly=True)

    def bind(self, device: Device, dtype: torch.dtype = torch.float32) -> Iterator[tuple[Context, Bound]]:
        graph, store = fuse(trace(self.function, *self.widths), self.rules), Store(device)
        wanted = {op: cache for op in graph.ops() if (cache := op.cache(device))}
        sizes = [math.prod(shape) for cache in wanted.values() for shape in cache.shapes]
        skipped = 2**31 // max(sizes) + 1 if self.far else 0
        caches = {op: _poisoned(cache, skipped, device, dtype) for op, cache in wanted.items()}
        latest = torch.arange(SLOTS, dtype=torch.int32, device=device.place)
        for step in self.steps:
            decodes, prefills = ([_moved(chunk, skipped) for chunk in chunks] for chunks in step)
            bucket = self.bucket or bucket_for(len(decodes), sum(len(chunk.tokens) for chunk in prefills))
            max_pages = max(len(chunk.pages) for chunk in decodes + prefills)
            batch = Batch(bucket, device, max_pages=max_pages, latest=latest)
            batch.load(decodes, prefills)
            plan = plan_memory(graph, bucket.rows, device)
            arena = torch.full((plan.size,), torch.nan, dtype=dtype, device=device.place)
            context = Context(device, store, batch, caches)
            yield context, bind(graph, context, plan, arena)

    def _run(self, device: Device, dtype: torch.dtype, eagerly: bool) -> Tensor:
        """`[replays, rows, width]`, of every row that is not padding."""
        outputs = []
        for step, (context, bound) in enumerate(self.bind(device, dtype)):
            live = [row for span, _ in context.batch.chunks for row in range(span.start, span.stop)]
            inputs = [
                self.make_input(i, normal(len(live), x.shape[1], seed=10 * step + i + 1)).to(x)
                for i, x in enumerate(bound.inputs)
            ]
            launches = bound.launches if eagerly else [Segment(bound.launches, device).run]
            results = []
            for _ in range(self.replays):
                for place, x in zip(bound.inputs, inputs, strict=True):
                    place[live] = x
                for launch in launches:
                    launch()
                results.append(bound.outputs[0][live])
            outputs.append(torch.stack(results).cpu())
        return torch.cat(outputs, 1)


def _poisoned(cache: Cache, skipped: int, device: Device, precision: torch.dtype) -> list[Tensor]:
    count = skipped + (SLOTS * PAGES_EACH if cache.paged else SLOTS)
    dtype = precision if cache.dtype == torch.float32 else cache.dtype
    return [
        torch.full((count, *shape), torch.nan, dtype=dtype, device=device.place) for shape in cache.shapes
    ]


def _moved(chunk: Chunk, by: int) -> Chunk:
    pages = [page + by for page in chunk.pages]
    return chunk._replace(pages=pages, read_slot=chunk.read_slot + by, write_slot=chunk.write_slot + by)

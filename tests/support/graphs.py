"""Small traced graphs, run step by step on any device with all memory poisoned first."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from benchmarks import synth_gguf
from ringlet.device import CPU
from ringlet.engine.plan import bucket_for
from ringlet.graph.memory import plan_memory
from ringlet.graph.rules import RULES, fuse
from ringlet.graph.segment import Segment, bind
from ringlet.graph.trace import trace
from ringlet.ops.batch import Batch, Chunk
from ringlet.ops.matrix import Matrix
from ringlet.ops.norm import Gain
from ringlet.ops.op import Context, Store
from ringlet.quant import TYPES, Packed, quantize
from ringlet.weights import Rotation

SLOTS, PAGES_EACH = 20, 10


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def random_matrix(type_name, rows, width, rotation=None, seed=0):
    kind = TYPES[type_name]
    if kind.dtype is not None:
        return Matrix((quantize(normal(rows, width, seed=seed) * width**-0.5, type_name),), rotation)
    count, rng = rows * width // kind.block, np.random.default_rng(seed)
    blocks = synth_gguf.random_blocks(synth_gguf.TYPES[type_name], count, width**-0.5, rng)
    return Matrix((Packed(kind, torch.from_numpy(blocks).view(rows, -1)),), rotation)


def random_rotation(width, block, regroup=None):
    return Rotation(block, normal(width, seed=7).sign().to(torch.int8).numpy().tobytes(), regroup)


def random_gain(width, seed=0):
    return Gain(1 + 0.3 * normal(width, seed=seed), 1e-6)


def chunk(slot, count=1, past=0, *, write_slot=None):
    """A slot's pages are neither in order nor side by side."""
    pages = [page * SLOTS + slot for page in reversed(range(PAGES_EACH))]
    tokens = [(7 * position + slot) % 11 for position in range(past, past + count)]
    return Chunk(tokens, past, pages, slot, slot if write_slot is None else write_slot)


def rows(count):
    """One step of this many rows. One row is a decode."""
    return [([chunk(0)], [])] if count == 1 else [([], [chunk(0, count)])]


def relative_error(actual, expected):
    """Of the worst row."""
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)).max())


@dataclass
class Case:
    function: Callable
    widths: Sequence[int]
    steps: Sequence[tuple[list[Chunk], list[Chunk]]]  # the decodes and prefills of each
    tolerance: float
    make_input: Callable = lambda index, x: x  # given normal values

    def bind(self, device, rules=RULES):
        graph, store = fuse(trace(self.function, *self.widths), rules), Store(device)
        caches = {
            op: [
                torch.full(
                    (SLOTS * PAGES_EACH if c.paged else SLOTS, *s),
                    torch.nan,
                    dtype=c.dtype,
                    device=device.place,
                )
                for s in c.shapes
            ]
            for op in graph.ops()
            if (c := op.cache(device))
        }
        latest = torch.arange(SLOTS, dtype=torch.int32, device=device.place)
        for decodes, prefills in self.steps:
            bucket = bucket_for(len(decodes), sum(len(c.tokens) for c in prefills))
            batch = Batch(bucket, device, max_pages=PAGES_EACH, latest=latest)
            batch.load(decodes, prefills)
            plan = plan_memory(graph, bucket.rows, device)
            arena = torch.full((plan.size,), torch.nan, device=device.place)
            yield batch, bind(graph, Context(device, store, batch, caches), plan, arena)

    def run(self, device, rules=RULES):
        """The output of every row that is not padding."""
        outputs = []
        for step, (batch, bound) in enumerate(self.bind(device, rules)):
            live = [row for span, _ in batch.chunks for row in range(span.start, span.stop)]
            for i, x in enumerate(bound.inputs):
                x[live] = self.make_input(i, normal(len(live), x.shape[1], seed=10 * step + i + 1)).to(x)
            Segment(bound.launches, device).run()
            outputs.append(bound.outputs[0][live].cpu())
        return torch.cat(outputs)

    def error_on(self, device, rules=RULES):
        return relative_error(self.run(device, rules), self.run(CPU, rules=()))

"""Cases for the indexer and sparse attention, and for the other ops of `qwen4exp`."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ringlet.check.cases.attention import frequencies
from ringlet.check.cases.steps import DRAFTED, SHORT
from ringlet.check.harness.case import FP16, Case
from ringlet.check.harness.inputs import Step, chunk, random_gain, rows
from ringlet.check.harness.step_case import StepCase
from ringlet.graph.ops.attention import Attention, Rope
from ringlet.graph.ops.indexer import Indexer
from ringlet.graph.ops.streams import GateStreams, ReadStreams, WriteStreams
from ringlet.graph.trace import Rows, apply

# Each sequence ends one step inside a block, and a decode finishes one.
BLOCKS: list[Step] = [([], [chunk(0, 14), chunk(1, 3)]), ([chunk(1, 1, 3)], [chunk(0, 5, 14)])]


def indexer(heads: int, dim: int, count: int, block: int = 4) -> Indexer:
    return Indexer("index", heads, block, count, random_gain(dim), Rope(dim, frequencies(dim // 4), False))


def choice(op: Indexer, steps: Sequence[Step], **options: Any) -> StepCase:
    """The choice is the same for keys of any scale, so the cached keys are compared too."""
    widths = [op.heads * op.rope.dim, op.rope.dim]
    return StepCase(partial(apply, op), widths, steps, with_caches=True, **options)


def sparse(
    dim: int, count: int, steps: Sequence[Step], cache_type: str | None = None, **options: Any
) -> StepCase:
    index = indexer(4, 16, count)
    op = Attention("kv", 6, 2, dim, listed=index.width, key_type=cache_type, value_type=cache_type)

    def function(q: Rows, k: Rows, v: Rows, *indexing: Rows) -> Rows:
        return apply(op, q, k, v, apply(index, *indexing))

    return StepCase(function, [6 * dim, 2 * dim, 2 * dim, 64, 16], steps, tolerance=FP16, **options)


def all_tied(index: int, x: Tensor) -> Tensor:
    return x * index


def cases() -> Iterator[tuple[str, Case]]:
    yield "streams, read", StepCase(partial(apply, ReadStreams(3)), [3 * 530] * 2, rows(2))
    yield "streams, write", StepCase(partial(apply, WriteStreams(3)), [3 * 530, 3, 530], rows(2))
    yield "streams, gate", StepCase(partial(apply, GateStreams(3)), [3 * 70, 3 * 70, 70], rows(2))
    yield "indexer", choice(indexer(3, 24, 2), BLOCKS)
    yield "indexer, tied scores", choice(indexer(1, 16, 3), SHORT, make_input=all_tied)
    yield "sparse attention", sparse(64, 3, BLOCKS)
    yield "sparse attention, q8_0, two pages", sparse(256, 9, DRAFTED, "q8_0", demanding=True)
    long: list[Step] = [([], [chunk(0, 2300)]), ([chunk(0, 1, 2300)], [])]
    yield "indexer, 1150 blocks", choice(indexer(4, 128, 512, block=2), long, gpu_only=True)

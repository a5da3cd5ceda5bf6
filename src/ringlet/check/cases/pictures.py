"""Cases for what pictures need: M-RoPE, attention within ranges of keys, and the encoders' activations."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ringlet.backends.base import ScheduledSeq
from ringlet.check.cases.attention import frequencies
from ringlet.check.harness.case import FP16, Case
from ringlet.check.harness.inputs import Step, chunk, parameter, rows
from ringlet.check.harness.step_case import StepCase
from ringlet.graph.ops.attention import Attention, Rope
from ringlet.graph.ops.pictures import InsertPictures
from ringlet.graph.trace import Rows, apply, bias_gelu, clamp


def scattered(seq: ScheduledSeq) -> ScheduledSeq:
    return seq._replace(coordinates=np.random.RandomState(0).randint(0, 50, (len(seq.tokens), 3)))


def with_picture(seq: ScheduledSeq, start: int, stop: int) -> ScheduledSeq:
    """Let the tokens from position `start` to `stop` see each other."""
    at = seq.num_computed_tokens + np.arange(len(seq.tokens))
    stops = np.where((start <= at) & (at < stop), stop, at + 1)
    return scattered(seq)._replace(key_ranges=np.stack([0 * at, stops], 1))


def in_windows(*sizes: int) -> ScheduledSeq:
    ranges = np.stack([np.cumsum(sizes) - sizes, np.cumsum(sizes)], 1).repeat(sizes, 0)
    return scattered(chunk(0, sum(sizes)))._replace(key_ranges=ranges)


def attention(op: Attention, steps: Sequence[Step]) -> StepCase:
    rope = Rope(op.dim, frequencies(10), adjacent=False, axes=np.arange(10, dtype=np.int32) % 3)

    def function(q: Rows, k: Rows, v: Rows) -> Rows:
        return apply(op, apply(rope, q), apply(rope, k), v)

    return StepCase(function, [op.heads * op.dim, *[op.kv_heads * op.dim] * 2], steps, tolerance=FP16)


def cases() -> Iterator[tuple[str, Case]]:
    # The first picture is longer than the window and crosses a tile. The second lies in a short chunk.
    prompt: list[Step] = [
        ([], [with_picture(chunk(0, 140), 100, 135), chunk(1, 3)]),
        ([scattered(chunk(1, 1, 3))], [with_picture(chunk(0, 12, 140), 142, 150)]),
    ]
    text = Attention("kv", 2, 1, 32, ranged=True)
    yield "M-RoPE, pictures seen whole", attention(text, prompt)
    yield "M-RoPE, unfused, window", replace(attention(replace(text, window=20), prompt[:1]), fused=False)
    patches = Attention("kv", 1, 1, 72, causal=False, ranged=True)
    yield "windows of patches", attention(patches, [([], [in_windows(64, 24, 64, 4, 40)])])
    embedded = chunk(0, 9)._replace(pictures=[(1, np.zeros(3)), (6, np.zeros(1))])
    for adds in False, True:
        op = InsertPictures(adds)
        yield op.describe(2), StepCase(partial(apply, op), [1100] * 2, [([chunk(1, 1)], [embedded])])
    yield "bias + gelu", StepCase(lambda x: bias_gelu(x, parameter(77)), [77], rows(2))
    yield "clamp", StepCase(lambda x: clamp(x, -0.5, 0.7), [77], rows(2))

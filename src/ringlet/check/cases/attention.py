"""Cases for RoPE, and for attention over the paged KV cache."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ringlet.check.cases.steps import CROWD, DRAFTED, RAGGED, SHORT
from ringlet.check.harness.case import BF16, FP16, INT8, Case
from ringlet.check.harness.inputs import Step, chunk, parameter, random_gain, random_matrix
from ringlet.check.harness.step_case import StepCase
from ringlet.config import CACHE_TYPE_NAMES
from ringlet.graph.ops.attention import Attention, QueryScale, Rope
from ringlet.graph.trace import Rows, add_bias, apply, linear, norm, scale


def frequencies(pairs: int) -> np.ndarray:
    return (1e4 ** -(torch.arange(pairs) / pairs)).numpy()


def attention(
    heads: int,
    kv_heads: int,
    dim: int,
    pairs: int,
    steps: Sequence[Step],
    *,
    llama: bool,
    types: tuple[str, str] | tuple[None, None] = (None, None),
    **options: Any,
) -> StepCase:
    op = Attention("kv", heads, kv_heads, dim, key_type=types[0], value_type=types[1])
    rope = Rope(dim, frequencies(pairs), adjacent=llama)

    def function(q: Rows, k: Rows, v: Rows) -> Rows:
        if not llama:
            q, k = norm(q, random_gain(dim, 1)), norm(k, random_gain(dim, 2))
        return apply(op, apply(rope, q), apply(rope, k), v)

    widths = heads * dim, kv_heads * dim, kv_heads * dim
    return StepCase(function, widths, steps, tolerance=BF16 if "bf16" in types else FP16, **options)


def attention_with_everything() -> StepCase:
    """Use biases, sinks and a sliding window that starts inside a tile and leaves a whole page behind."""
    rope = Rope(64, frequencies(24), adjacent=False, magnitude=1.2)
    op = Attention("kv", 2, 1, 64, scale=0.1, window=21, sinks=2 + parameter(2))
    steps: list[Step] = [
        ([], [chunk(0, 80), chunk(1, 2)]),
        ([chunk(1, 1, 2)], [chunk(0, 10, 80)]),
        ([chunk(0, 1, 90)], []),
    ]

    def function(*qkv: Rows) -> Rows:
        q, k, v = (add_bias(x, parameter(x.width, seed=seed)) for seed, x in enumerate(qkv))
        return apply(op, apply(rope, norm(q, random_gain(64, 1))), apply(rope, k), v)

    return StepCase(function, [128, 64, 64], steps, tolerance=FP16)


def shared_cache(dim: int, steps: Sequence[Step], **options: Any) -> StepCase:
    """Norm k and v from one input, scale the queries, and then read the same cache with other queries."""
    rope = Rope(dim, frequencies(dim // 8), adjacent=False)
    op = Attention("kv", 2, 1, dim, query_scale=QueryScale(0.2, 4))

    def function(q: Rows, kv: Rows) -> Rows:
        k, v = (norm(kv, random_gain(dim, seed)) for seed in (1, 2))
        attended = apply(op, apply(rope, q), apply(rope, k), v)
        later = q + scale(attended, 0.01)  # The values resemble the keys, so more would make scores huge.
        return attended + apply(op, apply(rope, norm(later, random_gain(dim, 3))))

    return StepCase(function, [2 * dim, dim], steps, tolerance=FP16, **options)


def decode_after(tokens: int) -> list[Step]:
    return [([], [chunk(0, tokens)]), ([chunk(0, 1, tokens)], [])]


def into_matmul() -> StepCase:
    op, matrix = Attention("kv", 2, 1, 96), random_matrix("Q8_0", 40, 192)
    return StepCase(lambda *qkv: linear(apply(op, *qkv), matrix), [192, 96, 96], SHORT, tolerance=INT8)


def far_below_zero(index: int, x: Tensor) -> Tensor:
    """Set q and k so that every attention score is exactly -80,000."""
    if index < 2:
        x.zero_()[:, 2] = (800, -800)[index]
    return x


def cases() -> Iterator[tuple[str, Case]]:
    yield "attention, llama", attention(6, 2, 64, 32, RAGGED, llama=True)
    yield "attention, qwen35", attention(2, 1, 256, 32, RAGGED, llama=False, demanding=True)
    yield "attention, heads of 80", attention(2, 2, 80, 20, SHORT, llama=False)
    yield "attention, short chunks", attention(6, 1, 256, 32, DRAFTED, llama=False, demanding=True)
    yield "attention, uneven slices", attention(2, 2, 16, 8, decode_after(130), llama=True)
    yield "attention, 16 chunks", attention(1, 1, 64, 32, CROWD, llama=True)
    yield "attention, low scores", attention(1, 1, 64, 1, SHORT, llama=True, make_input=far_below_zero)
    yield "attention, biases, window and sinks", attention_with_everything()
    yield "attention, unfused", replace(attention_with_everything(), fused=False)
    yield "attention, into a matmul", replace(into_matmul(), repeats=True)
    yield "attention, shared cache", shared_cache(64, SHORT)
    yield "attention, heads of 512", shared_cache(512, RAGGED, demanding=True)
    yield "rope, adjacent pairs", StepCase(partial(apply, Rope(80, frequencies(20), True)), [160], SHORT)
    # The reference rounds its cache in the same way. Each type is tested once as keys and once as values.
    for types in pairwise([*CACHE_TYPE_NAMES, CACHE_TYPE_NAMES[0]]):
        name = "attention, {} keys, {} values".format(*types)
        yield name, attention(2, 1, 128, 16, SHORT, llama=True, types=types)
    for types in ("q8_0", "q8_0"), ("q5_1", "q4_0"):
        large = attention(6, 1, 256, 32, DRAFTED, llama=False, types=types, gpu_only=True)
        yield "attention, heads of 256, {} keys, {} values".format(*types), large
    deep = attention(8, 4, 256, 32, decode_after(4500), llama=False, types=("q8_0", "q8_0"), gpu_only=True)
    yield "attention, deep", deep
    wide = attention(16, 1, 512, 64, DRAFTED, llama=False, gpu_only=True, demanding=True)
    yield "attention, 16 heads of 512", wide
    far = attention(6, 2, 64, 32, RAGGED, llama=True, far=True, gpu_only=True, memory=10 << 30)
    yield "attention, past 32-bit offsets", far

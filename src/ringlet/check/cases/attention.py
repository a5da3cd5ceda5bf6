"""Attention over the paged cache."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ringlet.check.case import BF16, FP16, Case
from ringlet.check.cases.steps import CROWD, DRAFTED, RAGGED, SHORT
from ringlet.check.inputs import Step, chunk, normal, random_gain
from ringlet.check.step_case import StepCase
from ringlet.graph.trace import Rows, add_bias, attend
from ringlet.ops.flash_attention import Attention, Rope
from ringlet.settings import CACHE_TYPE_NAMES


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
    norms = (None, None) if llama else (random_gain(dim, 1), random_gain(dim, 2))
    op = Attention(heads, kv_heads, dim, Rope(1e4 ** -(torch.arange(pairs) / pairs), llama), *norms, *types)
    widths = heads * dim, kv_heads * dim, kv_heads * dim
    tolerance = BF16 if "bf16" in types else FP16
    return StepCase(lambda *qkv: attend(op, *qkv), widths, steps, tolerance=tolerance, **options)


def attention_with_everything() -> StepCase:
    """The window starts inside a tile, and leaves a whole page behind."""
    rope = Rope(1e4 ** -(torch.arange(24) / 24), False, magnitude=1.2)
    op = Attention(2, 1, 64, rope, random_gain(64, 1), scale=0.1, window=21, sinks=2 + normal(2))
    steps: list[Step] = [
        ([], [chunk(0, 80), chunk(1, 2)]),
        ([chunk(1, 1, 2)], [chunk(0, 10, 80)]),
        ([chunk(0, 1, 90)], []),
    ]

    def function(*qkv: Rows) -> Rows:
        return attend(op, *(add_bias(x, normal(x.width, seed=seed)) for seed, x in enumerate(qkv)))

    return StepCase(function, [128, 64, 64], steps, tolerance=FP16)


def far_below_zero(index: int, x: Tensor) -> Tensor:
    """Every score is exactly -80,000."""
    if index < 2:
        x.zero_()[:, 2] = (800, -800)[index]
    return x


def cases() -> Iterator[tuple[str, Case]]:
    yield "attention, llama", attention(6, 2, 64, 32, RAGGED, llama=True)
    yield "attention, qwen35", attention(2, 1, 256, 32, RAGGED, llama=False, demanding=True)
    yield "attention, heads of 80", attention(2, 2, 80, 20, SHORT, llama=False)
    yield "attention, short chunks", attention(6, 1, 256, 32, DRAFTED, llama=False, demanding=True)
    yield "attention, 16 chunks", attention(1, 1, 64, 32, CROWD, llama=True)
    yield "attention, low scores", attention(1, 1, 64, 1, SHORT, llama=True, make_input=far_below_zero)
    yield "attention, biases, window and sinks", attention_with_everything()
    # The reference rounds its cache in the same way. Each type is met once as keys and once as values.
    for types in pairwise([*CACHE_TYPE_NAMES, CACHE_TYPE_NAMES[0]]):
        yield (
            "attention, {} keys, {} values".format(*types),
            attention(2, 1, 128, 16, SHORT, llama=True, types=types),
        )
    for types in ("q8_0", "q8_0"), ("q5_1", "q4_0"):
        large = attention(6, 1, 256, 32, DRAFTED, llama=False, types=types, gpu_only=True)
        yield "attention, heads of 256, {} keys, {} values".format(*types), large
    far = attention(6, 2, 64, 32, RAGGED, llama=True, far=True, gpu_only=True, memory=10 << 30)
    yield "attention, past 32-bit offsets", far

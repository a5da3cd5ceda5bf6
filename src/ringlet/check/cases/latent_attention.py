"""Cases for latent attention, and for the matmuls by head on either side of it."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from ringlet.check.cases.attention import frequencies
from ringlet.check.cases.steps import DRAFTED, RAGGED, SHORT
from ringlet.check.harness.case import FP16, Case
from ringlet.check.harness.inputs import Step, chunk, random_gain, random_matrix, rows
from ringlet.check.harness.step_case import StepCase
from ringlet.graph.ops.attention import LatentAttention, Rope
from ringlet.graph.ops.matmul import BatchedMatmul
from ringlet.graph.trace import Rows, apply


def latent(
    heads: int, key: int, rank: int, steps: Sequence[Step], types: Sequence[str] = (), **options: Any
) -> StepCase:
    rope = Rope(key, frequencies(key // 2), adjacent=True)
    op = LatentAttention("kv", heads, rope, random_gain(rank), (key + rank) ** -0.5, *types)
    return StepCase(
        partial(apply, op), [heads * key, heads * rank, key, rank], steps, tolerance=FP16, **options
    )


def batched(type_name: str, heads: int, height: int, width: int, tokens: int, **options: Any) -> StepCase:
    def function(x: Rows) -> Rows:
        return apply(BatchedMatmul(random_matrix(type_name, heads * height, width), heads), x)

    return StepCase(function, [heads * width], rows(tokens), tolerance=FP16, **options)


def cases() -> Iterator[tuple[str, Case]]:
    yield "latent attention", latent(2, 16, 48, RAGGED)
    yield "latent attention, short chunks", latent(3, 16, 32, DRAFTED)
    yield "latent attention, 36 heads", latent(36, 16, 32, [*rows(1), ([chunk(0, 1, 1)], [])])
    yield "latent attention, rank 512", latent(2, 64, 512, SHORT, demanding=True)
    yield "latent attention, q8_0 keys, q4_1 latents", latent(2, 64, 128, SHORT, ("q8_0", "q4_1"))
    yield "latent attention, 20 heads of q8_0", latent(20, 64, 512, DRAFTED, ("q8_0", "q8_0"), gpu_only=True)
    yield "latent attention, 20 heads", latent(20, 64, 512, RAGGED, gpu_only=True)
    far = latent(2, 64, 512, RAGGED, far=True, gpu_only=True, memory=10 << 30)
    yield "latent attention, past 32-bit offsets", far
    yield "matmul by head, Q8_0", batched("Q8_0", 3, 80, 96, 1)
    yield "matmul by head, Q4_K", batched("Q4_K", 2, 32, 256, 70)
    yield "matmul by head, F16", batched("F16", 3, 16, 48, 5)

"""Cases for the ops with a recurrent state: the gated delta rule, its convolution, and the shift."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from ringlet.check.cases.steps import DRAFTED, MOVED, RAGGED
from ringlet.check.harness.case import FP16, Case
from ringlet.check.harness.inputs import Step, chunk, parameter, rows
from ringlet.check.harness.step_case import StepCase
from ringlet.graph.ops.ssm import CausalConv1d, DeltaRule, Shift
from ringlet.graph.trace import Rows, apply

# A long chunk, a decode, and a short chunk: each has a kernel of its own.
GROUPED: list[Step] = [([], [chunk(0, 18)]), ([chunk(0, 1, 18)], []), ([], [chunk(0, 2, 19)])]


def delta(
    key_heads: int, value_heads: int, dim: int, steps: Sequence[Step], *, rate: float = 0.2,
    grouped: bool = False, **options: Any,
) -> StepCase:  # fmt: skip
    rates, bias = -rate * np.exp(parameter(value_heads)), parameter(value_heads, seed=3)
    op = DeltaRule("delta", key_heads, value_heads, dim, rates, bias, 1e-6, grouped=grouped)
    conv = CausalConv1d("conv", parameter(4, op.channels) / 2)

    def function(qkv: Rows, alpha: Rows, beta: Rows) -> Rows:
        return apply(op, apply(conv, qkv), alpha, beta)

    options.setdefault("tolerance", FP16)
    return StepCase(function, [op.channels, value_heads, value_heads], steps, **options)


def shift(x: Rows) -> Rows:
    return apply(Shift("last", x.width), x)


def one_key_written_hard(index: int, x: Tensor) -> Tensor:
    """Make the worst input for the triangular solve, in which every entry under the diagonal is near 1."""
    x[:, :64] = x[0, :64].clone() + (6 if index == 2 else 0)
    return x


def decoding(count: int) -> list[Step]:
    return [([chunk(0, 1, past)], []) for past in range(count)]


def cases() -> Iterator[tuple[str, Case]]:
    yield "delta", delta(2, 4, 32, RAGGED)
    yield "delta, heads of 128", delta(1, 1, 128, RAGGED, demanding=True)
    yield "delta, between slots", delta(1, 2, 32, MOVED)
    yield "delta, short chunks", delta(1, 2, 16, DRAFTED)
    yield "delta, grouped heads", delta(2, 4, 16, GROUPED, grouped=True)
    yield "delta, steep decay", delta(1, 2, 32, rows(66), rate=30)
    # Here 64 terms cancel, so even the exact inverse, rounded to fp16, is 1% off.
    hard = delta(1, 1, 32, rows(130), rate=1e-4, tolerance=2e-2, make_input=one_key_written_hard)
    yield "delta, one key", hard
    # A state kept in 16 bits would be off by 1e-3 after its first step.
    yield "delta, state in fp32", delta(1, 1, 16, decoding(8), rate=1e-4, tolerance=1e-5)
    batched: list[Step] = [([chunk(i, 1, past) for i in range(3)], []) for past in range(2)]
    yield "delta, a batch of decodes", delta(1, 1, 32, batched)
    yield "delta, unfused", delta(1, 2, 32, MOVED, fused=False)
    plain_conv = CausalConv1d("conv", parameter(3, 48), silu=False)
    yield "convolution, no activation", StepCase(partial(apply, plain_conv), [48], DRAFTED)
    yield "shift", StepCase(shift, [1100], DRAFTED)
    yield "shift, between slots", StepCase(shift, [40], MOVED)
    yield "delta, past 32-bit offsets", delta(1, 1, 128, RAGGED, far=True, gpu_only=True, memory=11 << 30)

"""Cases for Mamba-2: its selective scan, and the norm over groups that follows it."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from ringlet.check.cases.delta import decoding
from ringlet.check.cases.steps import DRAFTED, MOVED, RAGGED, SHORT
from ringlet.check.harness.case import FP16, Case
from ringlet.check.harness.inputs import Step, parameter, rows
from ringlet.check.harness.step_case import StepCase
from ringlet.graph.ops.norm import GroupRMSNorm
from ringlet.graph.ops.ssm import CausalConv1d, SelectiveScan
from ringlet.graph.trace import Rows, apply, squared_relu


def scan(
    heads: int, groups: int, dim: int, state_dim: int, steps: Sequence[Step], *, rate: float = 0.1,
    **options: Any,
) -> StepCase:  # fmt: skip
    rates, bias, skip = -rate * np.exp(parameter(heads)), parameter(heads, seed=3), parameter(heads, seed=4)
    op = SelectiveScan("scan", heads, groups, dim, state_dim, rates, bias, skip)
    conv = CausalConv1d("conv", parameter(4, op.channels) / 2, bias=parameter(op.channels, seed=5))

    def function(mixed: Rows, time_steps: Rows, z: Rows) -> Rows:
        return apply(op, apply(conv, mixed), time_steps, z)

    options.setdefault("tolerance", 2 * FP16)  # In some of these narrow rows, the terms of C·B nearly cancel.
    return StepCase(function, [op.channels, heads, op.width], steps, **options)


def past_fp16(index: int, x: Tensor) -> Tensor:
    """Enlarge the inputs until the state, Δ x and C Bᵀ all exceed 65,504."""
    return x * (300, 1000, 1)[index]


def cases() -> Iterator[tuple[str, Case]]:
    yield "selective scan", scan(4, 2, 16, 32, RAGGED)
    yield "selective scan, states of 64 by 128", scan(1, 1, 64, 128, SHORT, demanding=True)
    yield "selective scan, heads of 48", scan(2, 1, 48, 16, DRAFTED)
    yield "selective scan, between slots", scan(2, 1, 16, 16, MOVED)
    yield "selective scan, steep decay", scan(2, 1, 16, 16, rows(66), rate=30)
    yield "selective scan, huge values", scan(2, 1, 16, 16, rows(66), rate=1e-5, make_input=past_fp16)
    yield "selective scan, state in fp32", scan(1, 1, 16, 16, decoding(6), rate=1e-4, tolerance=1e-5)
    yield "selective scan, unfused", scan(2, 2, 16, 16, SHORT, fused=False)
    far = scan(1, 1, 64, 128, RAGGED, far=True, gpu_only=True, memory=11 << 30)
    yield "selective scan, past 32-bit offsets", far
    yield "group norm", StepCase(partial(apply, GroupRMSNorm(parameter(3, 72), 1e-2)), [216], rows(3))
    yield "squared relu", StepCase(squared_relu, [200], rows(3))

"""RMSNorm over groups of columns."""

import triton
import triton.language as tl

from ringlet.backends.base import Launch
from ringlet.backends.common.context import Context, TensorList
from ringlet.backends.triton.core import lowers
from ringlet.backends.triton.core.intrinsics import pdl_launch_dependents, pdl_wait
from ringlet.backends.triton.core.launch import KernelLaunch
from ringlet.backends.triton.core.strided import Strided, load_row, store_row
from ringlet.graph.ops.norm import GroupRMSNorm


@triton.jit
def group_rms_norm(x: Strided, Weight: tl.tensor, out: Strided, eps: tl.tensor, WIDTH: tl.constexpr) -> None:
    """Normalize one group of one row."""
    row, within = tl.program_id(0), tl.arange(0, triton.next_power_of_2(WIDTH))
    columns, inside = tl.program_id(1) * WIDTH + within, within < WIDTH
    pdl_launch_dependents()
    weight = tl.load(Weight + columns, inside)
    pdl_wait()
    values = load_row(x, row, columns, inside)
    shrink = tl.rsqrt(tl.sum(values * values, 0) / WIDTH + eps)
    store_row(out, row, columns, values * shrink * weight, inside)


@lowers(GroupRMSNorm)
def lower(op: GroupRMSNorm, context: Context, inputs: TensorList, outputs: TensorList) -> list[Launch]:
    (x,), (out,), (groups, width) = inputs, outputs, op.weight.shape
    arguments = Strided.of(x), context.constant(op.weight), Strided.of(out), op.eps, width
    return [KernelLaunch(group_rms_norm, (len(x), groups), context.device, *arguments)]

"""LayerNorm. One program holds a whole row in its registers."""

import triton
import triton.language as tl

from ringlet.backends.base import Launch
from ringlet.backends.common.context import Context, TensorList
from ringlet.backends.triton.core import lowers
from ringlet.backends.triton.core.intrinsics import pdl_launch_dependents, pdl_wait
from ringlet.backends.triton.core.launch import KernelLaunch
from ringlet.backends.triton.core.strided import Strided, load_row, store_row
from ringlet.graph.ops.layer_norm import LayerNorm


@triton.jit
def layer_norm(
    x: Strided, residual: Strided, out: Strided, Weight: tl.tensor, Bias: tl.tensor, eps: tl.tensor,
    ADDS: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0), tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    pdl_launch_dependents()
    weight, bias = tl.load(Weight + columns, inside, 0.0), tl.load(Bias + columns, inside, 0.0)
    pdl_wait()
    values = load_row(x, row, columns, inside)
    if ADDS:
        values += load_row(residual, row, columns, inside)
    centred = tl.where(inside, values - tl.sum(values, 0) / WIDTH, 0.0)
    shrink = tl.rsqrt(tl.sum(centred * centred, 0) / WIDTH + eps)
    store_row(out, row, columns, centred * shrink * weight + bias, inside)


@lowers(LayerNorm)
def lower(op: LayerNorm, context: Context, inputs: TensorList, outputs: TensorList) -> list[Launch]:
    rows, width = outputs[0].shape
    operands = map(Strided.of, (inputs[0], inputs[-1], outputs[0]))
    parameters = context.constant(op.weight), context.constant(op.bias), op.eps
    shape = len(inputs) == 2, width, triton.next_power_of_2(width)
    return [KernelLaunch(layer_norm, (rows,), context.device, *operands, *parameters, *shape)]

"""The exact GELU activation."""

import triton
import triton.language as tl

from ringlet.backends.base import Launch
from ringlet.backends.common.context import Context, TensorList
from ringlet.backends.triton.core import lowers
from ringlet.backends.triton.core.intrinsics import pdl_launch_dependents, pdl_wait
from ringlet.backends.triton.core.launch import KernelLaunch
from ringlet.backends.triton.core.strided import Strided, load_row, store_row
from ringlet.graph.ops.gelu import Gelu

BLOCK = 1024


@triton.jit
def gelu(x: Strided, out: Strided, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pdl_launch_dependents()
    pdl_wait()
    values = load_row(x, row, columns, columns < WIDTH)
    store_row(out, row, columns, 0.5 * values * (1 + tl.erf(values * 0.707106781)), columns < WIDTH)


@lowers(Gelu)
def lower(op: Gelu, context: Context, inputs: TensorList, outputs: TensorList) -> list[Launch]:
    (x,), (out,) = inputs, outputs
    rows, width = x.shape
    grid = rows, triton.cdiv(width, BLOCK)
    return [KernelLaunch(gelu, grid, context.device, Strided.of(x), Strided.of(out), width, BLOCK)]

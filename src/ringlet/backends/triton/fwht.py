"""A binary op and a Hadamard transform from plain tensors to a plain tensor, at the speed of a copy.

No operand is rounded here, so a program need not keep to one row, and its tile is full however narrow
the rows are.
"""

import triton
import triton.language as tl
from torch import Tensor

from ringlet.backends.base import Launch
from ringlet.backends.common.arguments import FwhtProblem
from ringlet.backends.common.device import Device
from ringlet.backends.triton.core.epilogue import load_signs, rotate
from ringlet.backends.triton.core.intrinsics import pdl_launch_dependents, pdl_wait
from ringlet.backends.triton.core.launch import KernelLaunch
from ringlet.backends.triton.core.strided import Strided, load_row, store_row
from ringlet.backends.triton.elementwise import BINARY_OPS

WARP_ELEMENTS = 1024


@triton.jit(do_not_specialize=["count"])
def transform_blocks(
    first: Strided, last: Strided, FN: tl.constexpr, Signs: tl.tensor, out: Strided,
    count: tl.tensor, scale: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, SIGNS_LAST: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Transform one tile. A program writes only elements that it has loaded, so `out` may be an input."""
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    i = tl.arange(0, ROWS * COLUMNS)
    rows = (tl.program_id(0) // ACROSS).to(tl.int64) * ROWS + i // COLUMNS
    columns = tl.program_id(0) % ACROSS * COLUMNS + i % COLUMNS
    inside = (rows < count) & (columns < WIDTH)
    pdl_launch_dependents()
    pdl_wait()
    x = load_row(last, rows, columns, inside)
    if first is not None:
        x = FN(load_row(first, rows, columns, inside), x)
    rotated = rotate(x, load_signs(Signs, columns, WIDTH), BLOCK, SIGNS_LAST)
    store_row(out, rows, columns, rotated * scale, inside)


def bind(device: Device, p: FwhtProblem, out: Tensor) -> list[Launch]:
    (count, width), elements = out.shape, max(p.block, WARP_ELEMENTS)
    columns = min(max(width & -width, 64), elements)  # the widest that leaves no ragged tile
    rows = elements // columns
    launch = KernelLaunch(
        transform_blocks, (triton.cdiv(count, rows) * triton.cdiv(width, columns),), device,
        Strided.of_any(p.inputs[0]) if len(p.inputs) == 2 else None, Strided.of_any(p.inputs[-1]),
        BINARY_OPS[p.fn], p.signs, Strided.of_any(out), count, p.factor,
        width, p.block, p.signs_last, rows, columns, num_warps=elements // WARP_ELEMENTS,
    )  # fmt: skip
    return [launch]

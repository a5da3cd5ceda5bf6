"""A binary op and a Hadamard transform from plain tensors to a plain tensor, at the speed of a copy.

No operand is rounded here, so a program need not keep to one row, and its tile is full however narrow
the rows are.
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ringlet.backends.base import Launch
from ringlet.backends.common.device import Device
from ringlet.backends.triton.core.epilogue import rotate
from ringlet.backends.triton.core.intrinsics import pdl_launch_dependents, pdl_wait
from ringlet.backends.triton.core.launch import KernelLaunch
from ringlet.backends.triton.core.strided import Strided, load_row, store_row
from ringlet.backends.triton.elementwise import BINARY_OPS
from ringlet.graph.ops.elementwise import BinaryOp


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
    store_row(out, rows, columns, rotate(x, Signs, columns, WIDTH, BLOCK, SIGNS_LAST) * scale, inside)


class Tile(NamedTuple):
    elements: int
    warps: int


def pick_tile(block: int, itemsize: int) -> Tile:
    elements = max(block, 1024)
    return Tile(elements, elements // 1024)


def bind(
    device: Device, fn: BinaryOp, inputs: Sequence[Tensor], out: Tensor,
    signs: Tensor | None, block: int, scale: float, signs_last: bool,
) -> list[Launch]:  # fmt: skip
    (count, width), tile = out.shape, pick_tile(block, out.itemsize)
    columns = min(max(width & -width, 64), tile.elements)  # the widest that leaves no ragged tile
    rows = tile.elements // columns
    launch = KernelLaunch(
        transform_blocks, (triton.cdiv(count, rows) * triton.cdiv(width, columns),), device,
        Strided.of_any(inputs[0]) if len(inputs) == 2 else None, Strided.of_any(inputs[-1]),
        BINARY_OPS[fn], signs, Strided.of_any(out), count, scale,
        width, block, signs_last, rows, columns, num_warps=tile.warps,
    )  # fmt: skip
    return [launch]

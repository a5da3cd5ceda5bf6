"""A formula and a Hadamard transform from plain tensors to a plain tensor, at the speed of a copy.

No operand is rounded here, so a program need not keep to one row, and its tile is full however narrow
the rows are.
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ringlet.device import Device
from ringlet.ops.elementwise.gpu import FORMULAS
from ringlet.ops.intrinsics import await_previous, release_next
from ringlet.ops.kernel import KernelLaunch
from ringlet.ops.op import Launch
from ringlet.ops.sink.gpu import rotate
from ringlet.ops.strided import Strided, load_row, store_row


@triton.jit(do_not_specialize=["count"])
def transform_blocks(
    first: Strided, last: Strided, FORMULA: tl.constexpr, Signs: tl.tensor, out: Strided,
    count: tl.tensor, scale: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, SIGNS_LAST: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Each element that a program writes comes of its own loads, so `out` may be an input."""
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    i = tl.arange(0, ROWS * COLUMNS)
    rows = (tl.program_id(0) // ACROSS).to(tl.int64) * ROWS + i // COLUMNS
    columns = tl.program_id(0) % ACROSS * COLUMNS + i % COLUMNS
    inside = (rows < count) & (columns < WIDTH)
    release_next()
    await_previous()
    x = load_row(last, rows, columns, inside)
    if first is not None:
        x = FORMULA(load_row(first, rows, columns, inside), x)
    store_row(out, rows, columns, rotate(x, Signs, columns, WIDTH, BLOCK, SIGNS_LAST) * scale, inside)


class Tile(NamedTuple):
    elements: int
    warps: int


def pick_tile(block: int, itemsize: int) -> Tile:
    elements = max(block, 1024)
    return Tile(elements, elements // 1024)


def bind(
    device: Device, formula: str, inputs: Sequence[Tensor], out: Tensor,
    signs: Tensor | None, block: int, scale: float, signs_last: bool,
) -> list[Launch]:  # fmt: skip
    (count, width), tile = out.shape, pick_tile(block, out.itemsize)
    columns = min(max(width & -width, 64), tile.elements)  # the widest that leaves no ragged tile
    rows = tile.elements // columns
    launch = KernelLaunch(
        transform_blocks, (triton.cdiv(count, rows) * triton.cdiv(width, columns),), device,
        Strided.of_any(inputs[0]) if len(inputs) == 2 else None, Strided.of_any(inputs[-1]),
        FORMULAS[formula], signs, Strided.of_any(out), count, scale,
        width, block, signs_last, rows, columns, num_warps=tile.warps,
    )  # fmt: skip
    return [launch]

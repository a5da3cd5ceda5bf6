"""Forward substitution in bands of 16 rows: X[i] = A[i, i]⁻¹ (B[i] - Σ A[i, j] X[j]), over j < i.

Products are plain fp32. Matrix cores would need each operand split into parts to keep its bits, and that
takes more instructions than it saves.
"""

from typing import Any, NamedTuple, Self

import triton
import triton.language as tl
from torch import Tensor

from ringlet.backends.base import Launch
from ringlet.backends.common.device import Device
from ringlet.backends.triton.core import MAX_SYSTEM
from ringlet.backends.triton.core.intrinsics import pdl_launch_dependents, pdl_wait
from ringlet.backends.triton.core.inverse import invert_unit_lower
from ringlet.backends.triton.core.launch import KernelLaunch

BAND = tl.constexpr(16)  # the smallest side of a `tl.dot`
MAX_BANDS = tl.constexpr(MAX_SYSTEM // BAND.value)


class Matrices(NamedTuple):
    start: Any
    system_stride: Any
    row_stride: Any
    column_stride: Any

    @classmethod
    def of(cls, x: Tensor) -> Self:
        return cls(x, *x.stride())


@triton.jit
def _at(x: Matrices, system: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    within = rows.to(tl.int64) * x.row_stride + columns.to(tl.int64) * x.column_stride
    return x.start + system * x.system_stride + within


@triton.jit
def _load(x: Matrices, system: tl.tensor, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(_at(x, system, rows, columns), mask, 0.0).to(tl.float32)


@triton.jit
def _invert_diagonal(a: Matrices, system: tl.tensor, n: tl.tensor, UNIT: tl.constexpr) -> tl.tuple:
    """Invert the four diagonal blocks together. Past row `n` they are the identity."""
    first = tl.arange(0, MAX_BANDS)[:, None, None] * BAND
    rows, columns = first + tl.arange(0, BAND)[None, :, None], first + tl.arange(0, BAND)[None, None, :]
    blocks = _load(a, system, rows, columns, (rows < n) & (columns < n))
    if not UNIT:
        shrink = 1.0 / tl.sum(tl.where(rows == columns, tl.where(rows < n, blocks, 1.0), 0.0), 2)
        blocks *= shrink[:, :, None]
    inverses = invert_unit_lower(tl.where(rows > columns, blocks, 0.0), tl.float32)
    if not UNIT:
        inverses *= shrink[:, None, :]
    even, odd = tl.split(tl.reshape(tl.permute(inverses, [1, 2, 0]), [BAND, BAND, 2, 2]))
    evens, odds = tl.split(even), tl.split(odd)
    return evens[0], odds[0], evens[1], odds[1]


@triton.jit
def solve_bands(
    a: Matrices, b: Matrices, x: Matrices, n: tl.tensor, k: tl.tensor,
    UNIT: tl.constexpr, BANDS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Solve `COLUMNS` columns of one system in each program."""
    tiles = tl.cdiv(k, COLUMNS)
    system = (tl.program_id(0) // tiles).to(tl.int64)
    columns = tl.program_id(0) % tiles * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    down, across = tl.arange(0, BAND)[:, None], tl.arange(0, BAND)[None, :]
    pdl_launch_dependents()
    pdl_wait()
    sides: tl.tuple = ()
    below: tl.tuple = ()  # A[i, j], row by row
    for i in tl.static_range(BANDS):  # Loads come first, since none can move above a product's barrier.
        rows = down + i * BAND
        sides += (_load(b, system, rows, columns, (rows < n) & (columns < k)),)
        for j in tl.static_range(i):
            below += (_load(a, system, rows, across + j * BAND, rows < n),)
    inverses = _invert_diagonal(a, system, n, UNIT)
    solved: tl.tuple = ()
    for i in tl.static_range(BANDS):
        rows, rest = down + i * BAND, sides[i]
        for j in tl.static_range(i):
            rest = tl.dot(-below[i * (i - 1) // 2 + j], solved[j], rest, input_precision="ieee")
        solved += (tl.dot(inverses[i], rest, input_precision="ieee"),)
        tl.store(_at(x, system, rows, columns), solved[i], (rows < n) & (columns < k))


def bind(device: Device, a: Tensor, b: Tensor, x: Tensor, unit_diagonal: bool) -> list[Launch]:
    systems, n, k = x.shape
    # A wide tile shares the inverses. At 16 results a thread, shared memory is no bottleneck.
    columns = min(max(triton.next_power_of_2(k), 16), 128)
    launch = KernelLaunch(
        solve_bands, (systems * triton.cdiv(k, columns),), device, *map(Matrices.of, (a, b, x)), n, k,
        unit_diagonal, triton.cdiv(n, BAND.value), columns, num_warps=max(columns // 32, 2),
    )  # fmt: skip
    return [launch]

"""Signs, Hadamard and rounding, as the end of another kernel."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from ringlet.device import Device
from ringlet.ops.op import Context
from ringlet.ops.packed_matmul.orders import UNIT, count_units
from ringlet.ops.packed_matmul.policy import takes_int8, takes_woven
from ringlet.ops.sink import Form, Sink
from ringlet.ops.solve.inverse import log2

WOVEN_ROWS = tl.constexpr(8)


class Outlet(NamedTuple):
    """A sink as a kernel's argument. With `scales` it is an operand, and the type of `data` says which."""

    data: Any
    stride: Any  # from row to row
    scales: Any
    signs: Any
    BLOCK: tl.constexpr  # of the Hadamard transform
    INVERSE: tl.constexpr
    WOVEN: tl.constexpr

    @classmethod
    def plain(cls, out: Tensor) -> Self:
        return cls(out, out.stride(0), None, None, *map(tl.constexpr, (1, False, False)))


def carve(place: Tensor, form: Form, device: Device) -> tuple[Tensor, Tensor | None]:
    """An operand's values and scales, inside its fp32 place.

    Rows are fp16 with a scale each or, where the policy says so, int8 `[4 runs, units, 16]` in the
    weights' order with a scale for every 32.
    """
    rows, width = place.shape
    if form == Form.PLAIN or (form == Form.FLOAT_OPERAND and rows == 1):
        return place, None
    words = place.view(-1)
    if form.is_packed and takes_int8(device, rows, width):
        units = rows * count_units(width)
        return words[: units * UNIT // 4].view(torch.int8), words[units * UNIT // 4 :][: 2 * units]
    halves = (WOVEN_ROWS.value if is_woven(place, form, device) else rows) * width
    return words.view(torch.float16)[:halves], words[-(-halves // 8) * 4 :][:rows]


def is_woven(place: Tensor, form: Form, device: Device) -> bool:
    return form == Form.TWO_BIT_OPERAND and takes_woven(device, *place.shape)


@triton.jit
def woven(row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """`[slices, eighths of a unit, rows, 4 units, 8]`, so that a load of `thin_gemm` meets few lines."""
    return ((column // 256 * 8 + column // 8 % 8) * WOVEN_ROWS + row) * 32 + column // 64 % 4 * 8 + column % 8


def bind_outlet(context: Context, sink: Sink, place: Tensor) -> Outlet:
    signs = None
    if sink.rotation and (raw := sink.rotation.signs):
        signs = context.store.keep(
            raw, lambda: torch.frombuffer(bytearray(raw), dtype=torch.int8).to(place.device)
        )
    data, scales = carve(place, sink.form, context.device)
    facts = sink.block, sink.inverse, is_woven(place, sink.form, context.device)
    return Outlet(data, tl.constexpr(place.shape[1]), scales, signs, *map(tl.constexpr, facts))


class RowTiling(NamedTuple):
    columns: int
    programs: int  # that share a row
    warps: int


def tile_rows(rows: int, width: int, blocks: Iterable[int], device: Device) -> RowTiling:
    """Few rows are bound by latency, so each is spread over many programs. No tile cuts a block."""
    columns = max(min(triton.next_power_of_2(width), 1024), 128, *blocks)
    tiles = triton.cdiv(width, columns)
    programs = tiles if rows <= 16 else min(tiles, 4) if rows <= device.processors else 1
    return RowTiling(columns, programs, min(columns // 128, 8 if programs > 1 or columns > 1024 else 4))


@triton.jit
def hadamard(x: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Each stage adds and subtracts neighbours, then moves that index bit to the top of its block."""
    SIZE: tl.constexpr = x.shape[0]
    for _ in tl.static_range(log2(BLOCK)):
        a, b = tl.split(tl.reshape(x, [SIZE // BLOCK, BLOCK // 2, 2]))
        x = tl.reshape(tl.permute(tl.join(a + b, a - b), [0, 2, 1]), [SIZE])
    return x


@triton.jit
def rotate(
    x: tl.tensor, Signs: tl.tensor, columns: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, SIGNS_LAST: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Signs and Hadamard, which makes `x` longer by the root of `BLOCK`."""
    if SIGNS_LAST:
        x = hadamard(x, BLOCK)
    if Signs is not None:
        x *= tl.load(Signs + columns, columns < WIDTH, 1.0).to(tl.float32)
    if not SIGNS_LAST:
        x = hadamard(x, BLOCK)
    return x


@triton.jit
def half_scale(outlet: Outlet, peak: tl.tensor) -> tl.tensor:
    """A row's scale for fp16, given its largest magnitude before rotation: 1 wherever that is safe."""
    bound = peak * outlet.BLOCK**0.5
    safe = (bound < 60000.0) & ((peak > 1e-3) | (peak < 1e-30))
    return tl.where(safe, 1.0, bound / 32768.0)


@triton.jit
def _store_int8(outlet: Outlet, x: tl.tensor, row: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr) -> None:
    UNITS: tl.constexpr = (WIDTH + 63) // 64
    GROUPS: tl.constexpr = x.shape[0] // 32
    x = tl.reshape(x, [GROUPS, 32])
    scale = tl.max(tl.abs(x), 1, keep_dims=True) / 127.0
    codes = tl.floor(x / tl.maximum(scale, 1e-30) + 0.5).to(tl.int8)
    group, i = start // 32 + tl.arange(0, GROUPS)[:, None], tl.arange(0, 32)[None, :]
    unit, run, pair, lane, element = group // 2, group % 2 * 2 + i // 16, i // 8 % 2, i // 2 % 4, i % 2
    at = ((row * 4 + run) * UNITS + unit) * 16 + lane * 4 + pair * 2 + element
    tl.store(outlet.data + at, codes, unit < UNITS)
    tl.store(outlet.scales + row * 2 * UNITS + group, scale, unit < UNITS)


@triton.jit
def emit(
    outlet: Outlet, x: tl.tensor, row: tl.tensor, start: tl.tensor, scale: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Stores the columns of a row from `start` on. `x` is zero past the row's end; `scale` is for fp16."""
    columns = start + tl.arange(0, x.shape[0])
    x = rotate(x, outlet.signs, columns, WIDTH, outlet.BLOCK, outlet.INVERSE) * outlet.BLOCK**-0.5
    if outlet.data.dtype.element_ty == tl.int8:
        _store_int8(outlet, x, row, start, WIDTH)
    else:
        if outlet.scales is not None:
            x *= 1.0 / scale
            tl.store(outlet.scales + row, scale, start == 0)
        at = woven(row, columns) if outlet.WOVEN else row * outlet.stride + columns
        tl.store(outlet.data + at, x, columns < WIDTH)

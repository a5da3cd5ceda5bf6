"""Add + RMSNorm + weight, then each sink, in one launch."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ringlet.device import Device
from ringlet.ops.intrinsics import await_previous, release_next
from ringlet.ops.kernel import KernelLaunch
from ringlet.ops.norm import Norm
from ringlet.ops.op import Context, Launch
from ringlet.ops.sink.gpu import Outlet, RowTiling, bind_outlet, emit, half_scale, tile_rows
from ringlet.ops.strided import Strided, load_row, store_row


@triton.jit
def _load_sum(inputs: tl.tuple, row: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    x = load_row(inputs[0], row, columns, columns < WIDTH)
    if len(inputs) == 2:
        x += load_row(inputs[1], row, columns, columns < WIDTH)
    return x


@triton.jit
def _load_weight(Weight: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(Weight + columns, columns < WIDTH, 0.0).to(tl.float32)


@triton.jit
def add_rms_norm(
    inputs: tl.tuple, Weight: tl.tensor, outlets: tl.tuple, total: Strided, Live: tl.tensor, eps: tl.tensor,
    OUTLETS: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, PROGRAMS: tl.constexpr,
) -> None:  # fmt: skip
    """Every program measures the whole row, then writes its own tiles. A lone tile is read only once."""
    row = tl.program_id(0).to(tl.int64)
    release_next()
    live = tl.num_programs(0) if Live is None else tl.load(Live)
    await_previous()
    if row < live:
        squares, peaks = tl.zeros([COLUMNS], tl.float32), tl.zeros([COLUMNS], tl.float32)
        for first in tl.static_range(0, WIDTH, COLUMNS):
            every = first + tl.arange(0, COLUMNS)
            values = _load_sum(inputs, row, every, WIDTH)
            squares += values * values
            peaks = tl.maximum(peaks, tl.abs(values * _load_weight(Weight, every, WIDTH)))
        shrink = tl.rsqrt(tl.sum(squares, 0) / WIDTH + eps)
        peak = tl.max(peaks, 0) * shrink
        for start in range(tl.program_id(1) * COLUMNS if PROGRAMS > 1 else 0, WIDTH, PROGRAMS * COLUMNS):
            columns = start + tl.arange(0, COLUMNS)
            x = values if COLUMNS >= WIDTH else _load_sum(inputs, row, columns, WIDTH)
            normed = x * shrink * _load_weight(Weight, columns, WIDTH)
            if total is not None and PROGRAMS == 1:
                tl.debug_barrier()  # an output may take an input's place, which other warps may still read
            for i in tl.static_range(OUTLETS):
                emit(outlets[i], normed, row, start, half_scale(outlets[i], peak), WIDTH)
            if total is not None:
                store_row(total, row, columns, x, columns < WIDTH)


def tiling(op: Norm, rows: int, device: Device) -> RowTiling:
    return tile_rows(rows, op.gain.width, (sink.block for sink in op.sinks), device)


def bind(context: Context, op: Norm, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Launch]:
    rows, width = inputs[0].shape
    tile = tiling(op, rows, context.device)
    outlets = tuple(bind_outlet(context, sink, out) for sink, out in zip(op.sinks, outputs, strict=False))
    launch = KernelLaunch(
        add_rms_norm, (rows, tile.programs), context.device,
        tuple(map(Strided.of, inputs)), context.store.constant(op.gain.weight), outlets,
        Strided.of(outputs[-1]) if len(inputs) == 2 else None, context.batch.live, op.gain.eps,
        len(outlets), width, tile.columns, tile.programs, num_warps=tile.warps,
    )  # fmt: skip
    return [launch]


def tile_whole_rows(width: int, itemsize: int) -> RowTiling:
    """Many rows are bound by memory, so a program holds its row in registers wherever it fits."""
    columns = triton.next_power_of_2(width) if width <= 16384 else 8192
    return RowTiling(columns, 1, min(max(columns // 512, 1), 16))


def bind_tensors(
    device: Device, inputs: Sequence[Tensor], weight: Tensor, eps: float, normed: Tensor, summed: Tensor
) -> list[Launch]:
    """The same kernel over a caller's tensors. Either output may be an input."""
    rows, width = normed.shape
    tile = tile_whole_rows(width, normed.itemsize)
    launch = KernelLaunch(
        add_rms_norm, (rows, 1), device,
        tuple(map(Strided.of_any, inputs)), weight, (Outlet.plain(normed),), Strided.of_any(summed),
        None, eps, 1, width, tile.columns, 1, num_warps=tile.warps,
    )  # fmt: skip
    return [launch]

"""The residual add, RMSNorm and each epilogue, in one launch."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ringlet.backends.base import Launch
from ringlet.backends.common.context import Context, TensorList
from ringlet.backends.common.device import Device
from ringlet.backends.triton.core import lowers
from ringlet.backends.triton.core.epilogue import (
    EpilogueArgs,
    RowTiling,
    apply_epilogue,
    bind_epilogue,
    half_scale,
    load_signs,
    tile_rows,
)
from ringlet.backends.triton.core.intrinsics import pdl_launch_dependents, pdl_wait, prefetch
from ringlet.backends.triton.core.launch import EAGER_REGISTERS, KernelLaunch
from ringlet.backends.triton.core.strided import Strided, load_row, store_row
from ringlet.graph.memory import Needs
from ringlet.graph.ops.norm import RMSNorm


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
def _load_constants(
    Weight: tl.tensor, epilogues: tl.tuple, columns: tl.tensor, EPILOGUES: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    """Return the columns' weights, and then their signs in each epilogue."""
    constants: tl.tuple = (_load_weight(Weight, columns, WIDTH),)
    for i in tl.static_range(EPILOGUES):
        constants += (load_signs(epilogues[i].signs, columns, WIDTH),)
    return constants


@triton.jit
def add_rms_norm(
    inputs: tl.tuple, Weight: tl.tensor, epilogues: tl.tuple, total: Strided, Live: tl.tensor, eps: tl.tensor,
    EPILOGUES: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, PROGRAMS: tl.constexpr,
    FIRST: tl.constexpr = 0,
) -> None:  # fmt: skip
    """Normalize a row. Each program reduces all of it, then writes its tiles. A lone tile is read once."""
    program = tl.program_id(0) - FIRST
    row, own = (program // PROGRAMS).to(tl.int64), program % PROGRAMS * COLUMNS
    pdl_launch_dependents()
    live = tl.num_programs(0) if Live is None else tl.load(Live)
    ONE_EACH: tl.constexpr = PROGRAMS > 1 and PROGRAMS * COLUMNS >= WIDTH
    if PROGRAMS > 1:
        prefetch(Weight, WIDTH, WIDTH)
    if ONE_EACH:  # Few rows are latency-bound, so the tile's constants load before the wait.
        constants = _load_constants(Weight, epilogues, own + tl.arange(0, COLUMNS), EPILOGUES, WIDTH)
        if epilogues[EPILOGUES - 1].SWIZZLED:  # The int8 matmuls flush the residual from L2.
            for i in tl.static_range(len(inputs)):
                prefetch(inputs[i].start + row * inputs[i].STRIDE + own, WIDTH - own, COLUMNS)
    pdl_wait()
    if row < live:
        squares, peaks = tl.zeros([COLUMNS], tl.float32), tl.zeros([COLUMNS], tl.float32)
        for first in tl.static_range(0, WIDTH, COLUMNS):
            every = first + tl.arange(0, COLUMNS)
            values = _load_sum(inputs, row, every, WIDTH)
            squares += values * values
            peaks = tl.maximum(peaks, tl.abs(values * _load_weight(Weight, every, WIDTH)))
        shrink = tl.rsqrt(tl.sum(squares, 0) / WIDTH + eps)
        peak = tl.max(peaks, 0) * shrink
        for start in range(own if PROGRAMS > 1 else 0, WIDTH, PROGRAMS * COLUMNS):
            columns = start + tl.arange(0, COLUMNS)
            x = values if COLUMNS >= WIDTH else _load_sum(inputs, row, columns, WIDTH)
            factors = constants if ONE_EACH else _load_constants(Weight, epilogues, columns, EPILOGUES, WIDTH)
            normed = x * shrink * factors[0]
            if total is not None and PROGRAMS == 1:
                tl.debug_barrier()  # An output may overwrite an input that other warps still read.
            for i in tl.static_range(EPILOGUES):
                scale = half_scale(epilogues[i], peak)
                apply_epilogue(epilogues[i], normed, row, start, scale, WIDTH, factors[1 + i])
            if total is not None:
                store_row(total, row, columns, x, columns < WIDTH)


def tiling(op: RMSNorm, rows: int, device: Device) -> RowTiling:
    return tile_rows(rows, op.gain.width, [epilogue.block for epilogue in op.epilogues], device)


def _needs(op: RMSNorm, rows: int, device: Device) -> Needs:
    """Let the sum overwrite an input only if one program has the row, since each program reads all of it."""
    in_place = {(len(op.epilogues), 0), (len(op.epilogues), 1)}
    return Needs(in_place=frozenset(in_place if tiling(op, rows, device).programs == 1 else ()))


@lowers(RMSNorm, needs=_needs)
def lower(op: RMSNorm, context: Context, inputs: TensorList, outputs: Sequence[Any]) -> list[Launch]:
    rows, width = inputs[0].shape
    tile = tiling(op, rows, context.device)
    epilogues = tuple(map(partial(bind_epilogue, context), op.epilogues, outputs))
    launch = KernelLaunch(
        add_rms_norm, (rows * tile.programs,), context.device,
        tuple(map(Strided.of, inputs)), context.store.constant(op.gain.weight), epilogues,
        Strided.of(outputs[-1]) if len(inputs) == 2 else None, context.batch.live, op.gain.eps,
        len(epilogues), width, tile.columns, tile.programs, num_warps=tile.warps,
        maxnreg=EAGER_REGISTERS if tile.programs > 1 else None,
    )  # fmt: skip
    return [launch]


def bind_tensors(
    device: Device, inputs: TensorList, weight: Tensor, eps: float, normed: Tensor, summed: Tensor
) -> list[Launch]:
    """Bind `add_rms_norm` over a caller's tensors. Either output may be an input."""
    rows, width = normed.shape
    # Each row has one program, which holds it in registers if it fits. Many rows are memory-bound.
    columns = triton.next_power_of_2(width) if width <= 16384 else 8192
    launch = KernelLaunch(
        add_rms_norm, (rows,), device,
        tuple(map(Strided.of_any, inputs)), weight, (EpilogueArgs.plain(normed),), Strided.of_any(summed),
        None, eps, 1, width, columns, 1, num_warps=min(max(columns // 512, 1), 16),
    )  # fmt: skip
    return [launch]

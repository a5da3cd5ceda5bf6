"""One token times a matrix: bound by memory, so a thread takes whole units and never waits for another."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ringlet.device import Device
from ringlet.ops.intrinsics import await_previous, dp4a, load_pair, prefetch, release_next
from ringlet.ops.kernel import KernelLaunch
from ringlet.ops.op import Launch
from ringlet.ops.packed_matmul.decode import (
    Weights,
    codes_of,
    load_parts,
    load_sides,
    runs_per_scale,
    scale_of,
)


@triton.jit
def dot_units(
    w: Weights, parts: tl.tuple, sides: tl.tuple, X: tl.tensor, Scales: tl.tensor, unit: tl.tensor
) -> tl.tensor:
    RUNS: tl.constexpr = runs_per_scale(w.groups is not None, w.HAS_MIN)
    x_scales = load_pair(Scales + 2 * unit)
    total = tl.zeros(sides[0].shape, tl.float32)
    for first in tl.static_range(0, 4, RUNS):
        dots = tl.zeros(parts[0].shape, tl.int32)
        sums = tl.zeros([unit.shape[0], 1, 4], tl.int32)
        for run in tl.static_range(first, first + RUNS):
            x = tl.load(X + (run * w.UNITS + unit[:, :, None]) * 4 + tl.arange(0, 4)[None, None, :])
            dots = dp4a(codes_of(w, parts, run), x, dots)
            sums = dp4a(tl.full(x.shape, 0x01010101, tl.int32), x, sums)
        scale, bias = scale_of(w, sides, first)
        x_sum = tl.sum(sums, 2)
        product = scale * (tl.sum(dots, 2) - w.ZERO * x_sum)
        if w.HAS_MIN:
            product += bias * x_sum
        total += product * x_scales[first // 2]
    return total


@triton.jit
def packed_gemv(
    w: Weights, X: tl.tensor, Scales: tl.tensor, Y: tl.tensor,
    ROWS: tl.constexpr, UNITS: tl.constexpr, AHEAD: tl.constexpr, PREFETCH: tl.constexpr,
) -> None:  # fmt: skip
    ROW_WORDS: tl.constexpr = w.UNITS * w.BITS * 2
    STEPS: tl.constexpr = (w.UNITS + UNITS - 1) // UNITS
    first_row = tl.program_id(0) * ROWS
    rows = first_row + tl.arange(0, ROWS)
    row = tl.minimum(rows, w.rows - 1)[None, :]
    release_next()
    if PREFETCH:
        prefetch(
            w.codes + first_row.to(tl.int64) * ROW_WORDS, tl.minimum(w.rows - first_row, ROWS) * ROW_WORDS * 4
        )
    total = tl.zeros([UNITS, ROWS], tl.float32)
    loaded: tl.tuple = ()
    for step in tl.static_range(STEPS + AHEAD):
        if step < STEPS:
            unit = tl.minimum(step * UNITS + tl.arange(0, UNITS), w.UNITS - 1)[:, None]
            loaded += ((load_parts(w, row, unit), load_sides(w, row, unit, True), unit),)
        if step == AHEAD:
            await_previous()
        if step >= AHEAD:
            parts, sides, unit = loaded[step - AHEAD]
            inside = (step - AHEAD) * UNITS + tl.arange(0, UNITS)[:, None] < w.UNITS
            total += tl.where(inside, dot_units(w, parts, sides, X, Scales, unit), 0.0)
    tl.store(Y + rows, tl.sum(total, 0), rows < w.rows)


@triton.jit
def float_gemv(w: Weights, X: tl.tensor, Y: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    starts = tl.minimum(rows, w.rows - 1).to(tl.int64)[:, None] * w.WIDTH
    release_next()
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in tl.static_range(0, w.WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        weights = tl.load(w.codes + starts + columns, columns < w.WIDTH, 0.0)
        if start == 0:
            await_previous()
        total += weights.to(tl.float32) * tl.load(X + columns, columns < w.WIDTH, 0.0)
    tl.store(Y + rows, tl.sum(total, 1), rows < w.rows)


class Tile(NamedTuple):
    rows: int
    units: int
    warps: int
    ahead: int = 0
    prefetch: bool = True


def packed_tile(w: Weights, device: Device) -> Tile:
    return Tile(4, 32, 1) if w.rows > 8192 else Tile(4, 64, 2)


def bind_packed(device: Device, w: Weights, x: Tensor, scales: Tensor, y: Tensor) -> list[Launch]:
    tile = packed_tile(w, device)
    grid = (triton.cdiv(w.rows, tile.rows),)
    return [
        KernelLaunch(
            packed_gemv,
            grid,
            device,
            w,
            x,
            scales,
            y,
            tile.rows,
            tile.units,
            tile.ahead,
            tile.prefetch,
            num_warps=tile.warps,
        )
    ]


def bind_float(device: Device, w: Weights, x: Tensor, y: Tensor) -> list[Launch]:
    """A short matrix is bound by latency: each row gets a program that loads all of it at once."""
    rows, most_columns = (1, 8192) if w.rows < 8 * device.processors else (4, 1024)
    columns = min(triton.next_power_of_2(w.WIDTH.value), most_columns)
    warps = min(max(columns // 256, 1), 8)
    return [
        KernelLaunch(
            float_gemv, (triton.cdiv(w.rows, rows),), device, w, x, y, rows, columns, num_warps=warps
        )
    ]

"""The GEMV for one token. It is memory-bound, so a thread takes whole units and never waits for another."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ringlet.backends.base import Launch
from ringlet.backends.common.device import Device
from ringlet.backends.triton.core.intrinsics import (
    dp4a,
    fence_loads,
    laid_out_like,
    load_pair,
    pdl_launch_dependents,
    pdl_wait,
    prefetch,
    share_table,
)
from ringlet.backends.triton.core.launch import EAGER_REGISTERS, KernelLaunch
from ringlet.backends.triton.matmul.decode import (
    Weights,
    codes_in_place,
    load_floats,
    load_parts,
    load_sides,
    scale_of,
)
from ringlet.backends.triton.matmul.decoders import place_of

PACKED_ROWS = 4  # weight rows per program
PREFETCHED_BYTES = 16 << 20  # Fetching more early delays the kernels before by as much as it gains.


@triton.jit
def _lanes(words: tl.tensor) -> tl.tuple:
    even, odd = tl.split(tl.reshape(words, [words.shape[0], words.shape[1], 2, 2]))
    return tl.split(even) + tl.split(odd)


@triton.jit
def _dot_lanes(unsigned: tl.tensor, signed: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Add the dot product of the four words on the last axis to `total`, by one chain of dp4a."""
    a, b = _lanes(unsigned), _lanes(signed)
    for lane in tl.static_range(4):
        total = dp4a(a[lane], b[lane], total)
    return total


@triton.jit
def _dot_run(w: Weights, parts: tl.tuple, RUN: tl.constexpr, x: tl.tensor, total: tl.tensor) -> tl.tensor:
    codes = codes_in_place(w, parts, RUN)
    if len(parts[0].shape) == 2:  # These parts were loaded by assembly, a word for each unit.
        codes = laid_out_like(codes, x)
    return _dot_lanes(codes, x, total)


@triton.jit
def dot_units(
    w: Weights, parts: tl.tuple, sides: tl.tuple, X: tl.tensor, Scales: tl.tensor, unit: tl.tensor
) -> tl.tensor:
    """Dot units of weights with int8 X. To save arithmetic, codes are masked in place and sums shifted."""
    RUNS: tl.constexpr = 1 if w.GROUP == 16 else 2  # runs summed as integers; x has a scale per two
    x_scales = load_pair(Scales + 2 * unit)
    total = tl.zeros(sides[0].shape, tl.float32)
    xs: tl.tuple = ()
    for run in tl.static_range(4):
        xs += (tl.load(X + (run * w.UNITS + unit[:, :, None]) * 4 + tl.arange(0, 4)[None, None, :]),)
    for first in tl.static_range(0, 4, RUNS):
        x_sum = tl.zeros(unit.shape, tl.int32)
        for run in tl.static_range(first, first + RUNS):
            x_sum = _dot_lanes(tl.full(xs[0].shape, 0x01010101, tl.int32), xs[run], x_sum)
        dots = x_sum * (-w.ZERO * 2 ** place_of(w.BITS, first))
        if RUNS == 2:
            later = _dot_run(w, parts, first + 1, xs[first + 1], 0)
            dots += later >> place_of(w.BITS, first + 1) - place_of(w.BITS, first)
        dots = _dot_run(w, parts, first, xs[first], dots)
        scale, bias = scale_of(w, sides, first)
        total += scale * (dots * (x_scales[first // 2] * 0.5 ** place_of(w.BITS, first)))
        if w.HAS_MIN:
            total += bias * (x_sum * x_scales[first // 2])
    return total


@triton.jit
def _load_units(w: Weights, row: tl.tensor, units: tl.tensor, grid: tl.tensor) -> tl.tuple:
    unit = tl.minimum(units, w.UNITS - 1)
    return load_parts(w, row, unit, True, grid), load_sides(w, row, unit, True)


@triton.jit
def packed_gemv(
    w: Weights, X: tl.tensor, Scales: tl.tensor, Y: tl.tensor,
    ROWS: tl.constexpr, UNITS: tl.constexpr, TEAMS: tl.constexpr, AHEAD: tl.constexpr,
    EARLY: tl.constexpr, PREFETCH: tl.constexpr, FIRST: tl.constexpr = 0,
) -> None:  # fmt: skip
    """Multiply one int8 token by packed weights. A team of `UNITS` threads takes `ROWS` rows.

    With `AHEAD`, each step's weights load during the step before. Those of `EARLY` steps load while earlier
    kernels run, and with `PREFETCH` all of the rows' codes then come into the L2 cache.
    """
    threads, first_row = tl.arange(0, TEAMS * UNITS)[:, None], (tl.program_id(0) - FIRST) * TEAMS * ROWS
    row = first_row + tl.arange(0, ROWS)[None, :]
    if TEAMS > 1:
        row += threads // UNITS * ROWS
    row = tl.minimum(row, w.rows - 1)
    pdl_launch_dependents()
    grid = share_table(w.grid, 256 * 2**w.HIGH_BITS, TEAMS * UNITS) if w.grid is not None else None
    total = tl.zeros([TEAMS * UNITS, ROWS], tl.float32)
    STEPS: tl.constexpr = triton.cdiv(w.UNITS, UNITS)
    loaded: tl.tuple = ()
    for step in tl.static_range(EARLY):
        loaded += (_load_units(w, row, step * UNITS + threads % UNITS, grid),)
    if PREFETCH:
        words = tl.minimum(w.rows - first_row, ROWS) * w.ROW_WORDS
        prefetch(w.codes + first_row * w.ROW_WORDS, words, ROWS * w.ROW_WORDS)
    pdl_wait()
    for step in tl.static_range(STEPS):
        for later in tl.static_range(len(loaded), min(step + 1 + AHEAD, STEPS)):
            loaded += (_load_units(w, row, later * UNITS + threads % UNITS, grid),)
        if AHEAD and step + 1 < STEPS:
            fence_loads()
        parts, sides = loaded[step]
        units = step * UNITS + threads % UNITS
        unit = tl.minimum(units, w.UNITS - 1)
        total += tl.where(units < w.UNITS, dot_units(w, parts, sides, X, Scales, unit), 0.0)
    rows = first_row + tl.arange(0, TEAMS)[:, None] * ROWS + tl.arange(0, ROWS)[None, :]
    tl.store(Y + rows, tl.sum(tl.reshape(total, [TEAMS, UNITS, ROWS]), 1), rows < w.rows)


@triton.jit
def float_gemv(
    w: Weights, X: tl.tensor, Scales: tl.tensor, Y: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    FIRST: tl.constexpr = 0,
) -> None:  # fmt: skip
    """Multiply by float weights. With `Scales` there are several fp16 tokens, each with its own programs."""
    token, first_row = tl.program_id(1), (tl.program_id(0) - FIRST) * ROWS
    rows = first_row + tl.arange(0, ROWS)
    starts = tl.minimum(rows, w.rows - 1).to(tl.int64)[:, None] * w.WIDTH
    pdl_launch_dependents()
    if ROWS == 1 and COLUMNS < w.WIDTH:
        prefetch(w.codes + first_row * w.WIDTH, w.WIDTH, w.WIDTH)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in tl.static_range(0, w.WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        weights = load_floats(w, starts + columns, columns < w.WIDTH)
        if start == 0:
            pdl_wait()
        total += weights.to(tl.float32) * tl.load(X + token * w.WIDTH + columns, columns < w.WIDTH, 0.0)
    scale = 1.0 if Scales is None else tl.load(Scales + token)
    tl.store(Y + token * w.rows + rows, tl.sum(total, 1) * scale, rows < w.rows)


class Tile(NamedTuple):
    rows: int
    units: int
    warps: int


def _is_short(w: Weights, device: Device) -> bool:
    """Tell whether a matrix has too few rows to fill the device with programs of one warp."""
    return bool(w.rows <= 64 * device.processors)


def _is_worth_prefetching(w: Weights) -> bool:
    """Pick out the output projections by their shape. The memory idles for several kernels before them."""
    return bool(w.rows <= w.WIDTH.value <= 2 * w.rows and w.codes.nbytes <= PREFETCHED_BYTES)


def packed_tile(w: Weights, device: Device) -> Tile:
    """Give each thread a unit. A second warp shares the long rows of a short matrix, to fill the device."""
    warps = 2 if _is_short(w, device) and w.UNITS.value > 128 else 1
    return Tile(PACKED_ROWS, warps * device.target.lanes, warps)


def bind_packed(device: Device, w: Weights, x: Tensor, scales: Tensor, y: Tensor) -> list[Launch]:
    """Bind the packed GEMV. A grid's codebook goes to shared memory, so many teams share a program."""

    def bind(rows: int, units: int, teams: int = 1) -> KernelLaunch:
        grid, warps = (triton.cdiv(w.rows, rows * teams),), units * teams // device.target.lanes
        # Two warps on codes of 4 bits or more have enough loads in flight without looking ahead.
        ahead = (
            teams == 1 and w.UNITS.value > 2 * units and (warps == 1 or w.ROW_WORDS.value < 8 * w.UNITS.value)
        )
        starts_early = teams == 1 and _is_short(w, device) and device.overlaps_launches
        early = 2 if starts_early and ahead and w.ROW_WORDS.value <= 4 * w.UNITS.value else 1
        prefetches = starts_early and w.UNITS.value > early * units and _is_worth_prefetching(w)
        launch = KernelLaunch(
            packed_gemv, grid, device, w, x, scales, y, rows, units, teams, ahead, early, prefetches,
            num_warps=warps, maxnreg=EAGER_REGISTERS if early > 1 else None,
        )  # fmt: skip
        return launch.fusable()

    if w.grid is not None:
        return [bind(PACKED_ROWS // 2, 16, 16)]
    rows, units, warps = packed_tile(w, device)
    launch = bind(rows, units)
    if warps == 1 and w.rows <= 16 * device.processors and w.UNITS.value > units:
        narrow, launch = launch, bind(rows, 2 * units)  # Alone, so few warps would leave the device idle.
        launch.as_part = narrow.as_part
    return [launch]


def bind_float(device: Device, w: Weights, x: Tensor, scales: Tensor | None, y: Tensor) -> list[Launch]:
    """Bind the float GEMV. A short matrix is latency-bound, so one program loads each row all at once."""

    def bind(rows: int, max_columns: int, max_warps: int) -> KernelLaunch:
        columns = min(triton.next_power_of_2(w.WIDTH.value), max_columns)
        grid, warps = (triton.cdiv(w.rows, rows), len(y)), min(max(columns // 256, 1), max_warps)
        return KernelLaunch(float_gemv, grid, device, w, x, scales, y, rows, columns, num_warps=warps)

    if w.rows >= 8 * device.processors:
        return [bind(4, 1024, 8)]
    launch = bind(1, 8192, 8)
    launch.as_part = bind(1, 512, 1).fusable().as_part
    return [launch]

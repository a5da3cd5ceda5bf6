"""The GEMV for one token and packed weights. A thread takes whole units and never waits for another."""

from typing import NamedTuple, Self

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
    load_parts,
    load_sides,
    scale_of,
)
from ringlet.backends.triton.matmul.decoders import place_of

PACKED_ROWS = 4  # weight rows per team
TEAMS = 4  # Teams share a program, since an H100 starts only one program every 1.2 ns.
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


class Tile(NamedTuple):
    """A program has `TEAMS` teams. A team takes `ROWS` rows, and each of its threads a unit in each step."""

    ROWS: tl.constexpr
    THREADS: tl.constexpr
    TEAMS: tl.constexpr
    RAGGED: tl.constexpr  # whether the last program passes the end of the matrix
    EARLY: tl.constexpr  # steps whose weights load while earlier kernels run
    AHEAD: tl.constexpr  # whether a step's weights load during the step before
    PREFETCH: tl.constexpr  # whether all the rows' codes come into the L2 cache while earlier kernels run

    @classmethod
    def of(
        cls, w: Weights, rows: int, threads: int, teams: int, early: int = 1, ahead: bool = False,
        prefetches: bool = False,
    ) -> Self:  # fmt: skip
        ragged = w.rows % (teams * rows) > 0
        return cls(*map(tl.constexpr, (rows, threads, teams, ragged, early, ahead, prefetches)))


@triton.constexpr_function
def _rows_of_thread(rows: int, threads: int, units_left: int) -> int:
    """A last step may have fewer units than threads. The threads that share a unit then divide its rows."""
    return min(max(rows * triton.next_power_of_2(units_left) // threads, 1), rows)


@triton.jit
def _locate(w: Weights, tile: Tile, first_row: tl.tensor, STEP: tl.constexpr) -> tl.tuple:
    """Return each thread's rows and unit in a step, and which share of its team's rows those are."""
    ROWS: tl.constexpr = _rows_of_thread(tile.ROWS, tile.THREADS, w.UNITS - STEP * tile.THREADS)
    UNITS: tl.constexpr = tile.THREADS * ROWS // tile.ROWS
    threads = tl.arange(0, tile.TEAMS * tile.THREADS)[:, None]
    row = first_row + tl.arange(0, ROWS)[None, :]
    if tile.TEAMS * tile.THREADS > UNITS:
        row += threads // UNITS * ROWS
    if tile.RAGGED:
        row = tl.minimum(row, w.rows - 1)
    return row, STEP * tile.THREADS + threads % UNITS, threads % tile.THREADS // UNITS


@triton.jit
def _load_step(w: Weights, tile: Tile, first_row: tl.tensor, grid: tl.tensor, STEP: tl.constexpr) -> tl.tuple:
    row, units, _ = _locate(w, tile, first_row, STEP)
    unit = tl.minimum(units, w.UNITS - 1)
    return load_parts(w, row, unit, True, grid), load_sides(w, row, unit, True)


@triton.jit
def _dot_step(
    w: Weights, tile: Tile, loaded: tl.tuple, X: tl.tensor, Scales: tl.tensor, STEP: tl.constexpr
) -> tl.tensor:
    """Return a step's products as `[threads, ROWS]`, with zero in the rows that a thread did not take."""
    _, units, share = _locate(w, tile, 0, STEP)
    dots = dot_units(w, loaded[0], loaded[1], X, Scales, tl.minimum(units, w.UNITS - 1))
    dots = tl.where(units < w.UNITS, dots, 0.0)
    if dots.shape[1] < tile.ROWS:
        is_own = share[:, :, None] == tl.arange(0, tile.ROWS // dots.shape[1])[None, :, None]
        dots = tl.reshape(tl.where(is_own, dots[:, None, :], 0.0), [dots.shape[0], tile.ROWS])
    return dots


@triton.jit
def packed_gemv(
    w: Weights, tile: Tile, X: tl.tensor, Scales: tl.tensor, Y: tl.tensor, FIRST: tl.constexpr = 0
) -> None:
    """Multiply one int8 token by packed weights."""
    ROWS: tl.constexpr = tile.TEAMS * tile.ROWS
    THREADS: tl.constexpr = tile.TEAMS * tile.THREADS
    STEPS: tl.constexpr = triton.cdiv(w.UNITS, tile.THREADS)
    first_row = (tl.program_id(0) - FIRST).to(tl.int64) * ROWS
    pdl_launch_dependents()
    grid = share_table(w.grid, 256 * 2**w.HIGH_BITS, THREADS) if w.grid is not None else None
    loaded: tl.tuple = ()
    for step in tl.static_range(tile.EARLY):
        loaded += (_load_step(w, tile, first_row, grid, step),)
    if tile.PREFETCH:
        words = tl.minimum(w.rows - first_row.to(tl.int32), ROWS) * w.ROW_WORDS
        prefetch(w.codes + first_row * w.ROW_WORDS, words, ROWS * w.ROW_WORDS)
    pdl_wait()
    total = tl.zeros([THREADS, tile.ROWS], tl.float32)
    for step in tl.static_range(STEPS):
        for later in tl.static_range(len(loaded), min(step + 1 + tile.AHEAD, STEPS)):
            loaded += (_load_step(w, tile, first_row, grid, later),)
        if tile.AHEAD and step + 1 < STEPS:
            fence_loads()
        total += _dot_step(w, tile, loaded[step], X, Scales, step)
    rows = first_row + tl.arange(0, tile.TEAMS)[:, None] * tile.ROWS + tl.arange(0, tile.ROWS)[None, :]
    tl.store(Y + rows, tl.sum(tl.reshape(total, [tile.TEAMS, tile.THREADS, tile.ROWS]), 1), rows < w.rows)


def _is_short(w: Weights, device: Device) -> bool:
    """Tell whether a matrix has too few rows to fill the device with teams of one warp."""
    return bool(w.rows <= 64 * device.processors)


def _is_worth_prefetching(w: Weights) -> bool:
    """Pick out the output projections by their shape. The memory idles for several kernels before them."""
    return bool(w.rows <= w.WIDTH.value <= 2 * w.rows and w.codes.nbytes <= PREFETCHED_BYTES)


def _count_bits(w: Weights) -> float:
    """Return the bits of a code. With fewer than two, arithmetic bounds the GEMV and not the memory."""
    return float(w.ROW_WORDS.value / w.UNITS.value / 2)


def is_long_stream(w: Weights, device: Device) -> bool:
    """Tell whether the memory bounds this GEMV for several waves of programs, on a card that can prefetch."""
    is_large = w.codes.nbytes > PREFETCHED_BYTES and not _is_short(w, device)
    return device.overlaps_launches and is_large and _count_bits(w) >= 2 and w.grid is None


def warps_of_row(w: Weights, device: Device) -> int:
    """A second warp shares the long rows of a short matrix, to fill the device."""
    return 2 if _is_short(w, device) and w.UNITS.value > 128 else 1


def _pick_tile(w: Weights, device: Device, warps: int, teams: int) -> Tile:
    """Choose how far the loads run ahead, for teams of so many `warps`."""
    threads, bits = warps * device.target.lanes, _count_bits(w)
    steps = triton.cdiv(w.UNITS.value, threads)
    early, prefetches = 1, False
    if device.overlaps_launches and _is_short(w, device):
        early = 2 if steps > 2 and bits <= 2 else 1
        prefetches = steps > early and _is_worth_prefetching(w)
    elif device.overlaps_launches and bits < 2:
        early = min(steps, 3)
    # Wide codes have enough loads in flight with a second warp, or with a prefetch.
    ahead = steps > 2 and (bits < 4 or (warps == 1 and not prefetches))
    return Tile.of(w, PACKED_ROWS, threads, teams, early, ahead, prefetches)


def _count_registers(w: Weights, tile: Tile) -> int:
    """Return the most registers that a thread may take. At 80 or 168, a processor holds three programs."""
    if w.grid is not None:
        return 80
    return 168 if tile.AHEAD and _count_bits(w) >= 4 else EAGER_REGISTERS  # With fewer, wide codes spill.


def _bind_tile(device: Device, w: Weights, tile: Tile, *operands: Tensor) -> KernelLaunch:
    rows, threads, teams = (size.value for size in tile[:3])
    return KernelLaunch(
        packed_gemv, (triton.cdiv(w.rows, teams * rows),), device, w, tile, *operands,
        num_warps=teams * threads // device.target.lanes, maxnreg=_count_registers(w, tile),
    )  # fmt: skip


def bind(device: Device, w: Weights, x: Tensor, scales: Tensor, y: Tensor) -> list[Launch]:
    def bind_teams(teams: int, warps: int) -> KernelLaunch:
        return _bind_tile(device, w, _pick_tile(w, device, warps, teams), x, scales, y)

    if w.grid is not None:  # A grid's codebook goes to shared memory, so many teams share a program.
        return [_bind_tile(device, w, Tile.of(w, PACKED_ROWS // 2, 32, 8, ahead=True), x, scales, y)]
    warps = warps_of_row(w, device)
    if w.rows > PACKED_ROWS * TEAMS * device.processors:
        # On AMD the scales cross shared memory, which with several warps would take barriers.
        launch = bind_teams(TEAMS if device.target.capability else 1, warps)
        return [launch.fusable(bind_teams(1, warps), launch)]
    # Alone, so few teams of one warp would leave the device idle.
    return [bind_teams(1, 2 if w.UNITS.value > device.target.lanes else 1).fusable(bind_teams(1, warps))]

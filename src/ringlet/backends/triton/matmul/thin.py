"""The matmul of up to 8 tokens by 2-bit weights, as in speculative decoding, where `gemm` unpacks too slowly.

As in `gemv` a thread loads whole units, and nothing goes through shared memory until the end. A quad's four
units are a *slice*, which a warp multiplies by `mma`. A program's warps share the slices of 16 rows.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ringlet.backends.base import Launch
from ringlet.backends.common.context import Context
from ringlet.backends.triton.core import warp
from ringlet.backends.triton.core.epilogue import swizzled
from ringlet.backends.triton.core.intrinsics import load_pair, pdl_launch_dependents, pdl_wait, pick_bytes
from ringlet.backends.triton.core.launch import KernelLaunch
from ringlet.backends.triton.matmul.decode import Weights


@triton.jit
def _load_units(w: Weights, row: tl.tensor, unit: tl.tensor, LATER: tl.constexpr) -> tl.tuple:
    """Load the codes and scale of `unit + LATER` in a thread's two rows. Past the end, the scale is zero."""
    SHARING: tl.constexpr = w.BLOCK // 64
    units: tl.tuple = ()
    for i in tl.static_range(2):
        own, wanted = tl.minimum(row + 8 * i, w.rows - 1).to(tl.int64), unit < w.UNITS - LATER
        Codes = w.codes + (own * w.ROW_WORDS + unit * 4) + LATER * 4
        Scale = w.blocks + (own * (w.UNITS // SHARING) + unit // SHARING) + LATER // SHARING
        units += ((warp.load_four(Codes, wanted, True), warp.load_half(Scale, wanted)),)  # Codes bypass L1.
    return units


@triton.jit
def _load_run(w: Weights, X: tl.tensor, unit: tl.tensor, RUN: tl.constexpr) -> tl.tuple:
    """Load the 16 activations that meet one run of a unit's codes, as two eighths of the unit."""
    X += tl.minimum(unit >> 2, w.UNITS // 4 - 1) * (swizzled(0, 256) // 2)
    early, late = X + swizzled(0, 16 * RUN) // 2, X + swizzled(0, 16 * RUN + 8) // 2
    return warp.load_four(early, 1, False), warp.load_four(late, 1, False)


@triton.jit
def _widen(
    w: Weights, unit: tl.tuple, RUN: tl.constexpr, EIGHTH: tl.constexpr, LANE: tl.constexpr
) -> tl.tuple:
    """Dequantize four neighbouring weights into two fp16 pairs."""
    codes, scale = unit
    pairs: tl.tuple = ()
    for lane in tl.static_range(LANE, LANE + 2):
        halves = pick_bytes(codes[lane], codes[lane], 0x1100 + EIGHTH * 0x2222)
        pairs += (warp.widen_codes(halves, scale * 0x10001, 2 * RUN, w.ZERO),)
    return pairs


@triton.jit
def _add_eighth(
    w: Weights, sums: tl.tuple, units: tl.tuple, x: tl.tuple, RUN: tl.constexpr, EIGHTH: tl.constexpr
) -> tl.tuple:
    for lane in tl.static_range(0, 4, 2):
        top, bottom = _widen(w, units[0], RUN, EIGHTH, lane), _widen(w, units[1], RUN, EIGHTH, lane)
        sums = warp.mma(top, bottom, (x[EIGHTH][lane], x[EIGHTH][lane + 1]), sums)
    return sums


@triton.jit
def thin_gemm(
    w: Weights, X: tl.tensor, Scales: tl.tensor, Y: tl.tensor, Live: tl.tensor,
    WARPS: tl.constexpr, STEPS: tl.constexpr, RUNS_AHEAD: tl.constexpr,
) -> None:  # fmt: skip
    """Give each warp a slice per step. Weights load `STEPS` steps ahead, and tokens `RUNS_AHEAD` runs."""
    STRIDE: tl.constexpr = 4 * WARPS  # units in a step
    ITERATIONS: tl.constexpr = (w.UNITS + STEPS * STRIDE - 1) // (STEPS * STRIDE)
    thread = warp.thread_number(WARPS)
    quad, member = thread >> 2 & 7, thread & 3
    unit, row = (thread >> 5) * 4 + member, tl.program_id(0) * 16 + quad
    loaded: tl.tuple = ()
    xs: tl.tuple = ()
    sums: tl.tuple = ()
    pdl_launch_dependents()
    live = tl.load(Live)
    for step in tl.static_range(STEPS):
        loaded += (_load_units(w, row, unit, step * STRIDE),)
    pdl_wait()

    X += swizzled(tl.minimum(quad, live - 1), member * 64) // 2
    for run in tl.static_range(RUNS_AHEAD):
        xs += (_load_run(w, X, unit, run),)
    token_scales, zero = load_pair(Scales + 2 * member), tl.zeros(thread.shape, tl.float32)
    early, late = (zero, zero, zero, zero), (zero, zero, zero, zero)  # Two chains hide `mma` latency.
    for _ in range(ITERATIONS):
        for step in tl.static_range(STEPS):
            for run in tl.static_range(4):
                if ITERATIONS > 1 or 4 * step + run + RUNS_AHEAD < 4 * STEPS:
                    ahead = unit + (step + (run + RUNS_AHEAD) // 4) * STRIDE
                    xs += (_load_run(w, X, ahead, (run + RUNS_AHEAD) % 4),)
                else:
                    xs += (xs[0],)
                warp.keep_loads_here()
                early = _add_eighth(w, early, loaded[0], xs[0], run, 0)
                late = _add_eighth(w, late, loaded[0], xs[0], run, 1)
                xs = xs[1:]
            loaded += (_load_units(w, row, unit, (STEPS + step) * STRIDE) if ITERATIONS > 1 else loaded[0],)
            loaded = loaded[1:]
        unit += STEPS * STRIDE

    for i in tl.static_range(4):
        sums += ((early[i] + late[i]) * token_scales[i % 2],)
    token, row = 2 * member + (thread >> 5 & 1), row + (thread >> 6) * 8
    wanted = (token < live) & (row < w.rows) & (thread < 128)
    warp.store(Y + token * w.rows + row, warp.sum_of_warps(sums, WARPS), wanted)


class Tile(NamedTuple):
    warps: int
    max_steps: int
    runs_ahead: int
    registers: int  # a cap, which also tells the assembler how freely it may schedule


def pick_tile(units: int) -> Tile:
    """Choose a tile. Short rows are loaded at once; long ones mean short matrices, which need more warps."""
    return Tile(4, 6, 2, 128) if units <= 80 else Tile(4, 6, 2, 168) if units <= 96 else Tile(8, 1, 2, 80)


def bind(context: Context, w: Weights, x: Tensor, scales: Tensor, y: Tensor) -> list[Launch]:
    warps, max_steps, runs_ahead, registers = pick_tile(w.UNITS.value)
    needed = triton.cdiv(w.UNITS.value, 4 * warps)
    steps = triton.cdiv(needed, triton.cdiv(needed, max_steps))  # This nearly fills the last iteration.
    grid, arguments = (
        (triton.cdiv(w.rows, 16),),
        (w, x, scales, y, context.batch.live, warps, steps, runs_ahead),
    )
    return [KernelLaunch(thin_gemm, grid, context.device, *arguments, num_warps=warps, maxnreg=registers)]

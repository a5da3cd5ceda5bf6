"""Few tokens, which seldom share an expert: each pair is a one-token matmul, bound by memory.

Unlike a dense matmul, these can fetch no weight before the launch that chooses the experts has ended.
"""

import triton
import triton.language as tl
from torch import Tensor

from ringlet.ops.experts.routes import Routes
from ringlet.ops.experts.slabs import Slabs, add_shared, finish
from ringlet.ops.intrinsics import await_previous, release_next
from ringlet.ops.kernel import KernelLaunch
from ringlet.ops.op import Context, Launch
from ringlet.ops.packed_matmul.decode import Weights, load_floats, load_parts, load_sides
from ringlet.ops.packed_matmul.gemv import dot_units
from ringlet.ops.strided import Strided

ROWS = 4  # of a program, as in a dense matmul


@triton.jit
def _multiply(
    w: Weights, wide: Weights, row: tl.tensor, own: tl.tensor, unit: tl.tensor,
    X: tl.tensor, Scales: tl.tensor, token: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """`[units, rows]`. `own` counts along a row of `w`, and `unit` along the operand, a row of `wide`."""
    before = token.to(tl.int64) * wide.UNITS
    if w.BITS == 0:
        within = tl.arange(0, 64)[None, None, :]
        weights = load_floats(w, (row.to(tl.int64) * w.UNITS + own)[:, :, None] * 64 + within, within < 64)
        x = tl.load(X + (before + unit)[:, :, None] * 64 + within)
        products = tl.sum(weights.to(tl.float32) * x.to(tl.float32), 2)
        if Scales is not None:
            products *= tl.load(Scales + token)
    else:
        parts, sides = load_parts(w, row, own, True), load_sides(w, row, own, True)
        products = dot_units(wide, parts, sides, X + before * 16, Scales + before * 2, unit)
    return products


@triton.jit
def fan_out_gemv(
    w: Weights, slabs: Slabs, X: tl.tensor, Scales: tl.tensor, Chosen: tl.tensor, Y: tl.tensor,
    Live: tl.tensor, ROWS: tl.constexpr, UNITS: tl.constexpr,
) -> None:  # fmt: skip
    """Programs lie in the order of Y: token, part, slot, rows."""
    TILES: tl.constexpr = slabs.HEIGHT // ROWS
    run, rows = tl.program_id(0) // TILES, tl.program_id(0) % TILES * ROWS + tl.arange(0, ROWS)
    token = run // (slabs.PARTS * slabs.SLOTS)
    part, slot = run // slabs.SLOTS % slabs.PARTS, run % slabs.SLOTS
    release_next()
    live = tl.load(Live)
    await_previous()
    if token < live:
        slab = tl.load(Chosen + token * slabs.SLOTS + slot) * slabs.EXPERT_STEP + part * slabs.PART_STEP
        row, total = slab * slabs.HEIGHT + rows[None, :], tl.zeros([UNITS, ROWS], tl.float32)
        for first in tl.static_range(0, w.UNITS, UNITS):
            units = first + tl.arange(0, UNITS)[:, None]
            unit = tl.minimum(units, w.UNITS - 1)
            total += tl.where(units < w.UNITS, _multiply(w, w, row, unit, unit, X, Scales, token), 0.0)
        tl.store(Y + run.to(tl.int64) * slabs.HEIGHT + rows, finish(slabs, slab, rows, tl.sum(total, 0)))


@triton.jit
def fan_in_gemv(
    w: Weights, wide: Weights, slabs: Slabs, X: tl.tensor, Scales: tl.tensor, Chosen: tl.tensor,
    Shares: tl.tensor, gate: Strided, shared: Strided, Y: tl.tensor, Live: tl.tensor,
    ROWS: tl.constexpr, UNITS: tl.constexpr,
) -> None:  # fmt: skip
    """One expert's row may be too short for a warp. So the lanes lie along the rows of all of a token's
    experts, end to end, and their sum is already the mixture."""
    TILES: tl.constexpr = slabs.HEIGHT // ROWS
    token, rows = tl.program_id(0) // TILES, tl.program_id(0) % TILES * ROWS + tl.arange(0, ROWS)
    release_next()
    live = tl.load(Live)
    await_previous()
    if token < live:
        Chosen, Shares = Chosen + token * slabs.SLOTS, Shares + token * slabs.SLOTS
        total = tl.zeros([UNITS, ROWS], tl.float32)
        for first in tl.static_range(0, wide.UNITS, UNITS):
            units = first + tl.arange(0, UNITS)[:, None]
            unit = tl.minimum(units, wide.UNITS - 1)
            # Scalar loads and selects: a gather would take a layout of its own, and cost barriers.
            # Nor is `own` a remainder, which Triton 3.6 has got wrong for so small an index.
            slab, share, own = tl.zeros(units.shape, tl.int32), tl.zeros(units.shape, tl.float32), unit
            for slot in tl.static_range(
                first // w.UNITS, (min(first + UNITS, wide.UNITS) - 1) // w.UNITS + 1
            ):
                expert, reached = tl.load(Chosen + slot), units >= slot * w.UNITS
                slab, own = tl.where(reached, expert, slab), tl.where(reached, unit - slot * w.UNITS, own)
                share = tl.where(reached, tl.load(Shares + slot) * tl.load(slabs.scales + expert), share)
            products = _multiply(w, wide, slab * slabs.HEIGHT + rows[None, :], own, unit, X, Scales, token)
            total += tl.where(units < wide.UNITS, share * products, 0.0)
        mixed = tl.sum(total, 0)
        if slabs.bias is not None:
            for slot in tl.static_range(slabs.SLOTS):
                bias = tl.load(slabs.bias + tl.load(Chosen + slot) * slabs.HEIGHT + rows)
                mixed += tl.load(Shares + slot) * bias
        mixed = add_shared(mixed, gate, shared, token, rows, rows < slabs.HEIGHT)
        tl.store(Y + token.to(tl.int64) * slabs.HEIGHT + rows, mixed)


def bind_fan_out(
    context: Context, w: Weights, slabs: Slabs, x: Tensor, scales: Tensor | None, routes: Routes, y: Tensor
) -> list[Launch]:
    device = context.device
    arguments = w, slabs, x, scales, routes.chosen, y, context.batch.live, ROWS, device.target.lanes
    return [KernelLaunch(fan_out_gemv, (y.numel() // ROWS,), device, *arguments, num_warps=1)]


def bind_fan_in(
    context: Context, w: Weights, slabs: Slabs, x: Tensor, scales: Tensor | None, routes: Routes,
    gate: Strided | None, shared: Strided | None, y: Tensor,
) -> list[Launch]:  # fmt: skip
    """It has few programs, so a second warp shares any row that would give it work."""
    device, slots = context.device, slabs.SLOTS.value
    wide = w._replace(WIDTH=tl.constexpr(slots * w.WIDTH.value), UNITS=tl.constexpr(slots * w.UNITS.value))
    warps = 2 if wide.UNITS.value > device.target.lanes else 1
    launch = KernelLaunch(
        fan_in_gemv, (y.numel() // ROWS,), device, w, wide, slabs, x, scales, routes.chosen, routes.weights,
        gate, shared, y, context.batch.live, ROWS, warps * device.target.lanes, num_warps=warps,
    )  # fmt: skip
    return [launch]

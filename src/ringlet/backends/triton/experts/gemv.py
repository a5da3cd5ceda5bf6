"""The experts' GEMV for few tokens, which seldom share an expert: each token-expert pair is memory-bound.

Unlike a dense matmul, these kernels cannot prefetch weights until the routing launch has ended.
"""

import triton
import triton.language as tl
from torch import Tensor

from ringlet.backends.base import Launch
from ringlet.backends.common.context import Context
from ringlet.backends.common.routes import Routes
from ringlet.backends.triton.core.intrinsics import fence_loads, pdl_launch_dependents, pdl_wait
from ringlet.backends.triton.core.launch import KernelLaunch
from ringlet.backends.triton.core.strided import Strided
from ringlet.backends.triton.experts.slabs import Slabs, add_shared, finish
from ringlet.backends.triton.matmul.decode import Weights, load_floats, load_parts, load_sides
from ringlet.backends.triton.matmul.gemv import dot_units

ROWS = 4  # weight rows per program, as in the dense GEMV


@triton.jit
def _multiply(
    w: Weights, wide: Weights, row: tl.tensor, own: tl.tensor, unit: tl.tensor,
    X: tl.tensor, Scales: tl.tensor, token: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Return partial products `[units, rows]`. `own` indexes the units of `w`, and `unit` the operand's."""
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
        fence_loads()
        products = dot_units(wide, parts, sides, X + before * 16, Scales + before * 2, unit)
    return products


@triton.jit
def moe_gate_up_gemv(
    w: Weights, slabs: Slabs, X: tl.tensor, Scales: tl.tensor, Chosen: tl.tensor, Y: tl.tensor,
    Live: tl.tensor, ROWS: tl.constexpr, UNITS: tl.constexpr, FIRST: tl.constexpr = 0,
) -> None:  # fmt: skip
    """Compute the gate and up projections. Programs lie in the order of Y: token, part, top-k slot, rows."""
    TILES: tl.constexpr = slabs.HEIGHT // ROWS
    program = tl.program_id(0) - FIRST
    run, rows = program // TILES, program % TILES * ROWS + tl.arange(0, ROWS)
    token = run // (slabs.PARTS * slabs.TOP_K)
    part, slot = run // slabs.TOP_K % slabs.PARTS, run % slabs.TOP_K
    pdl_launch_dependents()
    live = tl.load(Live)
    pdl_wait()
    if token < live:
        slab = tl.load(Chosen + token * slabs.TOP_K + slot) * slabs.EXPERT_STEP + part * slabs.PART_STEP
        row, total = slab * slabs.HEIGHT + rows[None, :], tl.zeros([UNITS, ROWS], tl.float32)
        for first in tl.static_range(0, w.UNITS, UNITS):
            units = first + tl.arange(0, UNITS)[:, None]
            unit = tl.minimum(units, w.UNITS - 1)
            total += tl.where(units < w.UNITS, _multiply(w, w, row, unit, unit, X, Scales, token), 0.0)
        tl.store(Y + run.to(tl.int64) * slabs.HEIGHT + rows, finish(slabs, slab, rows, tl.sum(total, 0)))


@triton.jit
def moe_down_gemv(
    w: Weights, wide: Weights, slabs: Slabs, X: tl.tensor, Scales: tl.tensor, Chosen: tl.tensor,
    TopkWeights: tl.tensor, gate: Strided, shared: Strided, Y: tl.tensor, Live: tl.tensor,
    ROWS: tl.constexpr, UNITS: tl.constexpr,
) -> None:  # fmt: skip
    """Compute the down projection. One expert's row may be too short for a warp, so the lanes span the rows
    of all of a token's experts, end to end, and their sum is already the mixture."""
    TILES: tl.constexpr = slabs.HEIGHT // ROWS
    token, rows = tl.program_id(0) // TILES, tl.program_id(0) % TILES * ROWS + tl.arange(0, ROWS)
    pdl_launch_dependents()
    live = tl.load(Live)
    pdl_wait()
    if token < live:
        Chosen, TopkWeights = Chosen + token * slabs.TOP_K, TopkWeights + token * slabs.TOP_K
        total = tl.zeros([UNITS, ROWS], tl.float32)
        for first in tl.static_range(0, wide.UNITS, UNITS):
            units = first + tl.arange(0, UNITS)[:, None]
            unit = tl.minimum(units, wide.UNITS - 1)
            # Use scalar loads and selects: a gather would take a layout of its own, and cost barriers.
            # `own` avoids a remainder, which Triton 3.6 has miscompiled for so small an index.
            slab, share, own = tl.zeros(units.shape, tl.int32), tl.zeros(units.shape, tl.float32), unit
            for slot in tl.static_range(
                first // w.UNITS, (min(first + UNITS, wide.UNITS) - 1) // w.UNITS + 1
            ):
                expert, reached = tl.load(Chosen + slot), units >= slot * w.UNITS
                slab, own = tl.where(reached, expert, slab), tl.where(reached, unit - slot * w.UNITS, own)
                share = tl.where(reached, tl.load(TopkWeights + slot) * tl.load(slabs.scales + expert), share)
            products = _multiply(w, wide, slab * slabs.HEIGHT + rows[None, :], own, unit, X, Scales, token)
            total += tl.where(units < wide.UNITS, share * products, 0.0)
        mixed = tl.sum(total, 0)
        if slabs.bias is not None:
            for slot in tl.static_range(slabs.TOP_K):
                bias = tl.load(slabs.bias + tl.load(Chosen + slot) * slabs.HEIGHT + rows)
                mixed += tl.load(TopkWeights + slot) * bias
        mixed = add_shared(mixed, gate, shared, token, rows, rows < slabs.HEIGHT)
        tl.store(Y + token.to(tl.int64) * slabs.HEIGHT + rows, mixed)


def bind_gate_up(
    context: Context, w: Weights, slabs: Slabs, x: Tensor, scales: Tensor | None, routes: Routes, y: Tensor
) -> list[Launch]:
    device = context.device
    arguments = w, slabs, x, scales, routes.chosen, y, context.batch.live, ROWS, device.target.lanes
    return [KernelLaunch(moe_gate_up_gemv, (y.numel() // ROWS,), device, *arguments, num_warps=1).fusable()]


def bind_down(
    context: Context, w: Weights, slabs: Slabs, x: Tensor, scales: Tensor | None, routes: Routes,
    gate: Strided | None, shared: Strided | None, y: Tensor,
) -> list[Launch]:  # fmt: skip
    """Bind the down projection. It has few programs, so a second warp shares any row that is long enough."""
    device, top_k = context.device, slabs.TOP_K.value
    wide = w._replace(WIDTH=tl.constexpr(top_k * w.WIDTH.value), UNITS=tl.constexpr(top_k * w.UNITS.value))
    warps = 2 if wide.UNITS.value > device.target.lanes else 1
    launch = KernelLaunch(
        moe_down_gemv, (y.numel() // ROWS,), device, w, wide, slabs, x, scales, routes.chosen, routes.weights,
        gate, shared, y, context.batch.live, ROWS, warps * device.target.lanes, num_warps=warps,
    )  # fmt: skip
    return [launch]

"""The experts' GEMV for few tokens, which seldom share an expert: each token-expert pair is memory-bound.

Weights cannot load before the routes are known. So only the down projection loads its own ahead of its input.
"""

import triton
import triton.language as tl
from torch import Tensor

from ringlet.backends.base import Launch
from ringlet.backends.common.context import Context
from ringlet.backends.common.routes import Routes
from ringlet.backends.triton.core.intrinsics import fence_loads, load_fresh, pdl_launch_dependents, pdl_wait
from ringlet.backends.triton.core.launch import KernelLaunch
from ringlet.backends.triton.core.strided import Strided
from ringlet.backends.triton.experts.slabs import Slabs, add_shared, finish
from ringlet.backends.triton.matmul.decode import Weights, load_floats, load_parts, load_sides
from ringlet.backends.triton.matmul.gemv import dot_units

ROWS = 4  # weight rows per program, as in the dense GEMV


@triton.jit
def _load(w: Weights, row: tl.tensor, unit: tl.tensor) -> tl.tuple:
    if w.BITS == 0:
        within = tl.arange(0, 64)[None, None, :]
        return (load_floats(w, (row.to(tl.int64) * w.UNITS + unit)[:, :, None] * 64 + within, within < 64),)
    else:
        loaded = load_parts(w, row, unit, True), load_sides(w, row, unit, True)
        fence_loads()
        return loaded


@triton.jit
def _multiply(
    w: Weights, loaded: tl.tuple, unit: tl.tensor, X: tl.tensor, Scales: tl.tensor, token: tl.tensor
) -> tl.tensor:
    """Return partial products `[units, rows]` of what `_load` gave. `unit` indexes the operand's units."""
    before = token.to(tl.int64) * w.UNITS
    if w.BITS == 0:
        x = tl.load(X + (before + unit)[:, :, None] * 64 + tl.arange(0, 64)[None, None, :])
        products = tl.sum(loaded[0].to(tl.float32) * x.to(tl.float32), 2)
        if Scales is not None:
            products *= tl.load(Scales + token)
    else:
        products = dot_units(w, loaded[0], loaded[1], X + before * 16, Scales + before * 2, unit)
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
    live = tl.load(Live)
    pdl_wait()
    pdl_launch_dependents()  # Only now, so that the routes are written when any later kernel starts.
    if token < live:
        slab = tl.load(Chosen + token * slabs.TOP_K + slot) * slabs.EXPERT_STEP + part * slabs.PART_STEP
        row, total = slab * slabs.HEIGHT + rows[None, :], tl.zeros([UNITS, ROWS], tl.float32)
        for first in tl.static_range(0, w.UNITS, UNITS):
            units = first + tl.arange(0, UNITS)[:, None]
            unit = tl.minimum(units, w.UNITS - 1)
            total += tl.where(units < w.UNITS, _multiply(w, _load(w, row, unit), unit, X, Scales, token), 0.0)
        tl.store(Y + run.to(tl.int64) * slabs.HEIGHT + rows, finish(slabs, slab, rows, tl.sum(total, 0)))


@triton.jit
def moe_down_gemv(
    w: Weights, wide: Weights, slabs: Slabs, X: tl.tensor, Scales: tl.tensor, Chosen: tl.tensor,
    TopkWeights: tl.tensor, gate: Strided, shared: Strided, Y: tl.tensor, Live: tl.tensor,
    ROWS: tl.constexpr, UNITS: tl.constexpr, AFTER_GATE_UP: tl.constexpr,
) -> None:  # fmt: skip
    """Compute the down projection. One expert's row may be too short for a warp, so the lanes span the rows
    of all of a token's experts, end to end, and their sum is already the mixture.

    With `AFTER_GATE_UP`, the routes are written when this kernel starts, so its first weights need no wait.
    """
    TILES: tl.constexpr = slabs.HEIGHT // ROWS
    token, rows = tl.program_id(0) // TILES, tl.program_id(0) % TILES * ROWS + tl.arange(0, ROWS)
    pdl_launch_dependents()
    if token >= tl.load(Live):
        pdl_wait()
    else:
        if not AFTER_GATE_UP:
            pdl_wait()
        Chosen, TopkWeights = Chosen + token * slabs.TOP_K, TopkWeights + token * slabs.TOP_K
        total = tl.zeros([UNITS, ROWS], tl.float32)
        for first in tl.static_range(0, wide.UNITS, UNITS):
            units = first + tl.arange(0, UNITS)[:, None]
            unit = tl.minimum(units, wide.UNITS - 1)
            slot = unit // w.UNITS
            slab, share = load_fresh(Chosen + slot), load_fresh(TopkWeights + slot)
            own = unit - slot * w.UNITS  # Triton 3.6 has miscompiled a remainder of so small an index.
            share *= load_fresh(slabs.scales + slab)
            loaded = _load(w, slab * slabs.HEIGHT + rows[None, :], own)
            if first == 0:
                if AFTER_GATE_UP:
                    pdl_wait()
                mixed = add_shared(tl.zeros([ROWS], tl.float32), gate, shared, token, rows, rows >= 0)
            products = _multiply(wide, loaded, unit, X, Scales, token)
            total += tl.where(units < wide.UNITS, share * products, 0.0)
        mixed += tl.sum(total, 0)
        if slabs.bias is not None:
            for slot in tl.static_range(slabs.TOP_K):
                bias = tl.load(slabs.bias + tl.load(Chosen + slot) * slabs.HEIGHT + rows)
                mixed += tl.load(TopkWeights + slot) * bias
        tl.store(Y + token.to(tl.int64) * slabs.HEIGHT + rows, mixed)


def bind_gate_up(
    context: Context, w: Weights, slabs: Slabs, x: Tensor, scales: Tensor | None, routes: Routes, y: Tensor
) -> list[Launch]:
    device = context.device
    arguments = w, slabs, x, scales, routes.chosen, y, context.batch.live, ROWS, device.target.lanes
    return [KernelLaunch(moe_gate_up_gemv, (y.numel() // ROWS,), device, *arguments, num_warps=1).fusable()]


def bind_down(
    context: Context, w: Weights, slabs: Slabs, x: Tensor, scales: Tensor | None, routes: Routes,
    gate: Strided | None, shared: Strided | None, y: Tensor, *, after_gate_up: bool,
) -> list[Launch]:  # fmt: skip
    """Bind the down projection. It has few programs, so a second warp shares any row that is long enough."""
    device, top_k = context.device, slabs.TOP_K.value
    wide = w._replace(WIDTH=tl.constexpr(top_k * w.WIDTH.value), UNITS=tl.constexpr(top_k * w.UNITS.value))
    warps = 2 if wide.UNITS.value > device.target.lanes else 1
    launch = KernelLaunch(
        moe_down_gemv, (y.numel() // ROWS,), device, w, wide, slabs, x, scales, routes.chosen, routes.weights,
        gate, shared, y, context.batch.live, ROWS, warps * device.target.lanes, after_gate_up,
        num_warps=warps,
    )  # fmt: skip
    return [launch]

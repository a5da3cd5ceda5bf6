"""The grouped GEMM for many tokens: each batch of an expert's pairs is gathered into a `tl.dot` operand."""

import triton
import triton.language as tl
from torch import Tensor

from ringlet.backends.base import Launch
from ringlet.backends.common.context import Context
from ringlet.backends.common.routes import Routes
from ringlet.backends.triton.core.intrinsics import pdl_launch_dependents, pdl_wait, wait_for_dot
from ringlet.backends.triton.core.launch import KernelLaunch
from ringlet.backends.triton.core.strided import Strided
from ringlet.backends.triton.experts.routing import size_batches
from ringlet.backends.triton.experts.slabs import Slabs, add_shared, finish
from ringlet.backends.triton.matmul.decode import Weights
from ringlet.backends.triton.matmul.gemm import load_tile, pick_tile
from ringlet.graph.ops.moe import Router

MIXED_COLUMNS = 1024  # columns that one program mixes


@triton.jit(do_not_specialize=["batches"])
def grouped_gemm(
    w: Weights, slabs: Slabs, X: tl.tensor, Scales: tl.tensor, Order: tl.tensor, Batches: tl.tensor,
    Y: tl.tensor, batches: tl.tensor, X_BY_PAIR: tl.constexpr,
    ROWS: tl.constexpr, BATCH: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Write Y, `[tokens, parts, top_k, height]`. Neighbouring programs share weights in the L2 cache."""
    Batch, part = Batches + tl.program_id(0) % batches * 3, tl.program_id(1)
    rows = tl.program_id(0) // batches * ROWS + tl.arange(0, ROWS)[:, None]
    pdl_launch_dependents()
    pdl_wait()
    expert, start, stop = tl.load(Batch), tl.load(Batch + 1), tl.load(Batch + 2)
    if start < stop:
        places = start + tl.arange(0, BATCH)[None, :]
        pair = tl.load(Order + tl.minimum(places, stop - 1)).to(tl.int64)
        token, slot = pair // slabs.TOP_K, pair % slabs.TOP_K
        slab, row = expert * slabs.EXPERT_STEP + part * slabs.PART_STEP, tl.minimum(rows, slabs.HEIGHT - 1)
        Inputs = X + (pair if X_BY_PAIR else token) * w.WIDTH
        total = tl.zeros([ROWS, BATCH], tl.float32)
        for step in range((w.WIDTH + DEPTH - 1) // DEPTH):
            columns = step * DEPTH + tl.arange(0, DEPTH)[:, None]
            x = tl.load(Inputs + columns, (places < stop) & (columns < w.WIDTH), 0.0)
            total = wait_for_dot(tl.dot(load_tile(w, slab * slabs.HEIGHT + row, step, DEPTH), x, total))
        out = Y + ((token * slabs.PARTS + part) * slabs.TOP_K + slot) * slabs.HEIGHT + rows
        products = finish(slabs, slab, row, total * tl.load(Scales + token))
        tl.store(out, products, (places < stop) & (rows < slabs.HEIGHT))


@triton.jit
def moe_sum(
    Products: tl.tensor, TopkWeights: tl.tensor, gate: Strided, shared: Strided, Y: tl.tensor,
    Live: tl.tensor, TOP_K: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Sum each token's weighted expert outputs. Atomic adds in the GEMM would not be deterministic."""
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    pdl_launch_dependents()
    live = tl.load(Live)
    pdl_wait()
    if token < live:
        total, inside = tl.zeros([COLUMNS], tl.float32), columns < WIDTH
        for slot in tl.static_range(TOP_K):
            pair = token * TOP_K + slot
            total += tl.load(TopkWeights + pair) * tl.load(Products + pair * WIDTH + columns, inside)
        tl.store(Y + token * WIDTH + columns, add_shared(total, gate, shared, token, columns, inside), inside)


def bind_products(
    context: Context, router: Router, w: Weights, slabs: Slabs, x: Tensor, scales: Tensor | None,
    routes: Routes, y: Tensor, *, x_by_pair: bool,
) -> Launch:  # fmt: skip
    size, batches = size_batches(router, len(y), context.device)
    tile = pick_tile(w, size, context.device)
    grid = batches * triton.cdiv(slabs.HEIGHT.value, tile.rows), slabs.PARTS.value
    return KernelLaunch(
        grouped_gemm, grid, context.device, w, slabs, x, scales, routes.order, routes.batches, y, batches,
        x_by_pair, tile.rows, size, tile.depth, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


def bind_mix(
    context: Context, products: Tensor, routes: Routes, gate: Strided | None, shared: Strided | None,
    y: Tensor,
) -> Launch:  # fmt: skip
    tokens, top_k, width = products.shape
    arguments = products, routes.weights, gate, shared, y, context.batch.live, top_k, width, MIXED_COLUMNS
    return KernelLaunch(moe_sum, (tokens, triton.cdiv(width, MIXED_COLUMNS)), context.device, *arguments)

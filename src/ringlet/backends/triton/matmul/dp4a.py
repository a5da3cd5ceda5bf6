"""The dp4a matmul, for a few tokens or a GPU without matrix cores. It is `gemv` with each weight reused."""

import triton
import triton.language as tl
from torch import Tensor

from ringlet.backends.base import Launch
from ringlet.backends.common.context import Context
from ringlet.backends.triton.core.intrinsics import pdl_launch_dependents, pdl_wait
from ringlet.backends.triton.core.launch import KernelLaunch
from ringlet.backends.triton.matmul import gemv
from ringlet.backends.triton.matmul.decode import Weights, load_parts, load_sides
from ringlet.backends.triton.matmul.gemv import dot_units

MAX_TOKENS = 8  # tokens in a tile; a thread keeps a sum for each token and row


@triton.jit(do_not_specialize=["tokens"])
def dp4a_gemm(
    w: Weights, X: tl.tensor, Scales: tl.tensor, Y: tl.tensor, Live: tl.tensor, tokens: tl.tensor,
    ROWS: tl.constexpr, TOKENS: tl.constexpr, UNITS: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply a tile of tokens by `ROWS` rows. Neighbouring programs share their weights in the L2 cache."""
    token_tiles = tl.cdiv(tokens, TOKENS)
    first_token = (tl.program_id(0) % token_tiles * TOKENS).to(tl.int64)
    rows = tl.program_id(0) // token_tiles * ROWS + tl.arange(0, ROWS)
    pdl_launch_dependents()
    live = tl.load(Live)
    pdl_wait()
    if first_token < live:
        row = tl.minimum(rows, w.rows - 1)[None, :]
        totals: tl.tuple = ()
        for _ in tl.static_range(TOKENS):
            totals += (tl.zeros([UNITS, ROWS], tl.float32),)
        for first_unit in range(0, w.UNITS, UNITS):
            units = first_unit + tl.arange(0, UNITS)[:, None]
            unit = tl.minimum(units, w.UNITS - 1)
            parts, sides = load_parts(w, row, unit, True), load_sides(w, row, unit, True)
            updated: tl.tuple = ()
            for i in tl.static_range(TOKENS):
                before = tl.minimum(first_token + i, live - 1) * w.UNITS  # units of the earlier tokens
                product = dot_units(w, parts, sides, X + before * 16, Scales + before * 2, unit)
                updated += (totals[i] + tl.where(units < w.UNITS, product, 0.0),)
            totals = updated
        for i in tl.static_range(TOKENS):
            token = first_token + i
            tl.store(Y + token * w.rows + rows, tl.sum(totals[i], 0), (rows < w.rows) & (token < live))


def bind(context: Context, w: Weights, x: Tensor, scales: Tensor, y: Tensor) -> list[Launch]:
    device, tokens = context.device, len(y)
    tile = min(triton.next_power_of_2(tokens), MAX_TOKENS)
    rows, warps = gemv.PACKED_ROWS, gemv.warps_of_row(w, device)
    grid = (triton.cdiv(tokens, tile) * triton.cdiv(w.rows, rows),)
    arguments = w, x, scales, y, context.batch.live, tokens, rows, tile, warps * device.target.lanes
    return [KernelLaunch(dp4a_gemm, grid, device, *arguments, num_warps=warps, num_stages=1)]

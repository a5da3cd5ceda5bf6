"""The embedding lookup. It unpacks rows of the matmul's own layout, so a tied LM head shares the table."""

import triton
import triton.language as tl

from ringlet.backends.base import Launch
from ringlet.backends.common.context import Context, TensorList
from ringlet.backends.triton.core import lowers
from ringlet.backends.triton.core.batch import resolve_tokens
from ringlet.backends.triton.core.intrinsics import pdl_launch_dependents, pdl_wait
from ringlet.backends.triton.core.launch import KernelLaunch
from ringlet.backends.triton.matmul import decode
from ringlet.graph.ops.matmul import Embed

UNITS = 16  # units of 64 weights that one program unpacks


@triton.jit
def embed(
    w: decode.Weights, Tokens: tl.tensor, Latest: tl.tensor, Out: tl.tensor, UNITS: tl.constexpr
) -> None:
    pdl_launch_dependents()
    pdl_wait()
    token = resolve_tokens(tl.load(Tokens + tl.program_id(0)), Latest)
    Out += tl.program_id(0).to(tl.int64) * w.WIDTH
    if w.BITS == 0:
        columns = tl.program_id(1) * UNITS * 64 + tl.arange(0, UNITS * 64)
        values = decode.load_floats(w, token.to(tl.int64) * w.WIDTH + columns, columns < w.WIDTH)
        tl.store(Out + columns, values.to(tl.float32), columns < w.WIDTH)
    else:
        units = tl.program_id(1) * UNITS + tl.arange(0, UNITS)[:, None]
        unit = tl.minimum(units, w.UNITS - 1)
        parts, sides = decode.load_parts(w, token, unit, False), decode.load_sides(w, token, unit, False)
        byte, lane = tl.arange(0, 4)[None, :, None], tl.arange(0, 4)[None, None, :]
        for run in tl.static_range(4):
            scale, bias = decode.scale_of(w, sides, run)
            codes = (decode.codes_of(w, parts, run) >> 8 * byte & 0xFF) - w.ZERO
            at = units[:, :, None] * 64 + run * 16 + byte // 2 * 8 + lane * 2 + byte % 2
            tl.store(Out + at, codes * scale[:, :, None] + bias[:, :, None], at < w.WIDTH)


@lowers(Embed)
def lower(op: Embed, context: Context, inputs: TensorList, outputs: TensorList) -> list[Launch]:
    w, batch, (out,) = decode.bind_weights(context, op.table), context.batch, outputs
    grid = len(out), triton.cdiv(w.UNITS.value, UNITS)
    return [KernelLaunch(embed, grid, context.device, w, getattr(batch, op.by), batch.latest, out, UNITS)]

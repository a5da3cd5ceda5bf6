"""Gives each token the row of the token before it."""

import triton
import triton.language as tl

from ringlet.backends.base import Launch
from ringlet.backends.common.context import Context, TensorList
from ringlet.backends.triton.core import lowers
from ringlet.backends.triton.core.batch import load_span, locate_tile
from ringlet.backends.triton.core.intrinsics import pdl_launch_dependents, pdl_wait
from ringlet.backends.triton.core.launch import KernelLaunch
from ringlet.backends.triton.core.strided import Strided, load_row
from ringlet.graph.ops.ssm import Shift

COLUMNS = 1024


@triton.jit
def shift(
    x: Strided, Spans: tl.tensor, Last: tl.tensor, Out: tl.tensor,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, DECODES: tl.constexpr,
) -> None:  # fmt: skip
    """Shift one token per program. Only a chunk's first token reads the saved row, so it also replaces it."""
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    pdl_launch_dependents()
    if DECODES:
        span, token = load_span(Spans, tl.program_id(0)), tl.full([], 0, tl.int32)
    else:
        span, token = locate_tile(Spans, tl.program_id(0), 1)
    pdl_wait()
    row, inside = (span.row + token).to(tl.int64), (columns < WIDTH) & (token < span.tokens)
    if token > 0:
        before = load_row(x, row - 1, columns, inside)
    else:
        before = tl.load(Last + span.read_slot * WIDTH + columns, inside & (span.past > 0), 0.0)
        tl.debug_barrier()
        last = load_row(x, row + span.tokens - 1, columns, inside)
        tl.store(Last + span.write_slot * WIDTH + columns, last, inside)
    tl.store(Out + row * WIDTH + columns, before, inside)


@lowers(Shift)
def lower(op: Shift, context: Context, inputs: TensorList, outputs: TensorList) -> list[Launch]:
    (x,), (last,), (out,), batch, width = inputs, context.caches[op.cache], outputs, context.batch, op.width
    kinds = (batch.bucket.decodes, batch.decodes, True), (batch.bucket.prefill, batch.prefills, False)
    tiles, source = triton.cdiv(width, COLUMNS), Strided.of(x)
    return [
        KernelLaunch(shift, (rows, tiles), context.device, source, spans, last, out, width, COLUMNS, decodes)
        for rows, spans, decodes in kinds
        if rows
    ]

import triton
import triton.language as tl
from torch import Tensor

from ringlet.ops.batch_gpu import load_span, locate_tile
from ringlet.ops.intrinsics import await_previous, release_next
from ringlet.ops.kernel import KernelLaunch
from ringlet.ops.op import Context, Launch
from ringlet.ops.strided import Strided, load_row

COLUMNS = 1024


@triton.jit
def shift(
    x: Strided, Spans: tl.tensor, Last: tl.tensor, Out: tl.tensor,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, DECODES: tl.constexpr,
) -> None:  # fmt: skip
    """A program to a token. Only a chunk's first reads the kept row, so that one replaces it."""
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    release_next()
    if DECODES:
        span, token = load_span(Spans, tl.program_id(0)), tl.full([], 0, tl.int32)
    else:
        span, token = locate_tile(Spans, tl.program_id(0), 1)
    await_previous()
    row, inside = (span.row + token).to(tl.int64), (columns < WIDTH) & (token < span.tokens)
    if token > 0:
        before = load_row(x, row - 1, columns, inside)
    else:
        before = tl.load(Last + span.read_slot * WIDTH + columns, inside & (span.past > 0), 0.0)
        tl.debug_barrier()
        last = load_row(x, row + span.tokens - 1, columns, inside)
        tl.store(Last + span.write_slot * WIDTH + columns, last, inside)
    tl.store(Out + row * WIDTH + columns, before, inside)


def bind(context: Context, x: Tensor, last: Tensor, out: Tensor) -> list[Launch]:
    batch, width = context.batch, out.shape[1]
    kinds = (batch.bucket.decodes, batch.decodes, True), (batch.bucket.prefill, batch.prefills, False)
    return [
        KernelLaunch(
            shift, (rows, triton.cdiv(width, COLUMNS)), context.device,
            Strided.of(x), spans, last, out, width, COLUMNS, decodes,
        )
        for rows, spans, decodes in kinds
        if rows
    ]  # fmt: skip

"""A matmul with a packed matrix for each head. The matrices are small, so one kernel serves any step."""

import triton
import triton.language as tl

from ringlet.backends.base import Launch
from ringlet.backends.common.context import Context, TensorList
from ringlet.backends.triton.core import lowers
from ringlet.backends.triton.core.intrinsics import pdl_launch_dependents, pdl_wait, wait_for_dot
from ringlet.backends.triton.core.launch import KernelLaunch
from ringlet.backends.triton.core.strided import Strided, load_row, store_row
from ringlet.backends.triton.matmul.decode import Weights, bind_weights
from ringlet.backends.triton.matmul.gemm import load_tile
from ringlet.graph.ops.matmul import BatchedMatmul

ROWS, DEPTH = 64, 64


@triton.jit
def batched_gemm(
    w: Weights, x: Strided, y: Strided, Live: tl.tensor,
    HEIGHT: tl.constexpr, ROWS: tl.constexpr, TOKENS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply a tile of one head. As attention does with queries, it rounds `x` to fp16 with no scale."""
    head, first = tl.program_id(1), tl.program_id(2) * TOKENS
    rows, tokens = (
        tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None],
        first + tl.arange(0, TOKENS)[None, :],
    )
    pdl_launch_dependents()
    live = tl.load(Live)
    pdl_wait()
    if first < live:
        row, total = head * HEIGHT + tl.minimum(rows, HEIGHT - 1), tl.zeros([ROWS, TOKENS], tl.float32)
        for step in range((w.WIDTH + DEPTH - 1) // DEPTH):
            columns = step * DEPTH + tl.arange(0, DEPTH)[:, None]
            tile = load_row(x, tokens, head * w.WIDTH + columns, (tokens < live) & (columns < w.WIDTH))
            total = wait_for_dot(tl.dot(load_tile(w, row, step, DEPTH), tile.to(tl.float16), total))
        store_row(y, tokens, head * HEIGHT + rows, total, (tokens < live) & (rows < HEIGHT))


@lowers(BatchedMatmul)
def lower(op: BatchedMatmul, context: Context, inputs: TensorList, outputs: TensorList) -> list[Launch]:
    (x,), (y,), device = inputs, outputs, context.device
    tokens = min(max(triton.next_power_of_2(len(x)), 16), 64 if device.target.matrix_instruction else 16)
    launch = KernelLaunch(
        batched_gemm, (triton.cdiv(op.height, ROWS), op.heads, triton.cdiv(len(x), tokens)), device,
        bind_weights(context, op.matrix), Strided.of(x), Strided.of(y), context.batch.live,
        op.height, ROWS, tokens, DEPTH,
    )  # fmt: skip
    return [launch]

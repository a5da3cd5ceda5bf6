"""Many tokens times a matrix by the BLAS library: rows are unpacked to fp16 a slice at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ringlet.ops.intrinsics import await_previous, release_next
from ringlet.ops.kernel import BlasLaunch, KernelLaunch
from ringlet.ops.op import Context, Launch
from ringlet.ops.packed_matmul.decode import Weights
from ringlet.ops.packed_matmul.gemm import load_tile
from ringlet.ops.packed_matmul.policy import Choice

UNPACKED_ROWS, UNPACKED_COLUMNS = 16, 256  # by one program
RESCALED_COLUMNS = 1024


@triton.jit(do_not_specialize=["first_row", "count"])
def unpack_rows(
    w: Weights, Out: tl.tensor, first_row: tl.tensor, count: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    STEPS: tl.constexpr = (w.WIDTH + COLUMNS - 1) // COLUMNS
    rows, step = tl.program_id(0) // STEPS * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(0) % STEPS
    columns = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    release_next()
    tile = load_tile(w, first_row + tl.minimum(rows, count - 1), step, COLUMNS)
    await_previous()
    tl.store(Out + rows.to(tl.int64) * w.WIDTH + columns, tile, (rows < count) & (columns < w.WIDTH))


@triton.jit
def rescale_tokens(
    Y: tl.tensor, Scales: tl.tensor, Live: tl.tensor, width: tl.tensor, COLUMNS: tl.constexpr
) -> None:
    """Nearly every token has the scale 1, and costs no traffic."""
    token = tl.program_id(0).to(tl.int64)
    release_next()
    live = tl.load(Live)
    await_previous()
    scale = tl.load(Scales + token, token < live, 1.0)
    if scale != 1.0:
        for start in range(0, width, COLUMNS):
            columns = start + tl.arange(0, COLUMNS)
            at = Y + token * width + columns
            tl.store(at, tl.load(at, columns < width) * scale, columns < width)


def bind(context: Context, w: Weights, x: Tensor, scales: Tensor, y: Tensor, call: Choice) -> list[Launch]:
    """The library writes each call's block of `y` in place, in fp32."""
    device, width = context.device, w.WIDTH.value
    x = x.view(len(y), width)
    launches: list[Launch] = []
    for first in range(0, w.rows, call.rows):
        count = min(call.rows, w.rows - first)
        if w.codes.dtype == torch.float16:
            weights = w.codes[first : first + count]
        else:
            (weights,) = context.store.scratch(((count, width), torch.float16))
            grid = (triton.cdiv(count, UNPACKED_ROWS) * triton.cdiv(width, UNPACKED_COLUMNS),)
            arguments = w, weights, first, count, UNPACKED_ROWS, UNPACKED_COLUMNS
            launches.append(KernelLaunch(unpack_rows, grid, device, *arguments))
        blocks = y[:, first : first + count].split(call.tokens)
        launches += [
            BlasLaunch(some, weights.T, out) for some, out in zip(x.split(call.tokens), blocks, strict=True)
        ]
    rescaling = y, scales, context.batch.live, w.rows, RESCALED_COLUMNS
    return [*launches, KernelLaunch(rescale_tokens, (len(y),), device, *rescaling)]

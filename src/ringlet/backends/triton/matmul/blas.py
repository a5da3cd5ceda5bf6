"""The matmul for many tokens by the BLAS library. Weight rows are unpacked to fp16 a slice at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ringlet.backends.base import Launch
from ringlet.backends.common.context import Context
from ringlet.backends.triton.core.intrinsics import pdl_launch_dependents, pdl_wait
from ringlet.backends.triton.core.launch import BlasLaunch, KernelLaunch
from ringlet.backends.triton.matmul.decode import Weights
from ringlet.backends.triton.matmul.gemm import load_tile
from ringlet.backends.triton.matmul.policy import Choice

UNPACKED_ROWS, UNPACKED_COLUMNS = 16, 256  # the tile of one program
RESCALED_COLUMNS = 1024


@triton.jit(do_not_specialize=["first_row", "count"])
def unpack_rows(
    w: Weights, Out: tl.tensor, first_row: tl.tensor, count: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    STEPS: tl.constexpr = (w.WIDTH + COLUMNS - 1) // COLUMNS
    rows, step = tl.program_id(0) // STEPS * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(0) % STEPS
    columns = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    pdl_launch_dependents()
    tile = load_tile(w, first_row + tl.minimum(rows, count - 1), step, COLUMNS)
    pdl_wait()
    tl.store(Out + rows.to(tl.int64) * w.WIDTH + columns, tile, (rows < count) & (columns < w.WIDTH))


@triton.jit
def rescale_tokens(
    Y: tl.tensor, Scales: tl.tensor, Live: tl.tensor, width: tl.tensor, COLUMNS: tl.constexpr
) -> None:
    """Multiply each row of Y by its token's scale. Nearly all scales are 1, and those cost no traffic."""
    token = tl.program_id(0).to(tl.int64)
    pdl_launch_dependents()
    live = tl.load(Live)
    pdl_wait()
    scale = tl.load(Scales + token, token < live, 1.0)
    if scale != 1.0:
        for start in range(0, width, COLUMNS):
            columns = start + tl.arange(0, COLUMNS)
            at = Y + token * width + columns
            tl.store(at, tl.load(at, columns < width) * scale, columns < width)


def bind(context: Context, w: Weights, x: Tensor, scales: Tensor, y: Tensor, call: Choice) -> list[Launch]:
    """Bind the unpacking, BLAS calls and rescaling. Each call writes its fp32 block of `y` in place."""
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

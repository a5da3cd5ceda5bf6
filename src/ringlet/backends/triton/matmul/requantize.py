"""Rounds whole rows to int8 under one scale each, so that a product is one integer sum.

Outliers would ruin that, so rows are rotated: by the file, or here, where activations and weights both take
the same orthogonal transform and their products stay the same. A block of 1,024 is a 32 x 32 matrix B, and
becomes the transpose of H B H', where H is a Hadamard matrix with random signs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ringlet.backends.base import Launch
from ringlet.backends.common.context import Context
from ringlet.backends.common.device import Device
from ringlet.backends.triton.core.intrinsics import pdl_launch_dependents, pdl_wait
from ringlet.backends.triton.core.launch import KernelLaunch
from ringlet.backends.triton.matmul.decode import Weights
from ringlet.backends.triton.matmul.folding import ROUNDER
from ringlet.backends.triton.matmul.gemm import load_tile
from ringlet.weights import hadamard

SIGNS = 0x2D4B9C71  # of the rows of H, one in each bit
ROWS = 1  # of one program, whose single warp never waits for another


def _hadamards(*, packed: bool) -> Tensor:
    """Return the transpose of H / 32 for each product, with its columns in `_load_rotated`'s order.

    The factor keeps the first product within fp16's range.
    """
    signs, order = torch.tensor([1 - 2 * (SIGNS >> row & 1) for row in range(32)]), torch.arange(32)
    h = hadamard(torch.eye(32), 32).sign() * signs / 32
    columns = order.view(2, 2, 4, 2).transpose(1, 2).flatten() if packed else order
    return torch.stack([h[:, columns], h[:, order.view(16, 2).T.flatten()]]).half()


@triton.jit
def _load_rotated(
    w: Weights, row: tl.tensor, block: tl.tensor, first: tl.tensor, second: tl.tensor
) -> tl.tensor:
    """Return a block of each row, padded with zeros, rotated and divided by 32.

    The block is the right operand of both products, since sums already lie where its transpose must.
    """
    ROWS: tl.constexpr = row.shape[0]
    tile = load_tile(w, row, block, 1024)
    if w.WIDTH % 1024:
        tile = tl.where(block * 1024 + tl.arange(0, 1024)[None, :] < w.WIDTH, tile, 0.0).to(tl.float16)
    if w.BITS:  # A thread's four weights of a run become neighbours.
        tile = tl.permute(tl.reshape(tile, [ROWS, 64, 2, 4, 2]), [0, 1, 3, 2, 4])
    tile = tl.permute(tl.reshape(tile, [ROWS, 16, 2, 32]), [3, 0, 2, 1])  # column, row, half, unit
    half = tl.dot(first, tl.reshape(tile, [32, ROWS * 32]), out_dtype=tl.float16)
    half = tl.reshape(tl.permute(tl.reshape(half, [32, ROWS, 32]), [2, 1, 0]), [32, ROWS * 32])
    whole = tl.reshape(tl.dot(second, half), [2, 2, 8, ROWS, 4, 4, 2])
    # Any order serves, if both sides have it. In this one each thread holds runs of 16.
    return tl.reshape(tl.permute(whole, [3, 0, 2, 5, 1, 4, 6]), [ROWS, 1024])


@triton.jit
def _swizzle(x: tl.tensor) -> tl.tensor:
    """Move each column to the place that `epilogue.swizzled` gives it, to store whole words."""
    x = tl.reshape(x, [x.shape[0] // 256, 4, 2, 2, 2, 4, 2])  # slice, unit, half, odd, pair, word, element
    return tl.ravel(tl.permute(x, [0, 5, 4, 3, 1, 6, 2]))


@triton.jit
def _to_int8(x: tl.tensor, peak: tl.tensor) -> tl.tensor:
    return tl.fma(x, 127 / tl.maximum(peak, 1e-30), ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def rotate_and_round(
    w: Weights,
    Hadamards: tl.tensor,
    Peaks: tl.tensor,
    Out: tl.tensor,
    KEEPS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Write the rotated rows, scaled from their peaks to 127. `KEEPS` measures only peaks still negative."""
    BLOCKS: tl.constexpr = (w.WIDTH + 1023) // 1024
    STAGES: tl.constexpr = 3 if w.BITS else 1  # Staging floats would take too much shared memory.
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    row, square = tl.minimum(rows, w.rows - 1), tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    pdl_launch_dependents()
    first, second = tl.load(Hadamards + square), tl.load(Hadamards + 1024 + square)
    pdl_wait()
    peak = tl.load(Peaks + row) if KEEPS else tl.full([ROWS, 1], -1.0, tl.float32)
    if tl.min(peak) < 0:
        for block in tl.range(BLOCKS, num_stages=STAGES):
            magnitudes = tl.abs(_load_rotated(w, row, block, first, second))
            peak = tl.maximum(peak, tl.max(magnitudes, 1, keep_dims=True))
        tl.store(Peaks + rows, peak, rows < w.rows)
    for block in tl.range(BLOCKS, num_stages=STAGES):
        at = Out + (rows.to(tl.int64) * BLOCKS + block) * 1024 + tl.arange(0, 1024)[None, :]
        tl.store(at, _to_int8(_load_rotated(w, row, block, first, second), peak), rows < w.rows)


@triton.jit
def round_tokens(
    X: tl.tensor,
    Scales: tl.tensor,
    Out: tl.tensor,
    OutScales: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Round a token that the file has rotated, from fp16 to swizzled int8. It is read only once."""
    token = tl.program_id(0).to(tl.int64)
    pdl_launch_dependents()
    pdl_wait()
    tiles: tl.tuple = ()
    peaks = tl.zeros([COLUMNS], tl.float16)
    for first in tl.static_range(0, WIDTH, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        tiles += (tl.load(X + token * WIDTH + columns, columns < WIDTH, 0.0),)
        peaks = tl.maximum(peaks, tl.abs(tiles[first // COLUMNS])).to(tl.float16)
    peak = tl.max(peaks.to(tl.float32), 0)
    tl.store(OutScales + token, tl.load(Scales + token) * peak / 127)
    for first in tl.static_range(0, WIDTH, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        codes = _swizzle(_to_int8(tiles[first // COLUMNS].to(tl.float32), peak))
        tl.store(Out + token * WIDTH + columns, codes, columns < WIDTH)


def bind_rotation(context: Context, w: Weights, peaks: Tensor, out: Tensor, *, keeps: bool) -> Launch:
    packed, grid = bool(w.BITS.value), (triton.cdiv(w.rows, ROWS),)
    h = context.store.keep(("hadamards", packed), lambda: _hadamards(packed=packed).to(out.device))
    return KernelLaunch(rotate_and_round, grid, context.device, w, h, peaks, out, keeps, ROWS, num_warps=1)


def bind_rounding(device: Device, x: Tensor, scales: Tensor, out: Tensor, out_scales: Tensor) -> Launch:
    (tokens, width), warps = out.shape, 4 if out.shape[1] <= 8192 else 8
    return KernelLaunch(
        round_tokens, (tokens,), device, x, scales, out, out_scales, width, 256 * warps, num_warps=warps
    )

"""The matmul of 2-bit weights on the int8 matrix cores, in plain Triton for any card."""

import triton
import triton.language as tl
from torch import Tensor

from ringlet.backends.base import Launch
from ringlet.backends.common.context import Context
from ringlet.backends.common.device import Device
from ringlet.backends.triton.core.intrinsics import pdl_launch_dependents, pdl_wait, wait_for_dot
from ringlet.backends.triton.core.launch import KernelLaunch
from ringlet.backends.triton.core.operands import MAX_SWIZZLED_TOKENS, SLICE
from ringlet.backends.triton.matmul.folding import expand, fold, row_gains
from ringlet.backends.triton.matmul.gemm import Tile, count_splits, launch_in_splits
from ringlet.backends.triton.matmul.loading import make_resident
from ringlet.weights import Matrix


@triton.jit
def _bytes_of(word: tl.tensor) -> tl.tensor:
    even, odd = tl.join(word, word >> 16), tl.join(word >> 8, word >> 24)
    return tl.reshape(tl.join(even, odd).to(tl.int8), word.shape + [4])  # noqa: RUF005


@triton.jit(do_not_specialize=["tokens"])
def int8_gemm(
    Codes: tl.tensor, Blocks: tl.tensor, Gains: tl.tensor, X: tl.tensor, Scales: tl.tensor, Y: tl.tensor,
    tokens: tl.tensor, height: tl.tensor, SLICES: tl.constexpr, GROUPS: tl.constexpr,
    SLICE_SCALES: tl.constexpr, ROWS: tl.constexpr, TOKENS: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """Write Y, `[SPLITS, tokens, height]`. With `SLICE_SCALES`, `Scales` is `[SLICES, tokens]`."""
    token_tiles, split = tl.cdiv(tokens, TOKENS), tl.program_id(1)
    token = (tl.program_id(0) % token_tiles * TOKENS + tl.arange(0, TOKENS)[None, :]).to(tl.int64)
    rows = tl.program_id(0) // token_tiles * ROWS + tl.arange(0, ROWS)[:, None]
    row = tl.minimum(rows, height - 1)
    pdl_launch_dependents()
    gain = tl.load(Gains + row)
    pdl_wait()
    sums, y = tl.zeros([ROWS, TOKENS], tl.int32), tl.zeros([ROWS, TOKENS], tl.float32)
    for i in range(split * SLICES // SPLITS, (split + 1) * SLICES // SPLITS):
        words = tl.load(Codes + (row * SLICES + i) * 16 + tl.arange(0, 16)[None, :])
        table = fold(tl.load(Blocks + (row * SLICES + i) * GROUPS + tl.arange(0, GROUPS)[None, :]), gain)
        table = tl.reshape(tl.broadcast_to(table[:, :, None], [ROWS, GROUPS, 4 // GROUPS]), [ROWS, 4, 1])
        x = tl.load(X + (token * SLICES + i) * 256 + tl.arange(0, 256)[:, None], token < tokens, 0)
        weights = expand(tl.reshape(words, [ROWS, 4, 4]), table, _bytes_of)
        if SLICE_SCALES:
            y += tl.dot(weights, x).to(tl.float32) * tl.load(Scales + i * tokens + token, token < tokens)
        else:
            sums = wait_for_dot(tl.dot(weights, x, sums, out_dtype=tl.int32))
    if not SLICE_SCALES:
        y = sums.to(tl.float32) * tl.load(Scales + token, token < tokens)
    tl.store(Y + (split * tokens + token) * height + rows, y * (1 / gain), (token < tokens) & (rows < height))


def pick_tile(tokens: int, height: int, width: int, device: Device) -> Tile:
    if tokens <= MAX_SWIZZLED_TOKENS:
        tile = Tile(64, max(triton.next_power_of_2(tokens), 16), SLICE, 1, 4, 3)
    else:
        tile = Tile(128, 128, SLICE, 1, 8, 2)
    programs = triton.cdiv(height, tile.rows) * triton.cdiv(tokens, tile.tokens)
    return tile._replace(splits=count_splits(tile, programs, width, device))


def bind(context: Context, matrix: Matrix, x: Tensor, scales: Tensor, y: Tensor) -> list[Launch]:
    """Bind the product by swizzled int8 `x`, whose `scales` are `[slices, tokens]` or `[tokens]`."""
    (codes, blocks, _), (tokens, height) = make_resident(context.store, matrix), y.shape
    tile = pick_tile(tokens, height, matrix.width, context.device)
    grid = triton.cdiv(tokens, tile.tokens) * triton.cdiv(height, tile.rows), tile.splits

    def product(out: Tensor) -> Launch:
        return KernelLaunch(
            int8_gemm, grid, context.device, codes, blocks, row_gains(context.store, matrix), x, scales, out,
            tokens, height, matrix.width // SLICE, SLICE // matrix.type.group, scales.ndim == 2,
            tile.rows, tile.tokens, tile.splits, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip

    return launch_in_splits(context, product, y, tile.splits)

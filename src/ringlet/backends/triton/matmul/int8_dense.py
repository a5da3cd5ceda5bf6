"""The matmul for many tokens by weights of up to 4 bits: both sides are rotated into int8 scratch."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ringlet.backends.base import Launch
from ringlet.backends.common.context import Context
from ringlet.backends.triton.core.intrinsics import pdl_launch_dependents, pdl_wait
from ringlet.backends.triton.core.launch import KernelLaunch
from ringlet.backends.triton.matmul.decode import bind_halves, bind_weights
from ringlet.backends.triton.matmul.policy import pad_to_blocks
from ringlet.backends.triton.matmul.requantize import bind_rotation
from ringlet.weights import Matrix

TILE = 128  # rows, tokens and columns


@triton.jit
def _load_tile(
    matrix: tl.tensor, first: tl.tensor, k: tl.tensor, count: tl.tensor, width: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """Load by TMA from a descriptor, or else from a pointer: Triton pipelines no descriptor without TMA."""
    if isinstance(matrix, tl.tensor):
        rows = tl.minimum(first + tl.arange(0, TILE)[:, None], count - 1)
        return tl.load(matrix + rows * width + k + tl.arange(0, TILE)[None, :])
    else:
        return matrix.load([first, k])


@triton.jit(do_not_specialize=["tokens"])
def dense_int8_gemm(
    W: tl.tensor, RowPeaks: tl.tensor, X: tl.tensor, TokenPeaks: tl.tensor, Scales: tl.tensor, Y: tl.tensor,
    tokens: tl.tensor, height: tl.tensor, width: tl.tensor, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """A persistent GEMM. A tile is stored in quarters, which leaves the shared memory to the operands."""
    token_tiles = tl.cdiv(tokens, TILE)
    pdl_launch_dependents()
    pdl_wait()
    for tile in tl.range(
        tl.program_id(0), token_tiles * tl.cdiv(height, TILE), tl.num_programs(0), flatten=True
    ):
        first_token, first_row = tile % token_tiles * TILE, tile // token_tiles * TILE
        sums = tl.zeros([TILE, TILE], tl.int32)
        for k in range(0, width, TILE):
            x, w = (
                _load_tile(X, first_token, k, tokens, width, TILE),
                _load_tile(W, first_row, k, height, width, TILE),
            )
            sums = tl.dot(x, w.T, sums, out_dtype=tl.int32)
        token = first_token + tl.arange(0, TILE)[:, None]
        scale = tl.load(TokenPeaks + token, token < tokens) * tl.load(Scales + token, token < tokens)
        even, odd = tl.split(tl.permute(tl.reshape(sums, [TILE, 2, 2, TILE // 4]), [0, 3, 2, 1]))
        quarters = tl.split(even) + tl.split(odd)
        for i in tl.static_range(4):
            rows = first_row + i * (TILE // 4) + tl.arange(0, TILE // 4)[None, :]
            y = (
                quarters[i].to(tl.float32)
                * scale
                * (tl.load(RowPeaks + rows, rows < height) * (32 / 127) ** 2)
            )
            tl.store(Y + token.to(tl.int64) * height + rows, y, (token < tokens) & (rows < height))


def bind(context: Context, matrix: Matrix, x: Tensor, scales: Tensor, y: Tensor) -> list[Launch]:
    """Bind the rounding of both sides, and the product. The weights' peaks are measured only once."""
    store, device, (tokens, height) = context.store, context.device, y.shape
    width = pad_to_blocks(matrix.width)
    weights, rounded, token_peaks = store.scratch(
        ((height, width), torch.int8), ((tokens, width), torch.int8), ((tokens,), torch.float32)
    )
    row_peaks = store.keep(("peaks", matrix), lambda: y.new_full((height,), -1))
    w, tiles, programs, warps = weights, rounded, 1, 8
    if device.target.name == "sm_90":
        w, tiles = (TensorDescriptor.from_tensor(each, [TILE, TILE]) for each in (weights, rounded))
        programs, warps = 2, 4
    return [
        bind_rotation(context, bind_halves(x.view(tokens, -1)), token_peaks, rounded, keeps=False),
        bind_rotation(context, bind_weights(context, matrix), row_peaks, weights, keeps=True),
        KernelLaunch(
            dense_int8_gemm, (programs * device.processors,), device, w, row_peaks, tiles, token_peaks,
            scales, y, tokens, height, width, TILE, num_warps=warps, num_stages=3,
        ),
    ]  # fmt: skip

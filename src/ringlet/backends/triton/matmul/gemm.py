"""The GEMM for many tokens. Weights are unpacked in registers, into the matrix cores' left operand."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ringlet.backends.base import Launch
from ringlet.backends.common.context import Context
from ringlet.backends.common.device import Device
from ringlet.backends.triton.core.intrinsics import pdl_launch_dependents, pdl_wait, wait_for_dot, widen_bytes
from ringlet.backends.triton.core.launch import KernelLaunch
from ringlet.backends.triton.matmul.decode import (
    Weights,
    codes_of,
    load_floats,
    load_parts,
    load_sides,
    scale_of,
)


@triton.jit
def _widen_run(w: Weights, parts: tl.tuple, sides: tl.tuple, RUN: tl.constexpr) -> tl.tensor:
    scale, bias = scale_of(w, sides, RUN)
    scale, bias = scale.to(tl.float16)[:, :, None], bias.to(tl.float16)[:, :, None]
    return widen_bytes(codes_of(w, parts, RUN), scale, bias, w.ZERO, w.HAS_MIN)


@triton.jit
def load_tile(w: Weights, row: tl.tensor, step: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    """Dequantize a tile of weights to fp16 `[rows, DEPTH]`. Columns past the end hold finite values."""
    if w.BITS == 0:
        columns = step * DEPTH + tl.arange(0, DEPTH)[None, :]
        return load_floats(w, row.to(tl.int64) * w.WIDTH + columns, columns < w.WIDTH).to(tl.float16)
    else:
        unit = step * (DEPTH // 64) + tl.arange(0, DEPTH // 64)[None, :]
        if w.UNITS * 64 % DEPTH:
            unit = tl.minimum(unit, w.UNITS - 1)
        parts, sides = load_parts(w, row, unit, False), load_sides(w, row, unit, False)
        tile = tl.join(
            tl.join(_widen_run(w, parts, sides, 0), _widen_run(w, parts, sides, 1)),
            tl.join(_widen_run(w, parts, sides, 2), _widen_run(w, parts, sides, 3)),
        )  # row, unit, lane, element, pair, run % 2, run // 2
        # This is where each lane's registers already stand in the operand, so nothing moves.
        return tl.reshape(tl.permute(tile, [0, 1, 6, 5, 4, 2, 3]), [row.shape[0], DEPTH])


@triton.jit(do_not_specialize=["tokens"])
def gemm(
    w: Weights, X: tl.tensor, Scales: tl.tensor, Y: tl.tensor, Live: tl.tensor, tokens: tl.tensor,
    ROWS: tl.constexpr, TOKENS: tl.constexpr, DEPTH: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """Write Y, `[SPLITS, tokens, rows]`. Neighbouring programs share their weights in the L2 cache."""
    STEPS: tl.constexpr = (w.WIDTH + DEPTH - 1) // DEPTH
    token_tiles, split = tl.cdiv(tokens, TOKENS), tl.program_id(1)
    first_token = tl.program_id(0) % token_tiles * TOKENS
    rows = tl.program_id(0) // token_tiles * ROWS + tl.arange(0, ROWS)[:, None]
    pdl_launch_dependents()
    live = tl.load(Live)
    pdl_wait()
    if first_token < live:
        token, row = first_token + tl.arange(0, TOKENS)[None, :], tl.minimum(rows, w.rows - 1)
        total = tl.zeros([ROWS, TOKENS], tl.float32)
        for step in range(split * STEPS // SPLITS, (split + 1) * STEPS // SPLITS):
            columns = step * DEPTH + tl.arange(0, DEPTH)[:, None]
            inside = (token < live) & (columns < w.WIDTH) if w.WIDTH % DEPTH else token < live
            x = tl.load(X + token * w.WIDTH + columns, inside, 0.0)
            total = wait_for_dot(tl.dot(load_tile(w, row, step, DEPTH), x, total))
        out = Y + (split * tokens + token).to(tl.int64) * w.rows + rows
        tl.store(out, total * tl.load(Scales + token, token < live), (token < live) & (rows < w.rows))


@triton.jit
def add_splits(
    Partial: tl.tensor, Y: tl.tensor, size: tl.tensor, SPLITS: tl.constexpr, TILE: tl.constexpr
) -> None:
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    pdl_launch_dependents()
    pdl_wait()
    total = tl.zeros([TILE], tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(Partial + split * size + at, at < size)
    tl.store(Y + at, total, at < size)


class Tile(NamedTuple):
    rows: int
    tokens: int
    depth: int
    splits: int
    warps: int
    stages: int


SPLIT_COLUMNS = 1000  # Writing and adding a split-K partial sum takes as long as multiplying this many.
LARGE_SHARED_MEMORY = 200 << 10  # bytes of shared memory that the tuned tiles need


def _small_tile(tokens: int, device: Device) -> Tile:
    """Choose a tile that fits 64 KiB. Without matrix cores each product is an FMA, so tiles shrink more."""
    tokens = max(triton.next_power_of_2(tokens), 16)
    if not device.target.matrix_instruction:
        return Tile(32, min(tokens, 32), 64, 1, 4, 1)
    return Tile(64, tokens, 128, 1, 4, 2) if tokens <= 64 else Tile(128, 128, 64, 1, 4, 2)


def pick_tile(w: Weights, all_tokens: int, device: Device) -> Tile:
    cap = device.config.max_tile
    tokens = min(all_tokens, 1 << cap.bit_length() - 1) if cap else all_tokens
    if device.shared_memory < LARGE_SHARED_MEMORY:
        tile = _small_tile(tokens, device)
    elif tokens <= 64:
        tile = Tile(64, max(triton.next_power_of_2(tokens), 16), 128, 1, 4, 4)
    elif w.BITS == 2:  # Two programs must fit an SM, so that one unpacks while the other multiplies.
        tile = Tile(128, 128, 128, 1, 4, 3)
    else:
        tile = Tile(128, 128, 64, 1, 4, 4)
    if w.BITS == 0:
        tile = tile._replace(depth=64, stages=min(tile.stages, 3))
    programs = triton.cdiv(w.rows, tile.rows) * triton.cdiv(all_tokens, tile.tokens)
    return tile._replace(splits=count_splits(tile, programs, w.WIDTH.value, device))


def count_splits(tile: Tile, programs: int, width: int, device: Device) -> int:
    """Choose the split-K factor. Small tiles are latency-bound; large ones want their last wave full."""
    most = min(max(width // (4 * tile.depth), 1), 16)
    if tile.tokens <= 64:
        each = 9 if tile.tokens == 16 else 5  # programs per SM; more tokens make partial sums dearer
        return min(max(each * device.processors // programs, 1), most)

    def cost(splits: int) -> float:
        waves = math.ceil(programs * splits / (2 * device.processors))
        return waves / splits * (1 + (splits > 1) * splits * SPLIT_COLUMNS / width)

    return min(range(1, most + 1), key=cost)


def bind(context: Context, w: Weights, x: Tensor, scales: Tensor, y: Tensor) -> list[Launch]:
    device, tokens = context.device, len(y)
    tile = pick_tile(w, tokens, device)
    grid = triton.cdiv(tokens, tile.tokens) * triton.cdiv(w.rows, tile.rows), tile.splits

    def product(out: Tensor) -> Launch:
        return KernelLaunch(
            gemm, grid, device, w, x, scales, out, context.batch.live, tokens,
            tile.rows, tile.tokens, tile.depth, tile.splits, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip

    return launch_in_splits(context, product, y, tile.splits)


def launch_in_splits(
    context: Context, product: Callable[[Tensor], Launch], y: Tensor, splits: int
) -> list[Launch]:
    """Bind `product` to `y` or, with split-K, to partial sums in scratch that one more launch adds up."""
    if splits == 1:
        return [product(y)]
    (partial,) = context.store.scratch(((splits, *y.shape), torch.float32))
    grid = (triton.cdiv(y.numel(), 512),)
    return [
        product(partial),
        KernelLaunch(add_splits, grid, context.device, partial, y, y.numel(), splits, 512),
    ]

"""The matmul by weights in the layout of `layout.py`. The sums of 16 rows by a tile of tokens stay in
registers. With one token that is memory-bound, and with eight it is bound by the int8 dot product."""

from typing import Any, NamedTuple

import numpy as np

from ringlet.backends.base import Launch
from ringlet.backends.common.grid_words import grid_entries
from ringlet.backends.cpu.core import lowers
from ringlet.backends.cpu.core.arithmetic import Rows
from ringlet.backends.cpu.core.context import Arrays, Context, Device
from ringlet.backends.cpu.core.epilogue import GROUP, HALF_SUMS, RECORD, SCALE, SUM, token_tile
from ringlet.backends.cpu.core.isa import LANES
from ringlet.backends.cpu.core.kernel import Constant, inline, jit
from ringlet.backends.cpu.core.launch import CpuLaunch
from ringlet.backends.cpu.core.values import Pointer, Tile
from ringlet.backends.cpu.core.vector import (
    dot_quads,
    load,
    min_at,
    prefetch,
    scale_at,
    spread,
    store,
    store_some,
    view,
    zeros,
)
from ringlet.backends.cpu.matmul.loading import make_resident
from ringlet.backends.cpu.matmul.orders import AHEAD, NIBBLES
from ringlet.graph.ops.matmul import Matmul
from ringlet.weights import Matrix

TASK_BYTES = 256 << 10  # weight bytes per task, which stay in the L2 cache while all tokens pass
NO_GRID = np.empty(0, np.int32)


class Weights(NamedTuple):
    codes: Any
    blocks: Any
    groups: Any
    grid: Any
    rows: int
    width: int
    TYPE: Constant  # the weight type's GGUF id
    BITS: Constant  # bits in a decoded code; 0 for a float type
    ZERO: Constant
    STEP: Constant
    GROUP: Constant
    HAS_MIN: Constant


def bind_weights(context: Context, matrix: Matrix) -> Weights:
    kind = matrix.type
    grid = grid_entries(kind, NIBBLES) if kind.grid else NO_GRID
    bits = (max(kind.levels) + kind.offset).bit_length() if kind.levels else kind.bits
    facts = map(Constant, (kind.id, bits, kind.offset, kind.step, kind.group, kind.has_min))
    return Weights(*make_resident(context.store, matrix), grid, matrix.rows, matrix.width, *facts)


@inline
def scale_of(w: Weights, weight: int) -> tuple[Tile, Tile]:
    """Return the terms of `value = code * scale + bias` at `weight`, which is `tile * width + column`."""
    scale = scale_at(w, weight)
    return scale * w.STEP, 0.0 - min_at(w, weight) if w.HAS_MIN else scale * -w.ZERO


@inline
def _add_group(
    sums: Tile, w: Weights, weight: int, dots: Tile, records: Pointer, field: int, TOKENS: Constant
) -> Tile:
    scale, bias = scale_of(w, weight)
    sums += bias * spread(records + field, RECORD, TOKENS)
    return sums + scale * (dots * spread(records + SCALE, RECORD, TOKENS))


@inline
def packed_sums(w: Weights, tile: int, records: Pointer, TOKENS: Constant) -> Tile:
    """Multiply a tile of weight rows by the tile of tokens whose int8 operand begins at `records`."""
    sums, groups = zeros(TOKENS), w.width // GROUP
    for group in range(tile * groups, (tile + 1) * groups):
        x, weight = view(records, "int32"), group * GROUP
        if w.GROUP >= GROUP:
            dots = dot_quads(w, group, 0, 8, x, RECORD, TOKENS)
            sums = _add_group(sums, w, weight, dots, records, SUM, TOKENS)
        else:
            dots = dot_quads(w, group, 0, 4, x, RECORD, TOKENS)
            sums = _add_group(sums, w, weight, dots, records, HALF_SUMS, TOKENS)
            dots = dot_quads(w, group, 4, 4, x, RECORD, TOKENS)
            sums = _add_group(sums, w, weight + GROUP // 2, dots, records, HALF_SUMS + 1, TOKENS)
        records = records + TOKENS * RECORD
    return sums


@inline
def float_sums(w: Weights, tile: int, x: Pointer, stride: int, TOKENS: Constant) -> Tile:
    sums = zeros(TOKENS)
    for column in range(w.width):
        weights = w.codes + (tile * w.width + column) * LANES
        prefetch(view(weights, "int8") + AHEAD)
        sums += load(weights) * spread(x + column, stride, TOKENS)
    return sums


@inline
def _share(task: int, tasks: int, w: Weights) -> range:
    tiles = -(-w.rows // LANES)
    return range(task * tiles // tasks, (task + 1) * tiles // tasks)


@inline
def _head_of(tile: int, heads: int, w: Weights) -> int:
    return tile * LANES * heads // w.rows


@inline
def _write(sums: Tile, scratch: Pointer, y: Pointer, w: Weights, tile: int, first: int, stop: int) -> None:
    store(scratch, sums)
    for token in range(first, stop):
        out = y + token * w.rows + tile * LANES
        store_some(out, load(scratch + (token - first) * LANES), w.rows - tile * LANES)


@jit
def packed_tiles(
    task: int, scratch: Pointer, w: Weights, x: Rows, y: Pointer, live: Pointer, tasks: int, heads: int,
    TOKENS: Constant,
) -> None:  # fmt: skip
    for first in range(0, live[0], TOKENS):
        for tile in _share(task, tasks, w):
            before = (first * heads + _head_of(tile, heads, w) * TOKENS) * (w.width // GROUP)
            sums = packed_sums(w, tile, x.start + before * RECORD, TOKENS)
            _write(sums, scratch, y, w, tile, first, min(first + TOKENS, live[0]))


@jit
def float_tiles(
    task: int, scratch: Pointer, w: Weights, x: Rows, y: Pointer, live: Pointer, tasks: int, heads: int,
    TOKENS: Constant,
) -> None:  # fmt: skip
    """Multiply by float weights. The last token tile overlaps the one before, to stay inside the operand."""
    for next_first in range(0, live[0], TOKENS):
        first = max(min(next_first, live[0] - TOKENS), 0)
        for tile in _share(task, tasks, w):
            start = x.start + first * x.stride + _head_of(tile, heads, w) * w.width
            sums = float_sums(w, tile, start, x.stride, TOKENS)
            _write(sums, scratch, y, w, tile, first, min(first + TOKENS, live[0]))


def count_tasks(matrix: Matrix, device: Device) -> int:
    """Return the number of tasks for a matrix: equally many for each thread, but at most one per tile."""
    rounds = -(-matrix.nbytes // (TASK_BYTES * device.processors))
    return min(rounds * device.processors, -(-matrix.rows // LANES))


@lowers(Matmul)
def lower(op: Matmul, context: Context, inputs: Arrays, outputs: Arrays) -> list[Launch]:
    return [bind(context, op.matrix, inputs[0], outputs[0])]


def bind(context: Context, matrix: Matrix, operand: np.ndarray, y: np.ndarray, heads: int = 1) -> Launch:
    """Bind a matmul. With several heads, each run of the operand's columns meets its own run of rows."""
    kernel, tokens, tasks = packed_tiles, token_tile(len(y)), count_tasks(matrix, context.device)
    if matrix.type.dtype is not None:
        kernel, tokens = float_tiles, min(tokens, 1 << len(y).bit_length() - 1)
    w = bind_weights(context, matrix)
    arguments = w, Rows.of(operand), y, context.batch.live, tasks, heads, Constant(tokens)
    return CpuLaunch(kernel, tasks, context.device, *arguments, scratch=tokens * LANES, streams=w.codes)

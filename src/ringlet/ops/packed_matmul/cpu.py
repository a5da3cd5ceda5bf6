"""Tokens times a matrix in the order of `cpu_layout.py`. The sums of 16 rows by a tile of tokens stay in
registers; with one token that is bound by memory, and with eight by the int8 dot product."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringlet.device import Device
from ringlet.ops.cpu.arithmetic import Rows
from ringlet.ops.cpu.forms import LANES
from ringlet.ops.cpu.kernel import Constant, CpuLaunch, inline, jit
from ringlet.ops.cpu.values import Pointer, Tile
from ringlet.ops.cpu.vector import dot, load, prefetch, spread, store, store_some, view, zeros
from ringlet.ops.matrix import Matrix
from ringlet.ops.op import Context, Launch
from ringlet.ops.packed_matmul.cpu_decode import AHEAD, min_at, quads_of, scale_at
from ringlet.ops.packed_matmul.cpu_layout import make_resident
from ringlet.ops.packed_matmul.cpu_orders import NIBBLES
from ringlet.ops.packed_matmul.grid_words import grid_table
from ringlet.ops.sink.cpu import GROUP, HALF_SUMS, RECORD, SCALE, SUM, token_tile

TASK_BYTES = 256 << 10  # of weights, which stay in the L2 cache while all tokens pass
NO_GRID = torch.empty(0, dtype=torch.int32, device="cpu")


class Weights(NamedTuple):
    codes: Any
    blocks: Any
    groups: Any
    grid: Any
    rows: int
    width: int
    TYPE: Constant  # its id
    BITS: Constant  # in a decoded code; 0 for a float type
    ZERO: Constant
    STEP: Constant
    GROUP: Constant
    HAS_MIN: Constant


def bind_weights(context: Context, matrix: Matrix) -> Weights:
    kind = matrix.type
    grid = grid_table(kind, NIBBLES, NO_GRID.device) if kind.grid else NO_GRID
    bits = (max(kind.levels) + kind.offset).bit_length() if kind.levels else kind.bits
    facts = map(Constant, (kind.id, bits, kind.offset, kind.step, kind.group, kind.has_min))
    return Weights(*make_resident(context.store, matrix), grid, matrix.rows, matrix.width, *facts)


@inline
def scale_of(w: Weights, weight: int) -> tuple[Tile, Tile]:
    """`value = code * scale + bias`, at this place among the weights of all tiles' first rows."""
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
    """A tile of rows times a tile of tokens, whose records begin here."""
    sums, groups = zeros(TOKENS), w.width // GROUP
    for group in range(tile * groups, (tile + 1) * groups):
        x, weight = view(records, "int32"), group * GROUP
        if w.GROUP >= GROUP:
            dots = dot(quads_of(w, group, 0, 8), x, RECORD, TOKENS, w.BITS)
            sums = _add_group(sums, w, weight, dots, records, SUM, TOKENS)
        else:
            dots = dot(quads_of(w, group, 0, 4), x, RECORD, TOKENS, w.BITS)
            sums = _add_group(sums, w, weight, dots, records, HALF_SUMS, TOKENS)
            dots = dot(quads_of(w, group, 4, 4), x + 4, RECORD, TOKENS, w.BITS)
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
def _write(sums: Tile, scratch: Pointer, y: Pointer, w: Weights, tile: int, first: int, stop: int) -> None:
    store(scratch, sums)
    for token in range(first, stop):
        out = y + token * w.rows + tile * LANES
        store_some(out, load(scratch + (token - first) * LANES), w.rows - tile * LANES)


@jit
def packed_tiles(
    task: int, scratch: Pointer, w: Weights, x: Rows, y: Pointer, live: Pointer, tasks: int, TOKENS: Constant
) -> None:
    for first in range(0, live[0], TOKENS):
        for tile in _share(task, tasks, w):
            sums = packed_sums(w, tile, x.start + first * (w.width // GROUP) * RECORD, TOKENS)
            _write(sums, scratch, y, w, tile, first, min(first + TOKENS, live[0]))


@jit
def float_tiles(
    task: int, scratch: Pointer, w: Weights, x: Rows, y: Pointer, live: Pointer, tasks: int, TOKENS: Constant
) -> None:
    """The last tile of tokens overlaps the one before it, so as not to read past the operand."""
    for next_first in range(0, live[0], TOKENS):
        first = max(min(next_first, live[0] - TOKENS), 0)
        for tile in _share(task, tasks, w):
            sums = float_sums(w, tile, x.start + first * x.stride, x.stride, TOKENS)
            _write(sums, scratch, y, w, tile, first, min(first + TOKENS, live[0]))


def count_tasks(matrix: Matrix, device: Device) -> int:
    """Equally many for each thread."""
    rounds = -(-matrix.nbytes // (TASK_BYTES * device.processors))
    return min(rounds * device.processors, -(-matrix.rows // LANES))


def bind(context: Context, matrix: Matrix, operand: Tensor, y: Tensor) -> list[Launch]:
    kernel, tokens, tasks = packed_tiles, token_tile(len(y)), count_tasks(matrix, context.device)
    if matrix.type.dtype is not None:
        kernel, tokens = float_tiles, min(tokens, 1 << len(y).bit_length() - 1)
    arguments = (
        bind_weights(context, matrix),
        Rows.of(operand),
        y,
        context.batch.live,
        tasks,
        Constant(tokens),
    )
    return [CpuLaunch(kernel, tasks, context.device, *arguments, scratch=tokens * LANES)]

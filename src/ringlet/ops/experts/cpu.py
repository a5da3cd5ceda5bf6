"""A task is a share of one expert's rows, which stay in the L2 cache while all of that expert's pairs pass.
Their operands are gathered into scratch a tile at a time, where they look like a dense matmul's."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringlet.ops.cpu.arithmetic import Rows, copy, sigmoid
from ringlet.ops.cpu.forms import LANES
from ringlet.ops.cpu.kernel import Constant, CpuLaunch, inline, jit
from ringlet.ops.cpu.values import Pointer, Tile
from ringlet.ops.cpu.vector import load, store, zeros
from ringlet.ops.experts.bank import Bank
from ringlet.ops.experts.cpu_routing import count_batches
from ringlet.ops.experts.routes import Router
from ringlet.ops.op import Context, Launch
from ringlet.ops.packed_matmul.cpu import Weights, bind_weights, count_tasks, float_sums, packed_sums
from ringlet.ops.sink.cpu import GROUP, RECORD, TASK_ROWS, token_tile

NO_BIAS = torch.empty(0, dtype=torch.float32, device="cpu")


class Slabs(NamedTuple):
    scales: Any
    bias: Any
    has_bias: bool
    tiles: int  # of 16 rows, in each
    parts: int
    expert_step: int
    part_step: int
    shares: int  # tasks to a batch


class Pairs(NamedTuple):
    order: Any
    batches: Any
    slots: int
    x: Any
    x_stride: int  # columns from token to token
    slot_stride: int  # and from slot to slot: 0 where they share an input
    x_tile: int  # of the packed operand
    width: int


@inline
def _claim(task: int, slabs: Slabs, pairs: Pairs) -> tuple[int, int, int, range]:
    """An expert, the start and stop of its pairs, and the task's tiles, counted through all parts."""
    batch, share = pairs.batches + task // slabs.shares * 3, task % slabs.shares
    tiles = slabs.parts * slabs.tiles
    own = range(share * tiles // slabs.shares, (share + 1) * tiles // slabs.shares)
    return batch[0], batch[1], batch[2], own


@inline
def _slab_of(slabs: Slabs, expert: int, tile: int) -> int:
    return expert * slabs.expert_step + tile // slabs.tiles * slabs.part_step


@inline
def _scatter(
    sums: Tile, scratch: Pointer, y: Pointer, slabs: Slabs, slab: int, tile: int, pairs: Pairs, places: range
) -> None:
    """`y` is `[tokens, parts, slots, height]`."""
    part, within = divmod(tile, slabs.tiles)
    bias = load(slabs.bias + (slab * slabs.tiles + within) * LANES) if slabs.has_bias else zeros(1)
    store(scratch, sums * slabs.scales[slab] + bias)
    for i, place in enumerate(places):
        token, slot = divmod(pairs.order[place], pairs.slots)
        run = (token * slabs.parts + part) * pairs.slots + slot
        store(y + (run * slabs.tiles + within) * LANES, load(scratch + i * LANES))


@jit
def _gather_records(out: Pointer, pairs: Pairs, first: int, stop: int, count: int) -> None:
    """A short tile repeats its last pair."""
    for i in range(count):
        token, slot = divmod(pairs.order[min(first + i, stop - 1)], pairs.slots)
        groups_before = (token // pairs.x_tile * pairs.x_stride + slot * pairs.slot_stride) // GROUP
        records = pairs.x + (groups_before * pairs.x_tile + token % pairs.x_tile) * RECORD
        for group in range(pairs.width // GROUP):
            for word in range(RECORD):
                out[(group * count + i) * RECORD + word] = records[group * pairs.x_tile * RECORD + word]


@jit
def _gather_floats(out: Pointer, pairs: Pairs, first: int, stop: int, count: int) -> None:
    for i in range(count):
        token, slot = divmod(pairs.order[min(first + i, stop - 1)], pairs.slots)
        copy(pairs.x + token * pairs.x_stride + slot * pairs.slot_stride, out + i * pairs.width, pairs.width)


@jit
def packed_batches(
    task: int, scratch: Pointer, w: Weights, slabs: Slabs, pairs: Pairs, y: Pointer, TOKENS: Constant
) -> None:
    expert, start, stop, tiles = _claim(task, slabs, pairs)
    x = scratch + TOKENS * LANES
    for first in range(start, stop, TOKENS):
        _gather_records(x, pairs, first, stop, TOKENS)
        for tile in tiles:
            slab = _slab_of(slabs, expert, tile)
            sums = packed_sums(w, slab * slabs.tiles + tile % slabs.tiles, x, TOKENS)
            _scatter(sums, scratch, y, slabs, slab, tile, pairs, range(first, min(first + TOKENS, stop)))


@jit
def float_batches(
    task: int, scratch: Pointer, w: Weights, slabs: Slabs, pairs: Pairs, y: Pointer, TOKENS: Constant
) -> None:
    expert, start, stop, tiles = _claim(task, slabs, pairs)
    x = scratch + TOKENS * LANES
    for first in range(start, stop, TOKENS):
        _gather_floats(x, pairs, first, stop, TOKENS)
        for tile in tiles:
            slab = _slab_of(slabs, expert, tile)
            sums = float_sums(w, slab * slabs.tiles + tile % slabs.tiles, x, pairs.width, TOKENS)
            _scatter(sums, scratch, y, slabs, slab, tile, pairs, range(first, min(first + TOKENS, stop)))


@jit
def mix_rows(
    task: int, scratch: Pointer, products: Pointer, weights: Pointer, slots: int, has_shared: bool,
    gate: Rows, shared: Rows, y: Pointer, width: int, live: Pointer,
) -> None:  # fmt: skip
    for token in range(task * TASK_ROWS, min((task + 1) * TASK_ROWS, live[0])):
        opening = sigmoid(zeros(1) + gate.start[token * gate.stride])
        for i in range(0, width, LANES):
            total = opening * load(shared.start + token * shared.stride + i) if has_shared else zeros(1)
            for pair in range(token * slots, (token + 1) * slots):
                total += weights[pair] * load(products + pair * width + i)
            store(y + token * width + i, total)


def _bind_products(
    context: Context, router: Router, bank: Bank, inputs: Sequence[Tensor], y: Tensor
) -> Launch:
    x, routes, matrix = inputs[0], router.carve(inputs[1]), bank.matrix
    shares = count_tasks(matrix.cut(0, bank.parts * bank.height), context.device)
    bias = (NO_BIAS, False) if bank.bias is None else (bank.bias, True)
    slabs = Slabs(bank.scales, *bias, bank.height // LANES, bank.parts, *bank.steps, shares)
    strides = x.stride(0), matrix.width if x.shape[1] > matrix.width else 0
    pairs = Pairs(routes.order, routes.batches, router.slots, x, *strides, token_tile(len(x)), matrix.width)
    tokens = token_tile(-(-len(x) * router.slots // router.experts))  # that an expert gets, on average
    kernel = packed_batches if matrix.type.dtype is None else float_batches
    arguments = bind_weights(context, matrix), slabs, pairs, y, Constant(tokens)
    tasks, scratch = count_batches(router, len(x)) * shares, tokens * (LANES + matrix.width)
    return CpuLaunch(kernel, tasks, context.device, *arguments, scratch=scratch)


def bind_fan_out(
    context: Context, router: Router, bank: Bank, inputs: Sequence[Tensor], y: Tensor
) -> list[Launch]:
    return [_bind_products(context, router, bank, inputs, y)]


def bind_fan_in(
    context: Context, router: Router, bank: Bank, inputs: Sequence[Tensor], y: Tensor
) -> list[Launch]:
    (products,) = context.store.scratch(((len(y), router.slots, bank.height), torch.float32))
    shared = len(inputs) > 2, *map(Rows.of, inputs[2:] or (y, y))
    mixing = products, router.carve(inputs[1]).weights, router.slots, *shared, y, bank.height
    return [
        _bind_products(context, router, bank, inputs, products),
        CpuLaunch(mix_rows, -(-len(y) // TASK_ROWS), context.device, *mixing, context.batch.live),
    ]

"""The experts' matmuls. A task's share of one expert's rows stays in L2 while all of its pairs pass.
The pairs' operands are gathered into scratch a tile at a time, where they look like a dense matmul's."""

from typing import Any, NamedTuple

import numpy as np

from ringlet.backends.base import Launch
from ringlet.backends.common.routes import Routes, needs_of_products
from ringlet.backends.cpu.core import lowers
from ringlet.backends.cpu.core.arithmetic import Rows, copy, sigmoid
from ringlet.backends.cpu.core.context import Arrays, Context
from ringlet.backends.cpu.core.epilogue import GROUP, RECORD, TASK_ROWS, token_tile
from ringlet.backends.cpu.core.isa import LANES
from ringlet.backends.cpu.core.kernel import Constant, inline, jit
from ringlet.backends.cpu.core.launch import CpuLaunch
from ringlet.backends.cpu.core.values import Pointer, Tile
from ringlet.backends.cpu.core.vector import load, store, zeros
from ringlet.backends.cpu.experts.routing import count_batches
from ringlet.backends.cpu.matmul.lower import Weights, bind_weights, count_tasks, float_sums, packed_sums
from ringlet.graph.ops.moe import MoeDown, MoeGateUp, MoeMatmul

NO_BIAS = np.empty(0, np.float32)


class Slabs(NamedTuple):
    scales: Any
    bias: Any
    has_bias: bool
    tiles: int  # tiles of 16 rows in a slab
    parts: int
    expert_step: int
    part_step: int
    shares: int  # tasks per batch


class Pairs(NamedTuple):
    order: Any
    batches: Any
    top_k: int
    x: Any
    x_stride: int  # columns from one token to the next
    slot_stride: int  # columns from one top-k slot to the next; 0 where they share an input
    x_tile: int  # the packed operand's token tile
    width: int


@inline
def _claim(task: int, slabs: Slabs, pairs: Pairs) -> tuple[int, int, int, range]:
    """Return a task's expert, the start and stop of its pairs, and its tiles, counted through all parts."""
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
    """Scale a tile's sums, add the bias, and scatter them into `y`, `[tokens, parts, top_k, height]`."""
    part, within = divmod(tile, slabs.tiles)
    bias = load(slabs.bias + (slab * slabs.tiles + within) * LANES) if slabs.has_bias else zeros(1)
    store(scratch, sums * slabs.scales[slab] + bias)
    for i, place in enumerate(places):
        token, slot = divmod(pairs.order[place], pairs.top_k)
        run = (token * slabs.parts + part) * pairs.top_k + slot
        store(y + (run * slabs.tiles + within) * LANES, load(scratch + i * LANES))


@jit
def _gather_records(out: Pointer, pairs: Pairs, first: int, stop: int, count: int) -> None:
    """Gather the int8 operands of `count` pairs into one tile. A short tile repeats its last pair."""
    for i in range(count):
        token, slot = divmod(pairs.order[min(first + i, stop - 1)], pairs.top_k)
        groups_before = (token // pairs.x_tile * pairs.x_stride + slot * pairs.slot_stride) // GROUP
        records = pairs.x + (groups_before * pairs.x_tile + token % pairs.x_tile) * RECORD
        for group in range(pairs.width // GROUP):
            for word in range(RECORD):
                out[(group * count + i) * RECORD + word] = records[group * pairs.x_tile * RECORD + word]


@jit
def _gather_floats(out: Pointer, pairs: Pairs, first: int, stop: int, count: int) -> None:
    for i in range(count):
        token, slot = divmod(pairs.order[min(first + i, stop - 1)], pairs.top_k)
        copy(pairs.x + token * pairs.x_stride + slot * pairs.slot_stride, out + i * pairs.width, pairs.width)


@inline
def _gathered_float_sums(w: Weights, tile: int, x: Pointer, TOKENS: Constant) -> Tile:
    return float_sums(w, tile, x, w.width, TOKENS)


def _batches_kernel(name: str, gather: Any, multiply: Any) -> Any:
    """Make the kernel for one kind of operand, which `gather` lays out and `multiply` reads."""

    def kernel(
        task: int, scratch: Pointer, w: Weights, slabs: Slabs, pairs: Pairs, y: Pointer, TOKENS: Constant
    ) -> None:
        expert, start, stop, tiles = _claim(task, slabs, pairs)
        x = scratch + TOKENS * LANES
        for first in range(start, stop, TOKENS):
            gather(x, pairs, first, stop, TOKENS)
            for tile in tiles:
                slab = _slab_of(slabs, expert, tile)
                sums = multiply(w, slab * slabs.tiles + tile % slabs.tiles, x, TOKENS)
                _scatter(sums, scratch, y, slabs, slab, tile, pairs, range(first, min(first + TOKENS, stop)))

    kernel.__name__ = name
    return jit(kernel)


packed_batches = _batches_kernel("packed_batches", _gather_records, packed_sums)
float_batches = _batches_kernel("float_batches", _gather_floats, _gathered_float_sums)


@jit
def mix_rows(
    task: int, scratch: Pointer, products: Pointer, weights: Pointer, top_k: int, has_shared: bool,
    has_gate: bool, gate: Rows, shared: Rows, y: Pointer, width: int, live: Pointer,
) -> None:  # fmt: skip
    for token in range(task * TASK_ROWS, min((task + 1) * TASK_ROWS, live[0])):
        opening = sigmoid(zeros(1) + gate.start[token * gate.stride]) if has_gate else zeros(1) + 1.0
        for i in range(0, width, LANES):
            total = opening * load(shared.start + token * shared.stride + i) if has_shared else zeros(1)
            for pair in range(token * top_k, (token + 1) * top_k):
                if weights[pair] != 0:  # A pair that the GPU takes has no product here.
                    total += weights[pair] * load(products + pair * width + i)
            store(y + token * width + i, total)


def _bind_products(op: MoeMatmul, context: Context, inputs: Arrays, y: np.ndarray) -> Launch:
    router, stack = op.router, op.weights
    x, routes, matrix = inputs[0], Routes.of(router, inputs[1]), stack.matrix
    shares = count_tasks(matrix.cut(0, stack.parts * stack.height), context.device)
    bias = NO_BIAS if stack.bias is None else context.constant(stack.bias), stack.bias is not None
    scales = context.constant(stack.scales)
    slabs = Slabs(scales, *bias, stack.height // LANES, stack.parts, *stack.steps, shares)
    strides = x.strides[0] // x.itemsize, matrix.width if x.shape[1] > matrix.width else 0
    pairs = Pairs(routes.order, routes.batches, router.top_k, x, *strides, token_tile(len(x)), matrix.width)
    tokens = token_tile(-(-len(x) * router.top_k // router.experts))  # sized for an average expert
    kernel = packed_batches if matrix.type.dtype is None else float_batches
    arguments = bind_weights(context, matrix), slabs, pairs, y, Constant(tokens)
    tasks, scratch = count_batches(router, len(x)) * shares, tokens * (LANES + matrix.width)
    return CpuLaunch(kernel, tasks, context.device, *arguments, scratch=scratch)


@lowers(MoeGateUp)
def lower_gate_up(op: MoeGateUp, context: Context, inputs: Arrays, outputs: Arrays) -> list[Launch]:
    return [_bind_products(op, context, inputs, outputs[0])]


@lowers(MoeDown, needs=needs_of_products)
def lower_down(op: MoeDown, context: Context, inputs: Arrays, outputs: Arrays) -> list[Launch]:
    router, stack, (y,) = op.router, op.weights, outputs
    (products,) = context.store.scratch((len(y), router.top_k, stack.height))
    shared = len(inputs) > 2, len(inputs) > 3, *map(Rows.of, (y, y, *inputs[2:])[-2:])
    mixing = products, Routes.of(router, inputs[1]).weights, router.top_k, *shared, y, stack.height
    mix = CpuLaunch(mix_rows, -(-len(y) // TASK_ROWS), context.device, *mixing, context.batch.live)
    return [_bind_products(op, context, inputs, products), mix]

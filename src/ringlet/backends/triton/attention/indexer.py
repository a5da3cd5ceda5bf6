"""The indexer of sparse attention: it caches keys, pools each finished block, and chooses the best blocks."""

import triton
import triton.language as tl

from ringlet.backends.base import Launch
from ringlet.backends.common.context import Context, TensorList
from ringlet.backends.triton.attention.append import rope_table
from ringlet.backends.triton.core import lowers
from ringlet.backends.triton.core.batch import PAGE, Span, load_span, locate_tile
from ringlet.backends.triton.core.intrinsics import pdl_launch_dependents, pdl_wait
from ringlet.backends.triton.core.launch import KernelLaunch
from ringlet.backends.triton.core.strided import Strided, load_row
from ringlet.graph.ops.indexer import Indexer

SCORED = tl.constexpr(64)  # blocks whose keys a program holds at once
RANKED = tl.constexpr(1024)  # scores that it holds at once


@triton.jit
def append_index_key(k: Strided, SlotMapping: tl.tensor, Keys: tl.tensor, DIM: tl.constexpr) -> None:
    row, dims = tl.program_id(0), tl.arange(0, triton.next_power_of_2(DIM))
    pdl_launch_dependents()
    slot = tl.load(SlotMapping + row).to(tl.int64)
    pdl_wait()
    wanted = (slot >= 0) & (dims < DIM)
    tl.store(Keys + slot * DIM + dims, load_row(k, row, dims, wanted), wanted)


@triton.jit
def pool_block(
    SlotMapping: tl.tensor, Positions: tl.tensor, Keys: tl.tensor, Pooled: tl.tensor, Gain: tl.tensor,
    eps: tl.tensor, Frequencies: tl.tensor, magnitude: tl.tensor, PAIRS: tl.constexpr, ADJACENT: tl.constexpr,
    DIM: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Make the key of the block that this row's token finishes, if it does."""
    dims = tl.arange(0, triton.next_power_of_2(DIM))
    pdl_launch_dependents()
    slot, position = tl.load(SlotMapping + tl.program_id(0)), tl.load(Positions + tl.program_id(0))
    pdl_wait()
    if slot >= 0 and slot % BLOCK == BLOCK - 1:
        partners, cos, sin = rope_table(position + 1 - BLOCK, dims, Frequencies, magnitude, PAIRS, ADJACENT)
        Block, inside = (
            Keys + (slot + 1 - BLOCK + tl.arange(0, BLOCK)[:, None]).to(tl.int64) * DIM,
            dims < DIM,
        )
        x = tl.sum(tl.load(Block + dims[None, :], inside[None, :], 0.0), 0) / BLOCK
        other = tl.sum(tl.load(Block + partners[None, :], inside[None, :], 0.0), 0) / BLOCK
        turned = (
            x * tl.load(Gain + dims, inside, 0.0) * cos + other * tl.load(Gain + partners, inside, 0.0) * sin
        )
        key = turned * tl.rsqrt(tl.sum(x * x, 0) / DIM + eps)
        tl.store(Pooled + (slot // BLOCK).to(tl.int64) * DIM + dims, key, inside)


@triton.jit
def _slots_of(Pages: tl.tensor, span: Span, positions: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return tl.load(Pages + span.first_page + positions // PAGE, wanted, 0) * PAGE + positions % PAGE


@triton.jit
def _score_blocks(
    q: Strided, row: tl.tensor, Pooled: tl.tensor, Pages: tl.tensor, span: Span, Scores: tl.tensor,
    whole: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Store the bits of each score. With no sign, they sort as the scores do, even beside a NaN."""
    dims = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    for first in range(0, whole, SCORED):
        blocks = first + tl.arange(0, SCORED)
        at = (_slots_of(Pages, span, blocks * BLOCK, blocks < whole) // BLOCK).to(tl.int64)[:, None] * DIM
        keys = tl.load(Pooled + at + dims, (blocks < whole)[:, None] & (dims < DIM), 0.0)
        scores = tl.zeros([SCORED], tl.float32)
        for head in tl.static_range(HEADS):
            scores += tl.maximum(tl.sum(keys * load_row(q, row, head * DIM + dims, dims < DIM), 1), 0.0)
        tl.store(Scores + blocks, scores.to(tl.int32, bitcast=True) & 0x7FFFFFFF, blocks < whole)


@triton.jit
def _count_above(Scores: tl.tensor, whole: tl.tensor, bound: tl.tensor) -> tl.tensor:
    counts = tl.zeros([RANKED], tl.int32)
    for first in range(0, whole, RANKED):
        blocks = first + tl.arange(0, RANKED)
        counts += (tl.load(Scores + blocks, blocks < whole, -1) > bound).to(tl.int32)
    return tl.sum(counts, 0)


@triton.jit(do_not_specialize=["rows", "room"])
def choose_blocks(
    q: Strided, Pooled: tl.tensor, Spans: tl.tensor, Pages: tl.tensor, Scores: tl.tensor, Out: tl.tensor,
    rows: tl.tensor, room: tl.tensor, DECODES: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
    BLOCK: tl.constexpr, COUNT: tl.constexpr,
) -> None:  # fmt: skip
    """List the slots of rows in turn. Each program has `room` for scores, and finds the cut by bisection."""
    WIDTH: tl.constexpr = (COUNT + 1) * BLOCK - 1
    Scores += tl.program_id(0).to(tl.int64) * room
    pdl_launch_dependents()
    pdl_wait()
    for index in range(tl.program_id(0), rows, tl.num_programs(0)):
        if DECODES:
            span, token = load_span(Spans, index), tl.full([], 0, tl.int32)
        else:
            span, token = locate_tile(Spans, index, 1)
        if token < span.tokens:
            row, length = span.row + token, span.past + token + 1
            whole, Own = length // BLOCK, Out + row.to(tl.int64) * WIDTH
            dropped = tl.maximum(whole - COUNT, 0) * BLOCK
            for first in range(tl.where(dropped > 0, COUNT * BLOCK, 0), WIDTH, RANKED):  # those left unranked
                places = first + tl.arange(0, RANKED)
                slots = _slots_of(Pages, span, places + dropped, places + dropped < length)
                tl.store(Own + places, tl.where(places + dropped < length, slots, -1), places < WIDTH)
            if dropped > 0:
                _score_blocks(q, row, Pooled, Pages, span, Scores, whole, HEADS, DIM, BLOCK)
                tl.debug_barrier()
                cut = tl.full([], 0, tl.int32)
                for bit in range(30, -1, -1):
                    trial = cut | 1 << bit
                    cut = tl.where(_count_above(Scores, whole, trial - 1) >= COUNT, trial, cut)
                ties, listed = COUNT - _count_above(Scores, whole, cut), tl.full([], 0, tl.int32)
                for first in range(0, whole, RANKED):
                    blocks = first + tl.arange(0, RANKED)
                    scores = tl.load(Scores + blocks, blocks < whole, -1)
                    tied = (scores == cut).to(tl.int32)
                    taken = ((scores > cut) | (tied == 1) & (tl.cumsum(tied, 0) <= ties)).to(tl.int32)
                    slots = _slots_of(Pages, span, blocks * BLOCK, taken == 1)
                    places = (listed + tl.cumsum(taken, 0) - 1) * BLOCK
                    for within in tl.static_range(BLOCK):
                        tl.store(Own + places + within, slots + within, taken == 1)
                    ties, listed = ties - tl.sum(tied, 0), listed + tl.sum(taken, 0)
                tl.debug_barrier()  # The next row writes over the scores.


@lowers(Indexer)
def lower(op: Indexer, context: Context, inputs: TensorList, outputs: TensorList) -> list[Launch]:
    (q, k), (out,), (keys, pooled) = map(Strided.of, inputs), outputs, context.caches[op.cache]
    device, batch, rope, grid = context.device, context.batch, op.rope, (len(out),)
    room = batch.max_pages * PAGE.value // op.block
    (scores,) = context.store.scratch(((min(len(out), device.processors), room), batch.live.dtype))
    launches: list[Launch] = [
        KernelLaunch(append_index_key, grid, device, k, batch.slot_mapping, keys, rope.dim, num_warps=1),
        KernelLaunch(
            pool_block, grid, device, batch.slot_mapping, batch.positions, keys, pooled,
            context.constant(op.norm.weight), op.norm.eps, context.constant(rope.frequencies), rope.magnitude,
            len(rope.frequencies), rope.adjacent, rope.dim, op.block, num_warps=1,
        ),
    ]  # fmt: skip
    sizes = op.heads, rope.dim, op.block, op.count
    for rows, spans in zip(batch.bucket, (batch.decodes, batch.prefills), strict=True):
        if rows:
            arguments = q, pooled, spans, batch.page_table, scores, out, rows, room, spans is batch.decodes
            grid = (min(rows, len(scores)),)
            launches.append(KernelLaunch(choose_blocks, grid, device, *arguments, *sizes, num_warps=8))
    return launches

"""FlashAttention over paged KV: tiles of queries for prefill, slices of the context for decode."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ringlet.ops.batch_gpu import PAGE, Span, load_span, locate_tile
from ringlet.ops.intrinsics import await_previous, release_next

LOG2_E = tl.constexpr(1.4426950408889634)


class Pool(NamedTuple):
    k: Any  # [pages, KV_HEADS, PAGE, DIM]
    v: Any
    pages: Any  # of the step's sequences, end to end
    HEADS: tl.constexpr
    KV_HEADS: tl.constexpr
    DIM: tl.constexpr
    PADDED_DIM: tl.constexpr


class Softmax(NamedTuple):
    """A running softmax, in base 2: `weighted / total` is the result so far."""

    weighted: tl.tensor
    top: tl.tensor
    total: tl.tensor


@triton.jit
def _start(q: tl.tensor) -> Softmax:
    zeros = tl.zeros([q.shape[0]], tl.float32)
    return Softmax(tl.zeros(q.shape, tl.float32), zeros - float("inf"), zeros)


@triton.jit
def _attend(
    state: Softmax, q: tl.tensor, pool: Pool, span: Span, kv_head: tl.tensor, start: tl.tensor,
    stop: tl.tensor, last_visible: tl.tensor, KEYS: tl.constexpr,
) -> Softmax:  # fmt: skip
    """Takes in keys `start` to `stop`. With no `last_visible` they are whole tiles that every query sees.

    Each query must see the first key that it is ever offered, or its maximum stays at minus infinity.
    """
    weighted, top, total = state.weighted, state.top, state.total
    SCALE: tl.constexpr = LOG2_E * pool.DIM**-0.5
    offsets, dims = tl.arange(0, KEYS), tl.arange(0, pool.PADDED_DIM)[None, :]
    page = tl.load(pool.pages + span.first_page + start // PAGE, start < stop, 0)
    for first in range(start, stop, KEYS):
        tile = (
            (page.to(tl.int64) * pool.KV_HEADS + kv_head) * PAGE + tl.cast(first, tl.int32) % PAGE
        ) * pool.DIM
        at, inside = offsets[:, None] * pool.DIM + dims, dims < pool.DIM
        page = tl.load(pool.pages + span.first_page + (first + KEYS) // PAGE, first + KEYS < stop, 0)
        if last_visible is not None:
            inside &= first + offsets[:, None] < stop  # the rest of a page may hold NaN
        scores = tl.dot(q, tl.trans(tl.load(pool.k + tile + at, inside, 0.0)))
        if last_visible is not None:
            scores = tl.where(first + offsets[None, :] <= last_visible, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * SCALE)
        weights, shrink = tl.exp2(scores * SCALE - new_top[:, None]), tl.exp2(top - new_top)
        values = tl.load(pool.v + tile + at, inside, 0.0)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * shrink[:, None])
        top, total = new_top, total * shrink + tl.sum(weights, 1)
    return Softmax(weighted, top, total)


@triton.jit
def attend_prefill(
    Q: tl.tensor, pool: Pool, Prefills: tl.tensor, Out: tl.tensor, QUERIES: tl.constexpr, KEYS: tl.constexpr
) -> None:
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # the longest tiles go first
    head = program % pool.HEADS
    release_next()
    span, first = locate_tile(Prefills, program // pool.HEADS, QUERIES)
    await_previous()
    if first < span.tokens:
        tokens, dims = first + tl.arange(0, QUERIES)[:, None], tl.arange(0, pool.PADDED_DIM)[None, :]
        at = ((span.row + tokens).to(tl.int64) * pool.HEADS + head) * pool.DIM + dims
        inside = (tokens < span.tokens) & (dims < pool.DIM)
        q, kv_head = tl.load(Q + at, inside, 0.0), head // (pool.HEADS // pool.KV_HEADS)
        diagonal = (span.past + first) // KEYS * KEYS
        stop = span.past + tl.minimum(first + QUERIES, span.tokens)
        state = _attend(_start(q), q, pool, span, kv_head, 0, diagonal, None, KEYS)
        state = _attend(state, q, pool, span, kv_head, diagonal, stop, span.past + tokens, KEYS)
        tl.store(Out + at, state.weighted / state.total[:, None], inside)


@triton.jit
def _slices(span: Span, SPLITS: tl.constexpr, KEYS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The length of the context, and of each slice of it. A short context leaves splits idle."""
    length = span.past + span.tokens
    return length, tl.maximum(tl.cdiv(length, SPLITS * KEYS), 1) * KEYS


@triton.jit
def attend_decode(
    Q: tl.tensor, pool: Pool, Decodes: tl.tensor, Partial: tl.tensor, Weights: tl.tensor,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """The heads that share a KV head are one tile. Each slice leaves a result and its log weight."""
    GROUP: tl.constexpr = pool.HEADS // pool.KV_HEADS
    row, kv_head, split = (
        tl.program_id(0) // pool.KV_HEADS,
        tl.program_id(0) % pool.KV_HEADS,
        tl.program_id(1),
    )
    release_next()
    span = load_span(Decodes, row)
    length, step = _slices(span, SPLITS, KEYS)
    await_previous()
    if split * step < length:
        members, dims = tl.arange(0, QUERIES), tl.arange(0, pool.PADDED_DIM)[None, :]
        heads, inside = tl.program_id(0) * GROUP + members, (members[:, None] < GROUP) & (dims < pool.DIM)
        q = tl.load(Q + heads[:, None] * pool.DIM + dims, inside, 0.0)
        start, stop = split * step, tl.minimum(split * step + step, length)
        state = _attend(_start(q), q, pool, span, kv_head, start, stop, span.past, KEYS)
        at = heads * SPLITS + split
        tl.store(Partial + at[:, None] * pool.DIM + dims, state.weighted / state.total[:, None], inside)
        tl.store(Weights + at, state.top + tl.log2(state.total), members < GROUP)


@triton.jit
def merge_slices(
    Partial: tl.tensor, Weights: tl.tensor, pool: Pool, Decodes: tl.tensor, Out: tl.tensor,
    KEYS: tl.constexpr, SPLITS: tl.constexpr, DIMS: tl.constexpr,
) -> None:  # fmt: skip
    head, dims = tl.program_id(0), tl.program_id(1) * DIMS + tl.arange(0, DIMS)[None, :]
    release_next()
    length, step = _slices(load_span(Decodes, head // pool.HEADS), SPLITS, KEYS)
    await_previous()
    if length > 0:
        splits = tl.arange(0, SPLITS)[:, None]
        at, used = head * SPLITS + splits, splits * step < length
        partial = tl.load(Partial + at * pool.DIM + dims, used & (dims < pool.DIM), 0.0)
        weights = tl.load(Weights + at, used, -float("inf"))
        weights = tl.exp2(weights - tl.max(weights))
        merged = tl.sum(partial * weights, 0, keep_dims=True) / tl.sum(weights)
        tl.store(Out + head * pool.DIM + dims, merged, dims < pool.DIM)

"""FlashAttention: tiles of queries for prefill, slices of the context for decode.

Sequences come from a step's table of spans, with paged keys. With no table they are a dense batch.
"""

import triton
import triton.language as tl

from ringlet.ops.batch_gpu import Span, load_span, locate_tile
from ringlet.ops.flash_attention.softmax import Queries, Rule, result_of, start_softmax, take_in
from ringlet.ops.flash_attention.vectors import Vectors, index_of, load_vectors, store_floats
from ringlet.ops.intrinsics import await_previous, release_next


@triton.jit
def _dense_span(index: tl.tensor, tokens: tl.tensor, keys: tl.tensor) -> Span:
    return Span(index, tokens, keys - tokens, index, index, index)


@triton.jit
def _first_seen(rule: Rule, position: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """The first tile of keys that a query at `position`, or after it, can see."""
    if rule.window is None:
        return 0
    else:
        return tl.maximum(position + 1 - rule.window, 0) // KEYS * KEYS


@triton.jit(do_not_specialize=["tokens", "keys"])
def attend_prefill(
    q: Vectors, k: Vectors, v: Vectors, out: Vectors, rule: Rule, Spans: tl.tensor, Pages: tl.tensor,
    tokens: tl.tensor, keys: tl.tensor, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # the longest tiles go first
    tile, head = program // rule.HEADS, program % rule.HEADS
    release_next()
    if Spans is None:
        tiles = tl.cdiv(tokens, QUERIES)
        span, first = _dense_span(tile // tiles, tokens, keys), tile % tiles * QUERIES
    else:
        span, first = locate_tile(Spans, tile, QUERIES)
    await_previous()
    if first < span.tokens:
        ours = first + tl.arange(0, QUERIES)[:, None]
        inside = ours < span.tokens
        loaded = load_vectors(q, 0, index_of(q, span.row, head, ours), inside)
        queries = Queries(loaded, tl.minimum(ours, span.tokens - 1), head, head // rule.GROUP)
        start, stop = _first_seen(rule, span.past + first, KEYS), span.past + span.tokens
        edge = stop
        if rule.CAUSAL:
            edge, stop = span.past + first, tl.minimum(span.past + first + QUERIES, stop)
        edge = tl.maximum(edge // KEYS * KEYS, start)
        state = start_softmax(queries, rule, True)
        state = take_in(state, queries, k, v, Pages, rule, span, start, edge, KEYS, False)
        state = take_in(state, queries, k, v, Pages, rule, span, edge, stop, KEYS, True)
        store_floats(out, index_of(out, span.row, head, ours), result_of(state), inside)


@triton.jit
def _locate_slices(
    rule: Rule, Spans: tl.tensor, index: tl.tensor, keys: tl.tensor, SPLITS: tl.constexpr, KEYS: tl.constexpr
) -> tuple[Span, tl.tensor, tl.tensor, tl.tensor]:
    """A sequence, the keys that its query sees, and a slice's length. Few keys leave splits idle."""
    span = _dense_span(index, tl.full([], 1, tl.int32), keys) if Spans is None else load_span(Spans, index)
    start, stop = _first_seen(rule, span.past, KEYS), span.past + span.tokens
    return span, start, stop, tl.maximum(tl.cdiv(stop - start, SPLITS * KEYS), 1) * KEYS


@triton.jit(do_not_specialize=["keys"])
def attend_decode(
    q: Vectors, k: Vectors, v: Vectors, Partial: tl.tensor, Weights: tl.tensor, rule: Rule, Spans: tl.tensor,
    Pages: tl.tensor, keys: tl.tensor, QUERIES: tl.constexpr, KEYS: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """The heads that share a KV head are one tile. Each slice leaves a result and its log weight."""
    KV_HEADS: tl.constexpr = rule.HEADS // rule.GROUP
    program, split = tl.program_id(0), tl.program_id(1)
    release_next()
    span, start, stop, step = _locate_slices(rule, Spans, program // KV_HEADS, keys, SPLITS, KEYS)
    start += split * step
    await_previous()
    if start < stop:
        members, dims = tl.arange(0, QUERIES)[:, None], tl.arange(0, q.PADDED_DIM)[None, :]
        inside, kv_head = members < rule.GROUP, program % KV_HEADS
        heads = kv_head * rule.GROUP + tl.minimum(members, rule.GROUP - 1)
        loaded = load_vectors(q, 0, index_of(q, span.row, heads, 0), inside)
        queries = Queries(loaded, tl.full([], 0, tl.int32), heads, kv_head)
        state = start_softmax(queries, rule, split == 0)
        state = take_in(
            state, queries, k, v, Pages, rule, span, start, tl.minimum(start + step, stop), KEYS, True
        )
        at = (program.to(tl.int64) * rule.GROUP + members) * SPLITS + split
        tl.store(Partial + at * q.DIM + dims, result_of(state), inside & (dims < q.DIM))
        tl.store(Weights + at, (state.top + tl.log2(state.total))[:, None], inside)


@triton.jit(do_not_specialize=["keys"])
def merge_slices(
    Partial: tl.tensor, Weights: tl.tensor, out: Vectors, rule: Rule, Spans: tl.tensor, keys: tl.tensor,
    KEYS: tl.constexpr, SPLITS: tl.constexpr, DIMS: tl.constexpr,
) -> None:  # fmt: skip
    program, dims = tl.program_id(0), tl.program_id(1) * DIMS + tl.arange(0, DIMS)[None, :]
    release_next()
    span, start, stop, step = _locate_slices(rule, Spans, program // rule.HEADS, keys, SPLITS, KEYS)
    await_previous()
    if start < stop:
        splits = tl.arange(0, SPLITS)[:, None]
        at, used = program.to(tl.int64) * SPLITS + splits, start + splits * step < stop
        partial = tl.load(Partial + at * out.DIM + dims, used & (dims < out.DIM), 0.0)
        weights = tl.load(Weights + at, used, -float("inf"))
        top = tl.max(weights)
        weights = tl.where(top == -float("inf"), 1.0, tl.exp2(weights - top))  # of zeros, if nothing was seen
        merged = tl.sum(partial * weights, 0, keep_dims=True) / tl.sum(weights)
        tl.store(
            out.data + index_of(out, span.row, program % rule.HEADS, 0) * out.DIM + dims,
            merged,
            dims < out.DIM,
        )

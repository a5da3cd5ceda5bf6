"""Split-KV attention (flash decoding), for queries too few to fill a GPU: slices of the keys, then a merge.

A tile is up to `TOKENS` tokens of one sequence, with the heads that share a KV head. Each slice stores a
partial result and its log-sum-exp, in base 2, at `[row, head, slice]`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ringlet.backends.triton.attention.flash import dense_span, first_seen
from ringlet.backends.triton.attention.softmax import Queries, ScoringArgs, attend_keys, finish, start_softmax
from ringlet.backends.triton.attention.vectors import Vectors, index_of, load_vectors
from ringlet.backends.triton.core.batch import Span, count_tiles, load_span, locate_tile
from ringlet.backends.triton.core.epilogue import hadamard
from ringlet.backends.triton.core.intrinsics import pdl_launch_dependents, pdl_wait


class KVSplits(NamedTuple):
    results: Any
    weights: Any
    COUNT: tl.constexpr
    KEYS: tl.constexpr  # keys in a tile
    QUERIES: tl.constexpr
    TOKENS: tl.constexpr  # tokens in a tile; 1 for decodes
    FRAGMENTS: tl.constexpr  # If true, keys load as in `fragments.py`.


@triton.jit
def _decode_span(Decodes: tl.tensor, index: tl.tensor, keys: tl.tensor) -> Span:
    one = tl.full([], 1, tl.int32)
    span: Span = dense_span(index, one, keys) if Decodes is None else load_span(Decodes, index)
    return span


@triton.jit
def cut_keys(
    slices: KVSplits, rule: ScoringArgs, span: Span, first: tl.tensor, split: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the start and stop of a slice of the keys that the tile at token `first` sees.

    The slices' lengths differ by at most one tile of keys, and the longer ones come first.
    """
    start = first_seen(rule, span.past + first, slices.KEYS)
    stop = span.past + tl.minimum(first + slices.TOKENS, span.tokens)
    if rule.key_ranges is not None:
        stop = span.past + span.tokens
    tiles = tl.cdiv(tl.maximum(stop - start, 0), slices.KEYS)
    each, longer = tiles // slices.COUNT, tiles % slices.COUNT
    start += (split * each + tl.minimum(split, longer)) * slices.KEYS
    return start, tl.minimum(start + (each + (split < longer)) * slices.KEYS, stop)


@triton.jit
def _attend_slice(
    q: Vectors, k: Vectors, v: Vectors, slices: KVSplits, rule: ScoringArgs, Pages: tl.tensor,
    span: Span, first: tl.tensor, row: tl.tensor, kv_head: tl.tensor,
) -> None:  # fmt: skip
    """Attend to this program's slice of the keys. The results of token `first` go to `row`."""
    split = tl.program_id(1)
    start, stop = cut_keys(slices, rule, span, first, split)
    if start < stop:
        members, dims = tl.arange(0, slices.QUERIES)[:, None], tl.arange(0, q.PADDED_DIM)[None, :]
        later = tl.full([], 0, tl.int32)
        if slices.TOKENS > 1:
            later, members = members % slices.TOKENS, members // slices.TOKENS
        inside = (members < rule.GROUP) & (first + later < span.tokens)
        tokens = tl.minimum(first + later, span.tokens - 1)
        heads = kv_head * rule.GROUP + tl.minimum(members, rule.GROUP - 1)
        loaded = load_vectors(q, 0, index_of(q, span.row, heads, tokens), inside)
        queries = Queries(loaded, tokens, heads, kv_head)
        state = attend_keys(
            start_softmax(queries, rule, split == 0), queries, k, v, Pages, rule, span, start, stop,
            slices.KEYS, True, slices.FRAGMENTS,
        )  # fmt: skip
        at = ((row + later).to(tl.int64) * rule.HEADS + heads) * slices.COUNT + split
        tl.store(slices.results + at * q.DIM + dims, finish(state), inside & (dims < q.DIM))
        tl.store(slices.weights + at, (state.top + tl.log2(state.total))[:, None], inside)


@triton.jit(do_not_specialize=["keys"])
def attend_decode(
    q: Vectors, k: Vectors, v: Vectors, slices: KVSplits, rule: ScoringArgs, Decodes: tl.tensor,
    Pages: tl.tensor, keys: tl.tensor,
) -> None:  # fmt: skip
    KV_HEADS: tl.constexpr = rule.HEADS // rule.GROUP
    sequence, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    pdl_launch_dependents()
    span = _decode_span(Decodes, sequence, keys)
    pdl_wait()
    _attend_slice(q, k, v, slices, rule, Pages, span, 0, sequence, kv_head)


@triton.jit
def attend_short(
    q: Vectors,
    k: Vectors,
    v: Vectors,
    slices: KVSplits,
    rule: ScoringArgs,
    Prefills: tl.tensor,
    Pages: tl.tensor,
) -> None:
    """Attend for short prefill chunks. Most steps have one tile, so each program loops over the tiles."""
    pdl_launch_dependents()
    tiles, origin = count_tiles(Prefills, slices.TOKENS), load_span(Prefills, 0).row
    pdl_wait()
    for tile in range(tiles):
        span, first = locate_tile(Prefills, tile, slices.TOKENS)
        _attend_slice(q, k, v, slices, rule, Pages, span, first, span.row + first - origin, tl.program_id(0))


@triton.jit(do_not_specialize=["keys"])
def merge_splits(
    slices: KVSplits, out: Vectors, rule: ScoringArgs, Spans: tl.tensor, keys: tl.tensor, DIMS: tl.constexpr,
    BLOCK: tl.constexpr = 1,
) -> None:  # fmt: skip
    """Merge `DIMS` columns of a head's slices, and undo the values' Hadamard transform of `BLOCK`."""
    program, dims = tl.program_id(0), tl.program_id(1) * DIMS + tl.arange(0, DIMS)[None, :]
    pdl_launch_dependents()
    if slices.TOKENS == 1:
        span, token = _decode_span(Spans, program // rule.HEADS, keys), tl.full([], 0, tl.int32)
    else:
        span, token = locate_tile(Spans, program // rule.HEADS, 1)
    first, splits = token // slices.TOKENS * slices.TOKENS, tl.arange(0, slices.COUNT)[:, None]
    start, stop = cut_keys(slices, rule, span, first, 0)
    starts, stops = cut_keys(slices, rule, span, first, splits)
    pdl_wait()
    if token < span.tokens and start < stop:
        at, used = program.to(tl.int64) * slices.COUNT + splits, starts < stops
        partial = tl.load(slices.results + at * out.DIM + dims, used & (dims < out.DIM), 0.0)
        weights = tl.load(slices.weights + at, used, -float("inf"))
        top = tl.max(weights)
        weights = tl.where(top == -float("inf"), 1.0, tl.exp2(weights - top))  # All -inf: average zeros.
        merged = hadamard(tl.sum(partial * weights, 0), BLOCK)[None, :] / (tl.sum(weights) * BLOCK**0.5)
        at = index_of(out, span.row, program % rule.HEADS, token)
        tl.store(out.data + at * out.DIM + dims, merged, dims < out.DIM)

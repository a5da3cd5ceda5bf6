"""FlashAttention for prefill, on tiles of queries.

Sequences come from a step's table of spans, with paged keys. With no table they are a dense batch.
"""

import triton
import triton.language as tl

from ringlet.backends.triton.attention.softmax import Queries, ScoringArgs, attend_keys, finish, start_softmax
from ringlet.backends.triton.attention.vectors import Vectors, index_of, load_vectors, store_floats
from ringlet.backends.triton.core.batch import Span, locate_tile
from ringlet.backends.triton.core.intrinsics import pdl_launch_dependents, pdl_wait


@triton.jit
def dense_span(index: tl.tensor, tokens: tl.tensor, keys: tl.tensor) -> Span:
    return Span(index, tokens, keys - tokens, index, index, index)


@triton.jit
def first_seen(rule: ScoringArgs, position: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """Return the start of the first tile of keys that a query at or after `position` can see."""
    if rule.window is None:
        return 0
    else:
        return tl.maximum(position + 1 - rule.window, 0) // KEYS * KEYS


@triton.jit(do_not_specialize=["tokens", "keys"])
def attend_prefill(
    q: Vectors, k: Vectors, v: Vectors, out: Vectors, rule: ScoringArgs, Spans: tl.tensor, Pages: tl.tensor,
    tokens: tl.tensor, keys: tl.tensor, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # The longest tiles start first.
    tile, head = program // rule.HEADS, program % rule.HEADS
    pdl_launch_dependents()
    if Spans is None:
        tiles = tl.cdiv(tokens, QUERIES)
        span, first = dense_span(tile // tiles, tokens, keys), tile % tiles * QUERIES
    else:
        span, first = locate_tile(Spans, tile, QUERIES)
    pdl_wait()
    if first < span.tokens:
        ours = first + tl.arange(0, QUERIES)[:, None]
        inside = ours < span.tokens
        loaded = load_vectors(q, 0, index_of(q, span.row, head, ours), inside)
        queries = Queries(loaded, tl.minimum(ours, span.tokens - 1), head, head // rule.GROUP)
        start, stop = first_seen(rule, span.past + first, KEYS), span.past + span.tokens
        edge = stop
        if rule.CAUSAL:
            edge, stop = span.past + first, tl.minimum(span.past + first + QUERIES, stop)
        if rule.key_ranges is not None:  # Tiles need no mask only if all the ranges start together.
            First = rule.key_ranges + 2 * (span.row + first)
            Last = rule.key_ranges + 2 * (span.row + tl.minimum(first + QUERIES, span.tokens) - 1)
            start, stop = tl.maximum(start, tl.load(First) // KEYS * KEYS), tl.load(Last + 1)
            edge = tl.where(tl.load(Last) <= start, tl.load(First + 1), 0)
        edge = tl.maximum(edge // KEYS * KEYS, start)
        state = start_softmax(queries, rule, True)
        state = attend_keys(state, queries, k, v, Pages, rule, span, start, edge, KEYS, False)
        state = attend_keys(state, queries, k, v, Pages, rule, span, edge, stop, KEYS, True)
        store_floats(out, index_of(out, span.row, head, ours), finish(state), inside)

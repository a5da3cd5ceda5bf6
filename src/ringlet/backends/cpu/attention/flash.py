"""Online softmax over a few keys at a time, which are first widened to fp32 in the L1 cache.

With many queries a vector's lanes are queries, and no sum crosses lanes. With one they are a head's columns.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from ringlet.backends.cpu.attention.vectors import Vectors, decode, index_of, rotate
from ringlet.backends.cpu.core import vector
from ringlet.backends.cpu.core.arithmetic import copy, exp, fill, maximum, whole_vectors
from ringlet.backends.cpu.core.batch import Span, read_span
from ringlet.backends.cpu.core.isa import ISA, LANES
from ringlet.backends.cpu.core.kernel import inline, jit
from ringlet.backends.cpu.core.values import Pointer, Tile
from ringlet.backends.cpu.core.vector import lanes, load, load_rows, spread, store, where, zeros
from ringlet.graph.ops.state import PAGE

DEPTH = ISA.depth
KEYS = 64  # keys that many queries take at a time
ABSENT = np.empty((0, 0, 0, 0), np.float32)
NO_RANGES = np.empty(0, np.int32)
LOWEST = float(np.finfo(np.float32).min)


class Problem(NamedTuple):
    """Attention's tensors. Queries and outputs are `[rows, heads, dim]`. Unpaged, a sequence is one page."""

    queries: Any
    out: Any
    keys: Vectors
    values: Vectors
    heads: int
    kv_heads: int
    scale: float
    spans: Any
    pages: Any
    paged: bool
    latent: bool = False  # If true, a query has a second part, whose product with the value joins the score.


class ScoringArgs(NamedTuple):
    """`Scoring` as a kernel's argument. An absent option is zero, or has its flag false."""

    causal: bool
    window: int
    softcap: float
    slopes: Any
    has_slopes: bool
    sinks: Any
    has_sinks: bool
    mask: Any  # The mask is added to the scores.
    mask_strides: tuple[int, ...]
    has_mask: bool
    key_ranges: Any
    ranged: bool

    @classmethod
    def of(
        cls, causal: bool, window: int | None = None, sinks: Any = None, softcap: float | None = None,
        slopes: Any = None, mask: Any = None,
    ) -> Self:  # fmt: skip
        """Gather the options. The arrays are fp32, and `mask` is `[batch, heads, queries, keys]`."""
        biases = (part for x in (slopes, sinks) for part in ((ABSENT, False) if x is None else (x, True)))
        added = ABSENT if mask is None else mask
        masking = added, tuple(stride // 4 for stride in added.strides), mask is not None
        return cls._make((causal, window or 0, float(softcap or 0), *biases, *masking, NO_RANGES, False))


@inline
def _widen(
    p: Problem, cache: Vectors, span: Span, kv_head: int, first: int, count: int, out: Pointer
) -> None:
    outer, key = (
        (p.pages[span.first_page + first // PAGE], first % PAGE) if p.paged else (span.first_page, first)
    )
    decode(cache, index_of(cache, outer, kv_head, key), count, out)


def one_query_scratch(width: int, heads: int) -> int:
    return 2 * LANES * width + LANES + heads * (2 * width + 2 * LANES)


@jit
def attend_one_query(task: int, scratch: Pointer, p: Problem, rules: ScoringArgs, heads: int) -> None:
    """Attend one query with `heads` heads that share a KV head. Of `rules`, only window and sinks apply."""
    sequence, first_head = divmod(task * heads, p.heads)
    span, dim, width = read_span(p.spans, sequence), p.values.dim, whole_vectors(p.values.dim)
    key_width, query_dim = whole_vectors(p.keys.dim), p.keys.dim + p.latent * dim
    query_width = key_width + p.latent * width
    if not span.tokens:
        return
    keys, values, weights = scratch, scratch + LANES * key_width, scratch + LANES * (key_width + width)
    own, size = weights + LANES, query_width + width + 2 * LANES  # for each head: query, output, sums, top
    at, kv_head = span.row * p.heads + first_head, first_head // (p.heads // p.kv_heads)
    fill(own, heads * size, 0.0)
    for head in range(heads):
        copy(p.queries + (at + head) * query_dim, own + head * size, query_dim)
        sums = own + head * size + query_width + width
        sink = rules.sinks[first_head + head] if rules.has_sinks else LOWEST
        sums[0], sums[LANES] = 1.0 if sink > LOWEST else 0.0, max(sink, LOWEST)
    oldest = max(span.past + 1 - rules.window, 0) if rules.window else 0
    for first in range(oldest // LANES * LANES, span.past + 1, LANES):
        count = min(span.past + 1 - first, LANES)
        _widen(p, p.keys, span, kv_head, first, count, keys)
        _widen(p, p.values, span, kv_head, first, count, values)
        for head in range(heads):
            query = own + head * size
            out, sums, top = query + query_width, query + query_width + width, query + (size - LANES)
            products = zeros(LANES)
            for i in range(0, key_width, LANES):
                products += load_rows(keys + i, key_width, LANES) * load(query + i)
            for i in range(0, p.latent * width, LANES):
                products += load_rows(values + i, width, LANES) * load(query + key_width + i)
            scores = where(lanes() < count, vector.totals(products) * p.scale, -np.inf)
            scores = where(lanes() < oldest - first, -np.inf, scores)
            new_top = max(vector.largest(scores), top[0])
            fade, top[0] = exp(zeros(1) + (top[0] - new_top)), new_top
            store(weights, exp(scores - new_top))
            store(sums, load(sums) * fade + load(weights))
            for i in range(0, width, LANES):
                added = vector.add_rows(load_rows(values + i, width, LANES) * spread(weights, 1, LANES))
                store(out + i, load(out + i) * fade + added)
    for head in range(heads):
        out = own + head * size + query_width
        for i in range(0, width, LANES):
            store(out + i, load(out + i) / vector.total(load(out + width)))
        rotate(out, p.values)
        copy(out, p.out + (at + head) * dim, dim)


@inline
def _contain_nan(value: Pointer, width: int, weights: Pointer) -> None:
    """Move what is not finite from a value into its nonzero weights, since zero times NaN is NaN."""
    probe = zeros(1)
    for i in range(0, width, LANES):
        probe += load(value + i) * 0.0
    if np.isnan(vector.total(probe)):
        fill(value, width, 0.0)
        store(weights, where(load(weights) > 0, np.nan, load(weights)))


class Queries(NamedTuple):
    """The scratch of `LANES` queries, one to a lane. Query `token * group + i` is head `i` of a KV head."""

    columns: Any  # [query's size, LANES]
    out: Any  # [value's size, LANES]
    top: Any
    sums: Any
    positions: Any
    slopes: Any
    starts: Any  # Each query sees the keys from its start to its stop, unless a mask hides some.
    stops: Any


def queries_scratch(width: int) -> int:
    return LANES * (2 * width + 6)


def many_queries_scratch(width: int, stacked: int) -> int:
    return KEYS * (2 * width + LANES) + stacked * queries_scratch(width)


_queries_scratch = inline(queries_scratch)


@inline
def _queries_at(scratch: Pointer, width: int, index: int) -> Queries:
    columns = scratch + index * _queries_scratch(width)
    top = columns + 2 * LANES * width
    return Queries(
        columns, columns + LANES * width, top, top + LANES,
        top + 2 * LANES, top + 3 * LANES, top + 4 * LANES, top + 5 * LANES,
    )  # fmt: skip


@inline
def _begin(
    q: Queries, staged: Pointer, p: Problem, rules: ScoringArgs, span: Span, kv_head: int, first_query: int
) -> None:
    """Load the queries, and find the keys that each sees. Spare lanes repeat the last query."""
    group, query_dim = p.heads // p.kv_heads, p.keys.dim + p.latent * p.values.dim
    width = whole_vectors(query_dim)
    for lane in range(LANES):
        token, member = divmod(min(first_query + lane, span.tokens * group - 1), group)
        head, position = kv_head * group + member, span.past + token
        copy(p.queries + ((span.row + token) * p.heads + head) * query_dim, staged + lane * width, query_dim)
        start, stop = 0, position + 1 if rules.causal else span.past + span.tokens
        if rules.ranged:
            start, stop = (
                rules.key_ranges[2 * (span.row + token)],
                rules.key_ranges[2 * (span.row + token) + 1],
            )
        if rules.window:
            start = max(start, position + 1 - rules.window)
            stop = stop if rules.ranged else min(stop, position + rules.window)
        q.positions[lane], q.starts[lane], q.stops[lane] = position, start, stop
        q.slopes[lane] = rules.slopes[span.first_page * p.heads + head] if rules.has_slopes else 0.0
        q.top[lane] = rules.sinks[head] if rules.has_sinks else -np.inf
    for i in range(0, width, LANES):
        store(q.columns + i * LANES, vector.transposed(load_rows(staged + i, width, LANES)))
    fill(q.out, LANES * whole_vectors(p.values.dim), 0.0)
    sinks = load(q.top)
    store(q.top, maximum(sinks, LOWEST))
    store(q.sums, exp(sinks - load(q.top)))


@inline
def _score(q: Queries, scores: Pointer, key: int, rules: ScoringArgs) -> Tile:
    score, distance = load(scores), load(q.positions) - key
    if rules.softcap:
        x = score / rules.softcap  # The closed form of tanh cancels near 0, so a series is used there.
        series = x + x * x * x * (x * x * (2 / 15 - x * x * (17 / 315)) - 1 / 3)
        score = where(x * x < 0.02, series, 1.0 - 2.0 / (1.0 + exp(2.0 * x))) * rules.softcap
    score -= load(q.slopes) * maximum(distance, 0.0 - distance)
    return where(load(q.starts) <= key, where(load(q.stops) > key, score, -np.inf), -np.inf)


@inline
def _add_mask(
    scores: Pointer, p: Problem, rules: ScoringArgs, span: Span, kv_head: int, first_query: int, key: int
) -> None:
    group, (by_batch, by_head, by_query, by_key) = p.heads // p.kv_heads, rules.mask_strides
    for lane in range(min(span.tokens * group - first_query, LANES)):
        token, member = divmod(first_query + lane, group)
        at = span.first_page * by_batch + (kv_head * group + member) * by_head
        added = rules.mask[at + token * by_query + key * by_key]
        scores[lane] = added if added == -np.inf else scores[lane] + added


@inline
def _attend_keys(
    q: Queries, keys: Pointer, values: Pointer, scores: Pointer, p: Problem, rules: ScoringArgs, span: Span,
    kv_head: int, first_query: int, first: int,
) -> None:  # fmt: skip
    """Take the `KEYS` widened keys from `first` on into the online softmax, as far as a query sees them."""
    dim, width, key_width = p.values.dim, whole_vectors(p.values.dim), whole_vectors(p.keys.dim)
    start, stop = (
        max(int(q.starts[0]) - first, 0) // LANES * LANES,
        min(int(q.stops[LANES - 1]) - first, KEYS),
    )
    for key in range(start, stop, DEPTH):
        products = zeros(DEPTH)
        for i in range(p.keys.dim):
            products += spread(keys + key * key_width + i, key_width, DEPTH) * load(q.columns + i * LANES)
        for i in range(p.latent * dim):
            query = load(q.columns + (p.keys.dim + i) * LANES)
            products += spread(values + key * width + i, width, DEPTH) * query
        store(scores + key * LANES, products * p.scale)
    # Most keys are seen by every query, and their scores need no more work.
    plain = not (rules.softcap or rules.has_slopes or rules.has_mask)
    all_from, all_until = int(q.starts[LANES - 1]) - first, int(q.stops[0]) - first if plain else 0
    top = old_top = load(q.top)
    for key in range(start, stop):
        row = scores + key * LANES
        if not all_from <= key < all_until:
            store(row, _score(q, row, first + key, rules))
            if rules.has_mask:
                _add_mask(row, p, rules, span, kv_head, first_query, first + key)
        top = maximum(top, load(row))
    fade = exp(old_top - top)
    sums = load(q.sums) * fade
    for key in range(start, stop):
        weights = exp(load(scores + key * LANES) - top)
        store(scores + key * LANES, weights)
        sums += weights
    store(q.top, top)
    store(q.sums, sums)
    for key in range(start, stop if rules.has_mask else 0):
        _contain_nan(values + key * width, width, scores + key * LANES)
    for i in range(0, dim if start < stop else 0, DEPTH):
        some = load_rows(q.out + i * LANES, LANES, DEPTH) * fade
        for key in range(start, stop):
            some += spread(values + key * width + i, 1, DEPTH) * load(scores + key * LANES)
        store(q.out + i * LANES, some)


@inline
def _finish(q: Queries, staged: Pointer, p: Problem, span: Span, kv_head: int, first_query: int) -> None:
    dim, width, group = p.values.dim, whole_vectors(p.values.dim), p.heads // p.kv_heads
    shrink = where(load(q.sums) <= 0, 0.0, 1.0 / load(q.sums))  # A query that sees no key gives zeros.
    for i in range(0, width, LANES):
        store(staged + i * LANES, vector.transposed(load_rows(q.out + i * LANES, LANES, LANES) * shrink))
    for lane in range(min(span.tokens * group - first_query, LANES)):
        token, member = divmod(first_query + lane, group)
        for i in range(0, width, LANES):
            store(q.out + i, load(staged + (i + lane) * LANES))
        rotate(q.out, p.values)
        copy(q.out, p.out + ((span.row + token) * p.heads + kv_head * group + member) * dim, dim)


@jit
def attend_many_queries(
    task: int, scratch: Pointer, p: Problem, rules: ScoringArgs, parts: int, stacked: int
) -> None:
    """Attend one of `parts` shares of a sequence's KV head. The shares interleave, to be equally long.

    A key is widened once for `stacked` vectors of queries.
    """
    span, kv_head = read_span(p.spans, task // parts // p.kv_heads), task // parts % p.kv_heads
    total, widest = span.tokens * (p.heads // p.kv_heads), whole_vectors(p.keys.dim + p.latent * p.values.dim)
    key_width, width = whole_vectors(p.keys.dim), whole_vectors(p.values.dim)
    keys, values, scores = scratch, scratch + KEYS * widest, scratch + 2 * KEYS * widest
    own = scores + KEYS * LANES
    for first_query in range(task % parts * stacked * LANES, total, parts * stacked * LANES):
        count = min(-(-(total - first_query) // LANES), stacked)
        for i in range(count):
            _begin(_queries_at(own, widest, i), keys, p, rules, span, kv_head, first_query + i * LANES)
        start = int(_queries_at(own, widest, 0).starts[0]) // LANES * LANES
        stop = int(_queries_at(own, widest, count - 1).stops[LANES - 1])
        for first in range(start // KEYS * KEYS, stop, KEYS):
            for key in range(max(start - first, 0), min(stop - first, KEYS), LANES):
                some = min(stop - first - key, LANES)
                _widen(p, p.keys, span, kv_head, first + key, some, keys + key * key_width)
                _widen(p, p.values, span, kv_head, first + key, some, values + key * width)
            for i in range(count):
                q, at = _queries_at(own, widest, i), first_query + i * LANES
                _attend_keys(q, keys, values, scores, p, rules, span, kv_head, at, first)
        for i in range(count):
            _finish(_queries_at(own, widest, i), keys, p, span, kv_head, first_query + i * LANES)

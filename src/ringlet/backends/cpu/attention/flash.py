"""Online softmax over 16 keys at a time, which are first widened to fp32 in the L1 cache.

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
def _score(product: Tile, distance: Tile, slopes: Tile, scale: float, rules: ScoringArgs) -> Tile:
    score, apart = product * scale, maximum(distance, 0.0 - distance)
    if rules.softcap:
        x = score / rules.softcap  # The closed form of tanh cancels near 0, so a series is used there.
        series = x + x * x * x * (x * x * (2 / 15 - x * x * (17 / 315)) - 1 / 3)
        score = where(x * x < 0.02, series, 1.0 - 2.0 / (1.0 + exp(2.0 * x))) * rules.softcap
    score -= slopes * apart
    if rules.causal:
        score = where(distance >= 0, score, -np.inf)
    if rules.ranged:
        apart = distance
    return where(apart < rules.window, score, -np.inf) if rules.window else score


@inline
def _contain_nan(value: Pointer, width: int, weights: Pointer) -> None:
    """Move what is not finite from a value into its nonzero weights, since zero times NaN is NaN."""
    probe = zeros(1)
    for i in range(0, width, LANES):
        probe += load(value + i) * 0.0
    if np.isnan(vector.total(probe)):
        fill(value, width, 0.0)
        store(weights, where(load(weights) > 0, np.nan, load(weights)))


def many_queries_scratch(width: int) -> int:
    return LANES * (4 * width + LANES + 5)


@inline
def _attend_lanes(
    scratch: Pointer, p: Problem, rules: ScoringArgs, span: Span, kv_head: int, first_query: int
) -> None:
    """Attend `LANES` queries, one per lane. Query `token * group + i` is head `i` of the KV head's group."""
    dim, width, group = p.values.dim, whole_vectors(p.values.dim), p.heads // p.kv_heads
    key_width, query_dim = whole_vectors(p.keys.dim), p.keys.dim + p.latent * dim
    keys, widened, out = scratch, scratch + LANES * key_width, scratch + LANES * (key_width + width)
    queries = out + LANES * width
    scores = queries + LANES * query_dim
    positions = scores + LANES * LANES
    slopes, sinks = positions + LANES, positions + 2 * LANES
    starts, stops = positions + 3 * LANES, positions + 4 * LANES
    live = min(span.tokens * group - first_query, LANES)
    for lane in range(LANES):
        token, member = divmod(first_query + min(lane, live - 1), group)
        head = kv_head * group + member
        for i in range(query_dim):
            queries[i * LANES + lane] = p.queries[((span.row + token) * p.heads + head) * query_dim + i]
        positions[lane] = span.past + token
        slopes[lane] = rules.slopes[span.first_page * p.heads + head] if rules.has_slopes else 0.0
        sinks[lane] = rules.sinks[head] if rules.has_sinks else -np.inf
        if rules.ranged:
            own = rules.key_ranges + 2 * (span.row + token)
            starts[lane], stops[lane] = own[0], own[1]
    fill(out, LANES * width, 0.0)
    top = maximum(load(sinks), LOWEST)
    sums = exp(load(sinks) - top)

    start, stop = 0, span.past + span.tokens
    if rules.causal:
        stop = span.past + (first_query + live - 1) // group + 1
    if rules.window:
        stop = min(stop, span.past + (first_query + live - 1) // group + rules.window)
        start = max(span.past + first_query // group - rules.window + 1, 0) // LANES * LANES
    if rules.ranged:
        start, stop = max(start, int(starts[0]) // LANES * LANES), int(stops[LANES - 1])
    for first in range(start, stop, LANES):
        count = min(stop - first, LANES)
        _widen(p, p.keys, span, kv_head, first, count, keys)
        _widen(p, p.values, span, kv_head, first, count, widened)
        for key in range(0, count, DEPTH):
            products = zeros(DEPTH)
            for i in range(p.keys.dim):
                products += spread(keys + key * key_width + i, key_width, DEPTH) * load(queries + i * LANES)
            for i in range(p.latent * dim):
                query = load(queries + (p.keys.dim + i) * LANES)
                products += spread(widened + key * width + i, width, DEPTH) * query
            store(scores + key * LANES, products)
        old_top = top
        for key in range(count):
            row = scores + key * LANES
            store(row, _score(load(row), load(positions) - (first + key), load(slopes), p.scale, rules))
            if rules.ranged:
                begun = where(load(starts) <= first + key, load(row), -np.inf)
                store(row, where(load(stops) > first + key, begun, -np.inf))
            for lane in range(live if rules.has_mask else 0):
                token, member = divmod(first_query + lane, group)
                by_batch, by_head, by_query, by_key = rules.mask_strides
                at = span.first_page * by_batch + (kv_head * group + member) * by_head
                added = rules.mask[at + token * by_query + (first + key) * by_key]
                row[lane] = added if added == -np.inf else row[lane] + added
            top = maximum(top, load(row))
        fade = exp(old_top - top)
        sums *= fade
        for key in range(count):
            weights = exp(load(scores + key * LANES) - top)
            store(scores + key * LANES, weights)
            sums += weights
        for key in range(count if rules.has_mask else 0):
            _contain_nan(widened + key * width, width, scores + key * LANES)
        for i in range(0, dim, DEPTH):
            some = load_rows(out + i * LANES, LANES, DEPTH) * fade
            for key in range(count):
                some += spread(widened + key * width + i, 1, DEPTH) * load(scores + key * LANES)
            store(out + i * LANES, some)

    store(scores, where(sums <= 0, 0.0, 1.0 / sums))  # A query that sees no key gives zeros.
    for lane in range(live):
        token, member = divmod(first_query + lane, group)
        for i in range(dim):
            widened[i] = out[i * LANES + lane] * scores[lane]
        rotate(widened, p.values)
        copy(widened, p.out + ((span.row + token) * p.heads + kv_head * group + member) * dim, dim)


@jit
def attend_many_queries(task: int, scratch: Pointer, p: Problem, rules: ScoringArgs, parts: int) -> None:
    """Attend one of `parts` shares of a sequence's KV head. The shares interleave, to be equally long."""
    span = read_span(p.spans, task // parts // p.kv_heads)
    for first in range(task % parts * LANES, span.tokens * (p.heads // p.kv_heads), parts * LANES):
        _attend_lanes(scratch, p, rules, span, task // parts % p.kv_heads, first)

"""Latent attention's kernels. A tile of cached latents is loaded once, and serves as keys and as values."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ringlet.backends.triton.attention.softmax import (
    LOG2_E,
    ScoringArgs,
    Softmax,
    dot_keys,
    finish,
    load_tile,
    page_of,
)
from ringlet.backends.triton.attention.split_kv import KVSplits, cut_keys
from ringlet.backends.triton.attention.vectors import Vectors, index_of, load_vectors, store_floats
from ringlet.backends.triton.core.batch import PAGE, Span, load_span, locate_tile
from ringlet.backends.triton.core.intrinsics import pdl_launch_dependents, pdl_wait


class Latent(NamedTuple):
    """Both kinds of queries, and the two parts of the cache that they meet."""

    q: Vectors
    q_latent: Vectors
    keys: Vectors
    latents: Vectors
    pages: Any
    KEYS: tl.constexpr  # keys in a tile


@triton.jit
def _attend(
    p: Latent, rule: ScoringArgs, span: Span, heads: tl.tensor, tokens: tl.tensor, inside: tl.tensor,
    start: tl.tensor, stop: tl.tensor,
) -> Softmax:  # fmt: skip
    """Attend to keys `start` to `stop`. Of `heads` and `tokens`, one is a column and the other a scalar."""
    at, head = index_of(p.q, span.row, heads, tokens), tl.full([], 0, tl.int32)
    q, q_latent = load_vectors(p.q, 0, at, inside), load_vectors(p.q_latent, 0, at, inside)
    weighted, total = tl.zeros(q_latent.shape, tl.float32), tl.zeros([q.shape[0]], tl.float32)
    top, page = total - float("inf"), page_of(p.pages, span, start, stop)
    for first in range(start, stop, p.KEYS):
        keys, token = first + tl.arange(0, p.KEYS), first - first // PAGE * PAGE
        k = load_tile(p.keys, page, head, token, keys[:, None] < stop)
        latents = load_tile(p.latents, page, head, token, keys[:, None] < stop)
        products = dot_keys(q_latent, latents, rule, tl.dot(q.to(k.dtype), tl.trans(k)))
        scores = tl.where(
            keys[None, :] <= span.past + tokens, products * (rule.scale * LOG2_E), -float("inf")
        )
        new_top = tl.maximum(top, tl.max(scores, 1))
        shift = tl.where(new_top == -float("inf"), 0.0, new_top)
        weights, shrink = tl.exp2(scores - shift[:, None]), tl.exp2(top - shift)
        weighted = tl.dot(weights.to(latents.dtype), latents, weighted * shrink[:, None])
        top, total = new_top, total * shrink + tl.sum(weights, 1)
        page = page_of(p.pages, span, first + p.KEYS, stop)
    return Softmax(weighted, top, total)


@triton.jit
def attend_latent_split(p: Latent, slices: KVSplits, rule: ScoringArgs, Spans: tl.tensor) -> None:
    """Attend a tile of one token's heads to a slice of the keys, for `merge_splits` to finish."""
    row, split = tl.program_id(0), tl.program_id(1)
    pdl_launch_dependents()
    if slices.TOKENS == 1:
        span, token = load_span(Spans, row), tl.full([], 0, tl.int32)
    else:
        span, token = locate_tile(Spans, row, 1)
    start, stop = cut_keys(slices, rule, span, token // slices.TOKENS * slices.TOKENS, split)
    pdl_wait()
    if token < span.tokens and start < stop:
        heads = tl.program_id(2) * slices.QUERIES + tl.arange(0, slices.QUERIES)[:, None]
        inside, dims = heads < rule.HEADS, tl.arange(0, p.latents.PADDED_DIM)[None, :]
        state = _attend(p, rule, span, heads, token, inside, start, stop)
        at = (row.to(tl.int64) * rule.HEADS + heads) * slices.COUNT + split
        tl.store(slices.results + at * p.latents.DIM + dims, finish(state), inside & (dims < p.latents.DIM))
        tl.store(slices.weights + at, (state.top + tl.log2(state.total))[:, None], inside)


@triton.jit
def attend_latent_prefill(
    p: Latent, out: Vectors, rule: ScoringArgs, Prefills: tl.tensor, QUERIES: tl.constexpr
) -> None:
    """Attend a tile of one head's tokens to all the keys that they see."""
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # The longest tiles start first.
    pdl_launch_dependents()
    span, first = locate_tile(Prefills, program // rule.HEADS, QUERIES)
    pdl_wait()
    if first < span.tokens:
        head, tokens = program % rule.HEADS, first + tl.arange(0, QUERIES)[:, None]
        inside, stop = tokens < span.tokens, span.past + tl.minimum(first + QUERIES, span.tokens)
        state = _attend(p, rule, span, head, tokens, inside, 0, stop)
        store_floats(out, index_of(out, span.row, head, tokens), finish(state), inside)

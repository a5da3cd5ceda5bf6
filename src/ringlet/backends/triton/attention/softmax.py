"""The inner loop of FlashAttention: an online softmax, in base 2, over one tile of keys at a time."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.target_info import is_hip

from ringlet.backends.common.scoring import Scoring
from ringlet.backends.triton.attention.fragments import load_keys, order_like_keys
from ringlet.backends.triton.attention.vectors import Vectors, index_of, load_vectors
from ringlet.backends.triton.core.batch import PAGE, Span
from ringlet.backends.triton.core.intrinsics import has_ptx

LOG2_E = tl.constexpr(1.4426950408889634)


class ScoringArgs(NamedTuple):
    """`Scoring` as a kernel's argument."""

    scale: Any
    mask: Any
    mask_batch_stride: Any
    mask_head_stride: Any
    mask_query_stride: Any
    mask_key_stride: Any
    slopes: Any
    softcap: Any
    window: Any
    sinks: Any
    key_ranges: Any
    CAUSAL: tl.constexpr
    ONLY_SCALES: tl.constexpr  # If true, the scale is folded into the multiply-add before exp2.
    HEADS: tl.constexpr
    GROUP: tl.constexpr  # heads that share a KV head
    PARTS: tl.constexpr  # of a head's columns, each multiplied by a warp of its own


def bind_rule(s: Scoring, heads: int, kv_heads: int, parts: int) -> ScoringArgs:
    adds = s.alibi_slopes is not None or (s.mask is not None and s.mask.dtype != torch.bool)
    constants = s.causal, s.scale > 0 and s.softcap is None and not adds, heads, heads // kv_heads, parts
    mask = [None] * 5 if s.mask is None else [s.mask, *s.mask.stride()]
    values = s.scale, *mask, s.alibi_slopes, s.softcap, s.window, s.sinks, s.key_ranges
    return ScoringArgs._make([*values, *map(tl.constexpr, constants)])


class Queries(NamedTuple):
    q: tl.tensor
    tokens: tl.tensor  # each query's index in its span: a column, or one scalar for all
    heads: tl.tensor  # each query's head: a column, or one scalar for all
    kv_head: tl.tensor


class Softmax(NamedTuple):
    """The online softmax's state. `top` is the running maximum, and `weighted / total` the result so far."""

    weighted: tl.tensor
    top: tl.tensor
    total: tl.tensor


@triton.jit
def start_softmax(queries: Queries, rule: ScoringArgs, with_sinks: tl.tensor) -> Softmax:
    top = tl.full([queries.q.shape[0], 1], -float("inf"), tl.float32)
    if rule.sinks is not None:
        top = tl.where(with_sinks, tl.load(rule.sinks + queries.heads).to(tl.float32) * LOG2_E, top)
    top = tl.max(top, 1)
    return Softmax(tl.zeros(queries.q.shape, tl.float32), top, (top > -float("inf")).to(tl.float32))


@triton.jit
def finish(state: Softmax) -> tl.tensor:
    """Return the normalized result, with zeros for a query that saw no key."""
    return state.weighted * tl.where(state.total == 0, 0.0, 1 / state.total)[:, None]


@triton.constexpr_function
def _multiplies_bf16() -> bool:
    return bool(has_ptx(8) or (is_hip() and not triton.knobs.runtime.interpret))


@triton.jit
def as_operand(stored: tl.tensor) -> tl.tensor:
    if stored.dtype == tl.bfloat16 and not _multiplies_bf16():
        stored = stored.to(tl.float32)
    return stored


@triton.jit
def dot_keys(q: tl.tensor, keys: tl.tensor, rule: ScoringArgs, sums: tl.tensor = None) -> tl.tensor:
    """Return `sums + q @ keys.T`. Parts are a batch of products, which Triton shares among the warps."""
    if rule.PARTS == 1:
        return tl.dot(q.to(keys.dtype), tl.trans(keys), sums)
    else:
        COLUMNS: tl.constexpr = q.shape[1] // rule.PARTS
        q = tl.permute(tl.reshape(q.to(keys.dtype), [q.shape[0], rule.PARTS, COLUMNS]), [1, 0, 2])
        keys = tl.permute(tl.reshape(keys, [keys.shape[0], rule.PARTS, COLUMNS]), [1, 2, 0])
        products = tl.sum(tl.dot(q, keys), 0)
        return products if sums is None else sums + products


@triton.jit
def _score(
    products: tl.tensor,
    queries: Queries,
    rule: ScoringArgs,
    span: Span,
    keys: tl.tensor,
    stop: tl.tensor,
    EDGE: tl.constexpr,
) -> tl.tensor:
    scores, distance = products, span.past + queries.tokens - keys
    if not rule.ONLY_SCALES:
        scores *= rule.scale
    if rule.softcap is not None:
        scores = (2 * tl.sigmoid(scores * (2 / rule.softcap)) - 1) * rule.softcap
    if rule.slopes is not None:
        scores -= tl.load(rule.slopes + span.first_page * rule.HEADS + queries.heads) * tl.abs(distance)
    if rule.mask is not None:
        at = span.first_page.to(tl.int64) * rule.mask_batch_stride
        at = at + queries.heads.to(tl.int64) * rule.mask_head_stride
        at += queries.tokens.to(tl.int64) * rule.mask_query_stride
        mask = tl.load(rule.mask + at + keys.to(tl.int64) * rule.mask_key_stride, keys < stop, 0)
        if mask.dtype.is_floating():
            added = mask.to(tl.float32)
            scores = tl.where(added == -float("inf"), added, scores + added)
        else:
            scores = tl.where(mask, scores, -float("inf"))
    if rule.window is not None:
        apart = tl.abs(distance) if rule.key_ranges is None else distance
        scores = tl.where(apart < rule.window, scores, -float("inf"))
    if EDGE and rule.key_ranges is not None:
        Own = rule.key_ranges + 2 * (span.row + queries.tokens)
        scores = tl.where((tl.load(Own) <= keys) & (keys < tl.load(Own + 1)), scores, -float("inf"))
    elif EDGE:
        scores = tl.where(distance >= 0 if rule.CAUSAL else keys < stop, scores, -float("inf"))
    if not rule.ONLY_SCALES:
        scores *= LOG2_E
    return scores


@triton.jit
def page_of(Pages: tl.tensor, span: Span, key: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """Return the page that holds `key`. With no page table, a sequence's keys are one long page."""
    if Pages is None:
        return span.first_page
    else:
        return tl.load(Pages + span.first_page + key // PAGE, key < stop, 0)


@triton.jit
def load_tile(x: Vectors, page: tl.tensor, head: tl.tensor, token: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    offsets = tl.arange(0, wanted.shape[0])[:, None] * x.token_stride
    return as_operand(load_vectors(x, index_of(x, page, head, token), offsets, wanted))


@triton.jit
def _contain_nan(values: tl.tensor, weights: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Move what is not finite from the values into the nonzero weights, since zero times NaN is NaN."""
    finite = tl.abs(values.to(tl.float32)) < float("inf")
    spoilt = tl.min(finite.to(tl.int32), 1) == 0
    weights = tl.where(spoilt[None, :] & (weights > 0), float("nan"), weights)
    return tl.where(finite, values, tl.zeros_like(values)), weights


@triton.jit
def attend_keys(
    state: Softmax, queries: Queries, k: Vectors, v: Vectors, Pages: tl.tensor, rule: ScoringArgs, span: Span,
    start: tl.tensor, stop: tl.tensor, KEYS: tl.constexpr, EDGE: tl.constexpr,
    FRAGMENTS: tl.constexpr = False,
) -> Softmax:  # fmt: skip
    """Attend to keys `start` to `stop`. Unless `EDGE`, they are whole tiles that need no causal mask."""
    weighted, top, total = state.weighted, state.top, state.total
    q = order_like_keys(queries.q, k) if FRAGMENTS else queries.q
    factor = rule.scale * LOG2_E if rule.ONLY_SCALES else 1.0
    page = page_of(Pages, span, start, stop)  # Pages load one iteration ahead, so no load waits for another.
    for first in range(start, stop, KEYS):
        keys = first + tl.arange(0, KEYS)
        token = first if Pages is None else first - first // PAGE * PAGE
        wanted = keys[:, None] < stop if EDGE else tl.full([KEYS, 1], True, tl.int1)  # Others may hold NaN.
        if FRAGMENTS:
            products = tl.dot(q, load_keys(k, index_of(k, page, queries.kv_head, token), stop - first, KEYS))
        else:
            products = dot_keys(q, load_tile(k, page, queries.kv_head, token, wanted), rule)
        scores = _score(products, queries, rule, span, keys[None, :], stop, EDGE)
        new_top = tl.maximum(top, tl.max(scores, 1) * factor)
        shift = tl.where(new_top == -float("inf"), 0.0, new_top)
        weights, shrink = tl.exp2(scores * factor - shift[:, None]), tl.exp2(top - shift)
        tile = load_tile(v, page, queries.kv_head, token, wanted)
        if rule.mask is not None:
            tile, weights = _contain_nan(tile, weights)
        weighted = tl.dot(weights.to(tile.dtype), tile, weighted * shrink[:, None])
        top, total = new_top, total * shrink + tl.sum(weights, 1)
        page = page_of(Pages, span, first + KEYS, stop)
    return Softmax(weighted, top, total)

"""Attention over the keys that an indexer has listed. A program takes one token's KV head."""

import triton
import triton.language as tl

from ringlet.backends.triton.attention.softmax import LOG2_E, ScoringArgs, as_operand, dot_keys
from ringlet.backends.triton.attention.vectors import Vectors, index_of, load_vectors, store_floats
from ringlet.backends.triton.core.batch import PAGE
from ringlet.backends.triton.core.intrinsics import pdl_launch_dependents, pdl_wait
from ringlet.backends.triton.core.strided import Strided


@triton.jit
def attend_listed(
    q: Vectors, k: Vectors, v: Vectors, out: Vectors, rule: ScoringArgs, listed: Strided,
    SlotMapping: tl.tensor, Positions: tl.tensor, WIDTH: tl.constexpr, QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:  # fmt: skip
    row, kv_head, members = tl.program_id(0), tl.program_id(1), tl.arange(0, QUERIES)[:, None]
    pdl_launch_dependents()
    live, most = tl.load(SlotMapping + row) >= 0, tl.minimum(tl.load(Positions + row) + 1, WIDTH)
    pdl_wait()
    if live:
        heads, inside = kv_head * rule.GROUP + members, members < rule.GROUP
        queries = load_vectors(q, 0, index_of(q, row, heads, 0), inside)
        weighted = tl.zeros(queries.shape, tl.float32)
        top, total = tl.full([QUERIES], -float("inf"), tl.float32), tl.zeros([QUERIES], tl.float32)
        for first in range(0, most, KEYS):
            places = first + tl.arange(0, KEYS)
            Listed = listed.start + row.to(tl.int64) * listed.STRIDE
            slots = tl.load(Listed + places, places < most, -1.0).to(tl.int32)
            pages, offsets, wanted = slots[:, None] // PAGE, slots[:, None] % PAGE, slots[:, None] >= 0
            tile = as_operand(load_vectors(k, 0, index_of(k, pages, kv_head, offsets), wanted))
            products = dot_keys(queries, tile, rule) * (rule.scale * LOG2_E)
            scores = tl.where(slots[None, :] >= 0, products, -float("inf"))
            new_top = tl.maximum(top, tl.max(scores, 1))  # The first slot is never -1, so this is finite.
            weights, shrink = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
            tile = as_operand(load_vectors(v, 0, index_of(v, pages, kv_head, offsets), wanted))
            weighted = tl.dot(weights.to(tile.dtype), tile, weighted * shrink[:, None])
            top, total = new_top, total * shrink + tl.sum(weights, 1)
        store_floats(out, index_of(out, row, heads, 0), weighted / total[:, None], inside)

"""Norm and RoPE of queries and keys, and the write to the cache, in one launch."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ringlet.ops.batch_gpu import PAGE
from ringlet.ops.flash_attention.flash import Pool
from ringlet.ops.intrinsics import await_previous, release_next
from ringlet.ops.strided import Strided, load_row


class Heads(NamedTuple):
    x: Strided
    gain: Any  # of their norm, or None
    eps: Any
    DIM: tl.constexpr


@triton.jit
def _turn(
    source: Heads, row: tl.tensor, starts: tl.tensor, dims: tl.tensor, partners: tl.tensor, inside: tl.tensor,
    cos: tl.tensor, sin: tl.tensor,
) -> tl.tensor:  # fmt: skip
    x, other = (
        load_row(source.x, row, starts + dims, inside),
        load_row(source.x, row, starts + partners, inside),
    )
    if source.gain is not None:
        shrink = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / source.DIM + source.eps)
        x *= shrink * tl.load(source.gain + dims, dims < source.DIM)
        other *= shrink * tl.load(source.gain + partners, dims < source.DIM)
    return x * cos + other * sin


@triton.jit
def rope_and_append(
    q: Heads, k: Heads, v: Strided, Frequencies: tl.tensor, Positions: tl.tensor, Cells: tl.tensor,
    pool: Pool, Q: tl.tensor, PAIRS: tl.constexpr, ADJACENT: tl.constexpr, PADDED_GROUP: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one token's KV head and the queries that read it."""
    GROUP: tl.constexpr = pool.HEADS // pool.KV_HEADS
    row, kv_head = tl.program_id(0), tl.program_id(1)
    release_next()
    dims = tl.arange(0, pool.PADDED_DIM)[None, :]
    if ADJACENT:
        leads, pairs, partners = dims % 2 == 0, dims // 2, dims ^ 1
    else:
        leads = dims < PAIRS
        pairs, partners = tl.where(leads, dims, dims - PAIRS), tl.where(leads, dims + PAIRS, dims - PAIRS)
    cell = tl.load(Cells + row)
    angles = tl.load(Positions + row) * tl.load(Frequencies + pairs, dims < 2 * PAIRS, 0.0)
    cos, sin = tl.cos(angles), tl.where(leads, -1.0, 1.0) * tl.sin(angles)
    await_previous()

    inside = (dims < pool.DIM) & (cell >= 0)
    members = tl.arange(0, PADDED_GROUP)[:, None]
    starts, ours = (kv_head * GROUP + members) * pool.DIM, inside & (members < GROUP)
    queries = _turn(q, row, starts, dims, partners, ours, cos, sin)
    key = _turn(k, row, kv_head * pool.DIM, dims, partners, inside, cos, sin)
    value = load_row(v, row, kv_head * pool.DIM + dims, inside)
    at = (((cell // PAGE).to(tl.int64) * pool.KV_HEADS + kv_head) * PAGE + cell % PAGE) * pool.DIM + dims
    tl.store(Q + row.to(tl.int64) * pool.HEADS * pool.DIM + starts + dims, queries, ours)
    tl.store(pool.k + at, key, inside)
    tl.store(pool.v + at, value, inside)

"""Bias, norm, RoPE and rotation of queries and keys, and the write to the cache, in one launch."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ringlet.ops.batch_gpu import PAGE
from ringlet.ops.flash_attention.vectors import Vectors, index_of, store_floats, store_vector
from ringlet.ops.intrinsics import await_previous, release_next
from ringlet.ops.sink.gpu import hadamard
from ringlet.ops.strided import Strided, load_row


class Heads(NamedTuple):
    x: Strided
    bias: Any  # or None
    gain: Any  # of their norm, or None
    eps: Any
    BLOCK: tl.constexpr  # of the Hadamard transform
    DIM: tl.constexpr


@triton.jit
def _load(source: Heads, row: tl.tensor, columns: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    x = load_row(source.x, row, columns, wanted)
    if source.bias is not None:
        x += tl.load(source.bias + columns, wanted, 0.0)
    return x


@triton.jit
def _rotate(source: Heads, x: tl.tensor) -> tl.tensor:
    if source.BLOCK > 1:
        x = tl.reshape(hadamard(tl.reshape(x, [x.shape[0] * x.shape[1]]), source.BLOCK), x.shape)
        x *= source.BLOCK**-0.5
    return x


@triton.jit
def _turn(
    source: Heads, row: tl.tensor, heads: tl.tensor, dims: tl.tensor, partners: tl.tensor, wanted: tl.tensor,
    cos: tl.tensor, sin: tl.tensor,
) -> tl.tensor:  # fmt: skip
    inside = dims < source.DIM
    x = _load(source, row, heads * source.DIM + dims, wanted & inside)
    other = _load(source, row, heads * source.DIM + partners, wanted & inside)
    if source.gain is not None:
        shrink = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / source.DIM + source.eps)
        x *= shrink * tl.load(source.gain + dims, inside, 0.0)
        other *= shrink * tl.load(source.gain + partners, inside, 0.0)
    return _rotate(source, x * cos + other * sin)


@triton.jit
def rope_and_append(
    q: Heads, k: Heads, v: Heads, Frequencies: tl.tensor, magnitude: tl.tensor,
    Positions: tl.tensor, Cells: tl.tensor, queries: Vectors, keys: Vectors, values: Vectors,
    PAIRS: tl.constexpr, ADJACENT: tl.constexpr, GROUP: tl.constexpr, PADDED_GROUP: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one token's KV head and the queries that read it."""
    row, kv_head = tl.program_id(0), tl.program_id(1)
    release_next()
    dims = tl.arange(0, keys.PADDED_DIM)[None, :]
    if ADJACENT:
        leads, pairs, partners = dims % 2 == 0, dims // 2, dims ^ 1
    else:
        leads = dims < PAIRS
        pairs, partners = tl.where(leads, dims, dims - PAIRS), tl.where(leads, dims + PAIRS, dims - PAIRS)
    cell = tl.load(Cells + row)
    angles = tl.load(Positions + row) * tl.load(Frequencies + pairs, dims < 2 * PAIRS, 0.0)
    cos, sin = tl.cos(angles), tl.where(leads, -1.0, 1.0) * tl.sin(angles)
    if magnitude is not None:
        cos, sin = tl.where(dims < 2 * PAIRS, cos * magnitude, cos), sin * magnitude
    await_previous()

    members, live = tl.arange(0, PADDED_GROUP)[:, None], cell >= 0
    heads, ours = kv_head * GROUP + members, live & (members < GROUP)
    turned = _turn(q, row, heads, dims, partners, ours, cos, sin)
    key = _turn(k, row, kv_head, dims, partners, live, cos, sin)
    value = _rotate(v, _load(v, row, kv_head * v.DIM + dims, live & (dims < v.DIM)))
    store_floats(queries, index_of(queries, row, heads, 0), turned, ours)
    store_vector(keys, index_of(keys, cell // PAGE, kv_head, cell % PAGE), key, live)
    store_vector(values, index_of(values, cell // PAGE, kv_head, cell % PAGE), value, live)

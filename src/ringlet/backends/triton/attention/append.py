"""Attention's prologue in one launch: bias, norm, RoPE, Hadamard rotation and the KV cache write."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ringlet.backends.triton.attention.vectors import Vectors, index_of, store_floats, store_vector
from ringlet.backends.triton.core.batch import PAGE
from ringlet.backends.triton.core.epilogue import hadamard
from ringlet.backends.triton.core.intrinsics import pdl_launch_dependents, pdl_wait, prefetch
from ringlet.backends.triton.core.strided import Strided, load_row, store_row


class Heads(NamedTuple):
    x: Strided
    bias: Any  # None for no bias
    gain: Any  # the head norm's weight, or None
    eps: Any
    BLOCK: tl.constexpr  # the Hadamard transform's block size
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
def _norm_and_rope(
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
def rope_table(
    position: tl.tensor, dims: tl.tensor, Frequencies: tl.tensor, magnitude: tl.tensor,
    PAIRS: tl.constexpr, ADJACENT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Return each column's partner in its pair, its cosine, and its signed sine."""
    if ADJACENT:
        leads, pairs, partners = dims % 2 == 0, dims // 2, dims ^ 1
    else:
        leads = dims < PAIRS
        pairs, partners = tl.where(leads, dims, dims - PAIRS), tl.where(leads, dims + PAIRS, dims - PAIRS)
    angles = position * tl.load(Frequencies + pairs, dims < 2 * PAIRS, 0.0)
    cos, sin = tl.cos(angles), tl.where(leads, -1.0, 1.0) * tl.sin(angles)
    if magnitude is not None:
        cos, sin = tl.where(dims < 2 * PAIRS, cos * magnitude, cos), sin * magnitude
    return partners, cos, sin


@triton.jit
def _position(
    Positions: tl.tensor, Axes: tl.tensor, row: tl.tensor, dims: tl.tensor, PAIRS: tl.constexpr
) -> tl.tensor:
    """Return the token's position. With each column's axis, `Positions` holds M-RoPE's coordinates."""
    if Axes is None:
        return tl.load(Positions + row)
    else:
        return tl.load(Positions + 3 * row + tl.load(Axes + dims, dims < 2 * PAIRS, 0))


@triton.jit
def rope(
    x: Heads, Frequencies: tl.tensor, magnitude: tl.tensor, Positions: tl.tensor, Axes: tl.tensor,
    out: Strided, PAIRS: tl.constexpr, ADJACENT: tl.constexpr, PADDED_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Apply a RoPE that was not fused into attention. A program takes one head of a token."""
    row, head, dims = tl.program_id(0), tl.program_id(1), tl.arange(0, PADDED_DIM)[None, :]
    pdl_launch_dependents()
    position = _position(Positions, Axes, row, dims, PAIRS)
    partners, cos, sin = rope_table(position, dims, Frequencies, magnitude, PAIRS, ADJACENT)
    pdl_wait()
    roped = _norm_and_rope(x, row, head, dims, partners, row >= 0, cos, sin)
    store_row(out, row, head * x.DIM + dims, roped, dims < x.DIM)


@triton.jit
def rope_and_append(
    q: Heads, k: Heads, v: Heads, Frequencies: tl.tensor, magnitude: tl.tensor, Positions: tl.tensor,
    Axes: tl.tensor, SlotMapping: tl.tensor, queries: Vectors, keys: Vectors, values: Vectors,
    PAIRS: tl.constexpr, ADJACENT: tl.constexpr, GROUP: tl.constexpr, APART: tl.constexpr,
    SCALE_RATE: tl.constexpr, SCALE_PERIOD: tl.constexpr, APPENDS: tl.constexpr,
) -> None:  # fmt: skip
    """Apply the prologue and store any k and v. A program takes one token's KV head and its query heads.

    If they are `APART`, each query head has a program, and then the key and the value have one each.
    """
    MEMBERS: tl.constexpr = 1 if APART else triton.next_power_of_2(GROUP)
    row, kv_head, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    pdl_launch_dependents()
    dims, slot = tl.arange(0, keys.PADDED_DIM)[None, :], tl.load(SlotMapping + row)
    position = _position(Positions, Axes, row, dims, PAIRS)
    partners, cos, sin = rope_table(position, dims, Frequencies, magnitude, PAIRS, ADJACENT)
    prefetch(q.gain, q.DIM, q.DIM)
    prefetch(k.gain, k.DIM, k.DIM)
    pdl_wait()
    members, live, page = tl.arange(0, MEMBERS)[:, None] + part, slot >= 0, slot // PAGE
    if not APART or part < GROUP:
        heads, ours = kv_head * GROUP + members, live & (members < GROUP)
        roped = _norm_and_rope(q, row, heads, dims, partners, ours, cos, sin)
        if SCALE_RATE != 0:
            roped *= 1 + SCALE_RATE * tl.log(1.0 + position // SCALE_PERIOD)
        store_floats(queries, index_of(queries, row, heads, 0), roped, ours)
    if APPENDS and (not APART or part == GROUP):
        key = _norm_and_rope(k, row, kv_head, dims, partners, live, cos, sin)
        store_vector(keys, index_of(keys, page, kv_head, slot % PAGE), key, live)
    if APPENDS and (not APART or part > GROUP):
        inside = dims < v.DIM
        value = _load(v, row, kv_head * v.DIM + dims, live & inside)
        if v.gain is not None:
            value *= tl.rsqrt(tl.sum(value * value) / v.DIM + v.eps) * tl.load(v.gain + dims, inside, 0.0)
        store_vector(values, index_of(values, page, kv_head, slot % PAGE), _rotate(v, value), live)


@triton.jit
def append_latent(
    q: Heads, q_latent: Heads, k: Heads, latent: Heads, Frequencies: tl.tensor, magnitude: tl.tensor,
    Positions: tl.tensor, SlotMapping: tl.tensor, queries: Vectors, latent_queries: Vectors, keys: Vectors,
    latents: Vectors, PAIRS: tl.constexpr, ADJACENT: tl.constexpr,
) -> None:  # fmt: skip
    """Apply latent attention's prologue to one head of a token. A last, extra program writes the cache."""
    row, head = tl.program_id(0), tl.program_id(1)
    pdl_launch_dependents()
    dims, wide = tl.arange(0, keys.PADDED_DIM)[None, :], tl.arange(0, latents.PADDED_DIM)[None, :]
    partners, cos, sin = rope_table(tl.load(Positions + row), dims, Frequencies, magnitude, PAIRS, ADJACENT)
    slot = tl.load(SlotMapping + row)
    pdl_wait()
    live, inside = slot >= 0, wide < latent.DIM
    if head < tl.num_programs(1) - 1:
        at = index_of(queries, row, head, 0)
        store_floats(queries, at, _norm_and_rope(q, row, head, dims, partners, live, cos, sin), live)
        x = _load(q_latent, row, head * latent.DIM + wide, live & inside)
        store_floats(latent_queries, at, _rotate(q_latent, x), live)
    else:
        at = slot.to(tl.int64)  # With one head, a slot is its vector's index.
        store_vector(keys, at, _norm_and_rope(k, row, 0, dims, partners, live, cos, sin), live)
        x = _load(latent, row, wide, live & inside)
        x *= tl.rsqrt(tl.sum(x * x) / latent.DIM + latent.eps) * tl.load(latent.gain + wide, inside, 0.0)
        store_vector(latents, at, _rotate(latent, x), live)

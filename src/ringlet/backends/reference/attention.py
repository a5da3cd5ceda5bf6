"""RoPE and attention. Vectors are `[tokens, heads, dim]` unless said otherwise."""

import torch
from torch import Tensor

from ringlet.backends.base import Batch, ScheduledSeq
from ringlet.backends.common.context import Context, as_tensor
from ringlet.backends.common.kv_cache import decode, encode
from ringlet.backends.common.kv_pools import KVPool, kv_pools
from ringlet.backends.common.scoring import Scoring
from ringlet.backends.reference.lowering import computes
from ringlet.backends.reference.norm import apply_norm
from ringlet.graph.ops.attention import Attention, LatentAttention, Rope
from ringlet.graph.ops.state import PAGE
from ringlet.weights import hadamard

SLICE_SCORES = 1 << 22  # attention scores held in memory at a time


def apply_rope(rope: Rope, x: Tensor, positions: Tensor) -> Tensor:
    n, x = len(rope.frequencies), x.reshape(len(x), -1, rope.dim)
    angles = (positions.cpu().view(len(x), 1, -1) * as_tensor(rope.frequencies)).to(x)
    a, b = (slice(0, 2 * n, 2), slice(1, 2 * n, 2)) if rope.adjacent else (slice(n), slice(n, 2 * n))
    out, cos, sin = x.clone(), angles.cos() * rope.magnitude, angles.sin() * rope.magnitude
    out[..., a] = x[..., a] * cos - x[..., b] * sin
    out[..., b] = x[..., b] * cos + x[..., a] * sin
    return out


def _positions(rope: Rope, batch: Batch, rows: slice) -> Tensor:
    """Return each token's position or, for M-RoPE, one for each of its pairs."""
    whole: Tensor = batch.positions if rope.axes is None else batch.coordinates.view(-1, 3)
    return whole[rows] if rope.axes is None else whole[rows, rope.axes.tolist()].contiguous()


@computes(Rope)
def _(op: Rope, context: Context, x: Tensor) -> list[Tensor]:
    return [apply_rope(op, x, _positions(op, context.batch, slice(len(x)))).flatten(1)]


@computes(Attention)
def _(op: Attention, context: Context, *inputs: Tensor) -> list[Tensor]:
    batch, (keys, values) = context.for_window(op.window).batch, kv_pools(op, context)
    biased = (x if b is None else x + as_tensor(b) for x, b in zip(inputs, op.biases, strict=False))
    q, *kv = map(apply_norm, op.norms, biased)
    if op.query_scale:
        periods = batch.positions[: len(q), None] // op.query_scale.period
        q = q * (1 + op.query_scale.rate * periods.to(q).log1p())
    out = q.new_zeros(len(q), op.heads, op.dim)
    for rows, seq in batch.seqs:
        positions = _positions(op.fused_rope, batch, rows)
        queries = apply_rope(op.fused_rope, q[rows], positions)
        if kv:
            _append(keys, seq, apply_rope(op.fused_rope, kv[0][rows], positions))
            _append(values, seq, kv[1][rows].reshape(-1, op.kv_heads, op.dim))
        all_keys, all_values = (_cached(pool, seq).to(q.dtype) for pool in (keys, values))
        # The pages before the window may be gone.
        oldest = max(seq.num_computed_tokens + 1 - op.window, 0) if op.window else 0
        seen = hadamard(queries, keys.block), all_keys[oldest:], all_values[oldest:]
        scoring = Scoring.of(op, context)
        if op.listed:
            pages, offsets = _places(seq)
            slots = (pages * PAGE + offsets).to(q)
            mask = torch.stack([torch.isin(slots, listed) for listed in inputs[3][rows]])
            scoring = scoring._replace(mask=mask[None, None])
        if op.ranged:
            start, stop = batch.key_ranges.view(-1, 2, 1)[rows].unbind(1)
            at = torch.arange(oldest, len(all_keys), device=q.device)
            scoring = scoring._replace(mask=((start <= at) & (at < stop))[None, None])
        attended = attend(*(x.transpose(0, 1)[None] for x in seen), scoring=scoring)
        out[rows] = attended[0].transpose(0, 1)
    return [hadamard(out, values.block).flatten(1)]


@computes(LatentAttention)
def _(op: LatentAttention, context: Context, *inputs: Tensor) -> list[Tensor]:
    batch, (keys, latents), (q, q_latent, k, latent) = context.batch, kv_pools(op, context), inputs
    q, k = (apply_rope(op.rope, x, batch.positions[: len(x)]) for x in (q, k))
    q_latent, latent = q_latent.unflatten(1, (op.heads, -1)), apply_norm(op.norm, latent)[:, None]
    queries = torch.cat([hadamard(q_latent, latents.block), hadamard(q, keys.block)], -1)
    out = torch.zeros_like(q_latent)
    for rows, seq in batch.seqs:
        cached = torch.cat([_append(latents, seq, latent[rows]), _append(keys, seq, k[rows])], -1)
        seen = (x.transpose(0, 1)[None] for x in (queries[rows], cached, cached))
        out[rows] = attend(*seen, scoring=Scoring(op.scale, causal=True))[0, ..., : op.norm.width].transpose(
            0, 1
        )
    return [hadamard(out, latents.block).flatten(1)]


def _append(pool: KVPool, seq: ScheduledSeq, new: Tensor) -> Tensor:
    """Store a sequence's new vectors, and return all of its vectors, still rotated."""
    pages, offsets = (x[seq.num_computed_tokens :] for x in _places(seq))
    for plane, encoded in zip(pool.planes, encode(pool.kind, hadamard(new, pool.block)), strict=True):
        plane[pages, :, offsets] = encoded
    return _cached(pool, seq).to(new.dtype)


def _cached(pool: KVPool, seq: ScheduledSeq) -> Tensor:
    pages, offsets = _places(seq)
    return decode(pool.kind, [plane[pages, :, offsets] for plane in pool.planes])


def _places(seq: ScheduledSeq) -> tuple[Tensor, Tensor]:
    """Return the page of each of a sequence's tokens, the new ones included, and its offset there."""
    at = torch.arange(seq.num_computed_tokens + len(seq.tokens))
    return torch.tensor(seq.pages)[at // PAGE], at % PAGE


def attend(q: Tensor, k: Tensor, v: Tensor, *, scoring: Scoring) -> Tensor:
    """Attend over `[batch, heads, tokens, dim]`, a slice of the queries at a time."""
    (batch, heads, queries, dim), (kv_heads, keys) = q.shape, k.shape[1:3]
    out, step = q.new_empty(q.shape), max(SLICE_SCORES // (batch * heads * keys), 1)
    spoilt = None
    if scoring.mask is not None:  # Zero times NaN is NaN, so such a row must reach only queries that see it.
        spoilt = ~v.isfinite().all(-1, keepdim=True)
        v, spoilt = v.masked_fill(spoilt, 0), spoilt.mT.repeat_interleave(heads // kv_heads, 1)
    for first in range(0, queries, step):
        some = slice(first, first + step)
        products = (q[:, :, some].reshape(batch, kv_heads, -1, dim) @ k.mT).view(batch, heads, -1, keys)
        weights = scoring.weigh(products, some, keys - queries)
        if spoilt is not None:
            weights = weights.masked_fill(spoilt & (weights > 0), torch.nan)
        out[:, :, some] = (weights.reshape(batch, kv_heads, -1, keys) @ v).view(batch, heads, -1, dim)
    return out

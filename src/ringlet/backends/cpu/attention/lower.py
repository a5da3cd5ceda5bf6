"""Binds attention on a CPU: over the engine's paged KV cache, or over a caller's dense tensors."""

import numpy as np

from ringlet.backends.base import Batch, Launch
from ringlet.backends.base.batch import SPAN_FIELDS
from ringlet.backends.common.kv_pools import KVPool, kv_pools
from ringlet.backends.cpu.attention import flash
from ringlet.backends.cpu.attention.append import (
    HeadNorm,
    RopeArgs,
    Source,
    append_latent,
    append_token,
    rope_token,
)
from ringlet.backends.cpu.attention.flash import Problem, ScoringArgs
from ringlet.backends.cpu.attention.sparse import attend_listed, listed_scratch
from ringlet.backends.cpu.attention.vectors import Vectors
from ringlet.backends.cpu.core import lowers
from ringlet.backends.cpu.core.arithmetic import Rows, padded
from ringlet.backends.cpu.core.context import Arrays, Context, Device
from ringlet.backends.cpu.core.isa import LANES
from ringlet.backends.cpu.core.launch import CpuLaunch
from ringlet.errors import DeviceError
from ringlet.graph.memory import Needs
from ringlet.graph.ops.attention import Attention, LatentAttention, QueryScale, Rope

MAX_STACKED = 8


def _widest(p: Problem) -> int:
    """Return the padded size of a query, which no key or value exceeds."""
    return padded(p.keys.dim + p.latent * p.values.dim)


def _one_query(device: Device, p: Problem, scoring: ScoringArgs) -> Launch:
    """Bind decode attention. Heads that share keys share a task, as far as the threads stay balanced."""
    all_heads, group = len(p.spans) // SPAN_FIELDS * p.heads, p.heads // p.kv_heads

    def time(heads: int) -> int:
        return -(-all_heads // heads // device.processors) * (heads + 1)

    heads = min((n for n in range(1, group + 1) if group % n == 0), key=time)
    scratch = flash.one_query_scratch(_widest(p), heads)
    arguments = p, scoring, heads
    return CpuLaunch(flash.attend_one_query, all_heads // heads, device, *arguments, scratch=scratch)


def _many_queries(device: Device, p: Problem, scoring: ScoringArgs) -> Launch:
    parts = -(-4 * device.processors // p.kv_heads)
    tasks = len(p.spans) // SPAN_FIELDS * p.kv_heads * parts
    vectors = p.out.size // (p.values.dim * p.kv_heads * LANES)
    # A mask's handling of NaN changes the widened values, so then no two vectors of queries share them.
    stacked = 1 if scoring.has_mask else min(max(vectors // parts // 2, 1), MAX_STACKED)
    scratch = flash.many_queries_scratch(_widest(p), stacked)
    return CpuLaunch(flash.attend_many_queries, tasks, device, p, scoring, parts, stacked, scratch=scratch)


@lowers(Rope)
def lower_rope(op: Rope, context: Context, inputs: Arrays, outputs: Arrays) -> list[Launch]:
    (x,), (out,), batch, rope = inputs, outputs, context.batch, RopeArgs.of(context, op)
    arguments = Rows.of(x), Rows.of(out), op.dim, HeadNorm(), rope, batch.positions, batch.live
    return [CpuLaunch(rope_token, len(x), context.device, *arguments, scratch=padded(op.dim))]


@lowers(Attention)
def lower(op: Attention, context: Context, inputs: Arrays, outputs: Arrays) -> list[Launch]:
    device, batch, (out,) = context.device, context.for_window(op.window).batch, outputs
    keys, values = (Vectors.of(pool, op.dim) for pool in kv_pools(op, context))
    (queries,), scale = context.store.scratch(out.shape), float(op.scale or op.dim**-0.5)
    scoring = ScoringArgs.of(op.causal, op.window, context.constant(op.sinks))
    if op.ranged:
        scoring = scoring._replace(causal=False, key_ranges=batch.key_ranges, ranged=True)
    qkv, appended_heads = (inputs, op.kv_heads) if len(inputs) > 1 else ([*inputs] * 3, 0)
    sources = map(Source.of, qkv, map(context.constant, op.biases))
    appending = *sources, Rows.of(queries), keys, values, appended_heads
    prologue = *(HeadNorm.of(context, gain) for gain in op.norms), RopeArgs.of(context, op.fused_rope)
    arguments = (
        *appending,
        *prologue,
        op.query_scale or QueryScale(0.0, 1),
        batch.positions,
        batch.slot_mapping,
    )
    append = CpuLaunch(append_token, len(out), device, *arguments, scratch=2 * padded(op.dim))
    tensors = queries, out, keys, values
    p = Problem(*tensors, op.heads, op.kv_heads, scale, None, batch.page_table, True)
    if op.listed:
        listing = p._replace(spans=batch.spans), Rows.of(inputs[3]), op.listed, batch.slot_mapping
        scratch = listed_scratch(op.heads // op.kv_heads, op.dim, op.listed)
        return [append, CpuLaunch(attend_listed, len(out) * op.kv_heads, device, *listing, scratch=scratch)]
    return [append, *_bind_step(device, batch, p, scoring)]


def _needs_of_queries(op: LatentAttention, rows: int, device: Device) -> Needs:
    return Needs(scratch=4 * rows * op.heads * sum(op.dims))


@lowers(LatentAttention, needs=_needs_of_queries)
def lower_latent(op: LatentAttention, context: Context, inputs: Arrays, outputs: Arrays) -> list[Launch]:
    if any(dim % LANES for dim in op.dims):
        raise DeviceError(f"The CPU has no latent attention for sizes of {op.dims}; choose another model.")
    device, batch, (out,) = context.device, context.batch, outputs
    keys, latents = map(Vectors.of, kv_pools(op, context), op.dims)
    (queries,) = context.store.scratch((len(out), op.heads * sum(op.dims)))
    appending = *(Source.of(x, None) for x in inputs), Rows.of(queries), keys, latents
    prologue = HeadNorm(), HeadNorm.of(context, op.norm), RopeArgs.of(context, op.rope)
    arguments = *appending, *prologue, batch.positions, batch.slot_mapping
    append = CpuLaunch(append_latent, len(out), device, *arguments, scratch=2 * sum(op.dims))
    p = Problem(queries, out, keys, latents, op.heads, 1, op.scale, None, batch.page_table, True, latent=True)
    return [append, *_bind_step(device, batch, p, ScoringArgs.of(causal=True))]


def _bind_step(device: Device, batch: Batch, p: Problem, scoring: ScoringArgs) -> list[Launch]:
    kinds = (
        (batch.bucket.decodes, _one_query, batch.decodes),
        (batch.bucket.prefill, _many_queries, batch.prefills),
    )
    return [bind(device, p._replace(spans=spans), scoring) for rows, bind, spans in kinds if rows]


def bind_dense(
    device: Device,
    q: np.ndarray,
    keys: KVPool,
    values: KVPool,
    out: np.ndarray,
    scale: float,
    scoring: ScoringArgs,
) -> list[Launch]:
    """Bind attention over a dense batch. `q` and `out` are contiguous fp32 `[batch, tokens, heads, dim]`."""
    (batch, tokens, heads, dim), (kv_heads, length) = q.shape, keys.planes[0].shape[1:3]
    spans = [[i * tokens, tokens, length - tokens, i] + [0] * (SPAN_FIELDS - 4) for i in range(batch)]
    table = np.array(spans, np.int32).ravel()
    caches = Vectors.of(keys, dim), Vectors.of(values, dim)
    p = Problem(q, out, *caches, heads, kv_heads, float(scale), table, table, False)
    plain = tokens == 1 and not (scoring.has_mask or scoring.has_slopes or scoring.softcap)
    return [_one_query(device, p, scoring) if plain else _many_queries(device, p, scoring)]

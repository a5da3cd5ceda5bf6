"""Binds attention on a CPU: over the engine's pages, or over a caller's dense tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ringlet.device import Device
from ringlet.ops.batch import SPAN_FIELDS
from ringlet.ops.cpu.arithmetic import Rows, padded
from ringlet.ops.cpu.kernel import CpuLaunch
from ringlet.ops.flash_attention import Attention, cpu_flash
from ringlet.ops.flash_attention.cpu_append import HeadNorm, Source, Turning, append_token
from ringlet.ops.flash_attention.cpu_cache import Vectors
from ringlet.ops.flash_attention.cpu_flash import Problem, Rules
from ringlet.ops.flash_attention.reference import Pool
from ringlet.ops.flash_attention.scoring import Scoring
from ringlet.ops.op import Context, Launch

ABSENT = torch.empty(0, 0, 0, 0, dtype=torch.float32)


def _one_query(device: Device, p: Problem, scoring: Scoring) -> Launch:
    """Heads that share keys go together, as far as that leaves the threads equal shares."""
    all_heads, group = len(p.spans) // SPAN_FIELDS * p.heads, p.heads // p.kv_heads

    def time(heads: int) -> int:
        return -(-all_heads // heads // device.processors) * (heads + 1)

    heads = min((n for n in range(1, group + 1) if group % n == 0), key=time)
    scratch = cpu_flash.one_query_scratch(padded(p.keys.dim), heads)
    arguments = p, _rules(scoring), heads
    return CpuLaunch(cpu_flash.attend_one_query, all_heads // heads, device, *arguments, scratch=scratch)


def _many_queries(device: Device, p: Problem, scoring: Scoring) -> Launch:
    parts = -(-4 * device.processors // p.kv_heads)
    tasks, scratch = (
        len(p.spans) // SPAN_FIELDS * p.kv_heads * parts,
        cpu_flash.many_queries_scratch(padded(p.keys.dim)),
    )
    return CpuLaunch(cpu_flash.attend_many_queries, tasks, device, p, _rules(scoring), parts, scratch=scratch)


def _rules(s: Scoring) -> Rules:
    slopes, sinks = (ABSENT if x is None else x for x in (s.alibi_slopes, s.sinks))
    mask = ABSENT if s.mask is None else _additive(s.mask)
    biases = slopes, slopes is not ABSENT, sinks, sinks is not ABSENT
    return Rules(
        s.causal, s.window or 0, float(s.softcap or 0), *biases, mask, mask.stride(), mask is not ABSENT
    )


def _additive(mask: Tensor) -> Tensor:
    """In fp32, and still broadcast."""
    distinct = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
    return (distinct.float().log() if mask.dtype == torch.bool else distinct.float()).expand(mask.shape)


def bind(context: Context, op: Attention, inputs: Sequence[Tensor], out: Tensor) -> list[Launch]:
    device, batch = context.device, context.batch
    keys, values = (Vectors.of(pool, op.dim) for pool in op.pools(context))
    (queries,) = context.store.scratch((out.shape, torch.float32))
    rope = Turning(op.rope.frequencies, len(op.rope.frequencies), op.rope.adjacent, float(op.rope.magnitude))
    appending = *map(Source.of, inputs, op.biases), Rows.of(queries), keys, values, op.kv_heads
    turning = HeadNorm.of(op.q_norm), HeadNorm.of(op.k_norm), rope, batch.positions, batch.cells
    launches: list[Launch] = [
        CpuLaunch(append_token, len(out), device, *appending, *turning, scratch=2 * padded(op.dim))
    ]
    p = Problem(queries, out, keys, values, op.heads, op.kv_heads, op.scoring.scale, None, batch.pages, True)
    if batch.bucket.decodes:
        launches.append(_one_query(device, p._replace(spans=batch.decodes), op.scoring))
    if batch.bucket.prefill:
        launches.append(_many_queries(device, p._replace(spans=batch.prefills), op.scoring))
    return launches


def bind_dense(
    device: Device, q: Tensor, keys: Pool, values: Pool, out: Tensor, scoring: Scoring
) -> list[Launch]:
    """`q` and `out` are contiguous fp32 `[batch, tokens, heads, dim]`."""
    (batch, tokens, heads, dim), (kv_heads, length) = q.shape, keys.planes[0].shape[1:3]
    spans = [[i * tokens, tokens, length - tokens, i] + [0] * (SPAN_FIELDS - 4) for i in range(batch)]
    table = q.new_tensor(spans, dtype=torch.int32).flatten()
    caches = Vectors.of(keys, dim), Vectors.of(values, dim)
    p = Problem(q, out, *caches, heads, kv_heads, float(scoring.scale), table, table, False)
    extras = scoring.mask, scoring.alibi_slopes, scoring.softcap
    plain = tokens == 1 and all(extra is None for extra in extras)
    return [_one_query(device, p, scoring) if plain else _many_queries(device, p, scoring)]

"""Attention's launches: over a step's pages for the engine, over a dense batch for everyone else."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.language import constexpr

from ringlet.device import Device
from ringlet.ops.batch import SHORT_PREFILL
from ringlet.ops.batch_gpu import most_tiles
from ringlet.ops.elementwise import Elementwise
from ringlet.ops.flash_attention import Attention, tiles
from ringlet.ops.flash_attention.append import Heads, rope_and_append
from ringlet.ops.flash_attention.flash import attend_prefill
from ringlet.ops.flash_attention.reference import Pool
from ringlet.ops.flash_attention.scoring import Scoring
from ringlet.ops.flash_attention.slices import Slices, attend_decode, attend_short, merge_slices
from ringlet.ops.flash_attention.softmax import Rule, bind_rule
from ringlet.ops.flash_attention.vectors import Vectors, bind_vectors
from ringlet.ops.kernel import KernelLaunch
from ringlet.ops.norm import Gain
from ringlet.ops.op import Context, Launch
from ringlet.ops.sink import Sink
from ringlet.ops.strided import Strided
from ringlet.weights import Rotation


class Problem(NamedTuple):
    device: Device
    q: Vectors
    k: Vectors
    v: Vectors
    out: Vectors
    rule: Rule
    pages: Tensor | None = None
    tokens: int = 0  # of a dense batch
    keys: int = 0


def bind(context: Context, op: Attention, inputs: Sequence[Tensor], out: Tensor) -> list[Launch]:
    device, batch, store = context.device, context.batch, context.store
    (decodes, prefill), group = batch.bucket, op.heads // op.kv_heads
    keys, values = op.pools(context)
    short = prefill if prefill <= SHORT_PREFILL else 0
    queries, rotated, *buffers = store.scratch(
        (out.shape, keys.kind.dtype or torch.float16),
        (out.shape if values.block > 1 else (0,), torch.float32),
        *_slice_buffers(device, decodes, decodes, op.heads, op.kv_heads, op.dim),
        *_slice_buffers(device, short, 1, op.heads, op.kv_heads, op.dim),
    )

    def of_rows(x: Tensor) -> Vectors:
        """A span's first row stands for its page."""
        return bind_vectors([x.view(len(x), op.heads, 1, op.dim)])._replace(token_stride=op.heads)

    def resident(x: Tensor | None) -> Tensor | None:
        return None if x is None else store.constant(x)

    def heads(x: Tensor, bias: Tensor | None, norm: Gain | None, block: int) -> Heads:
        gain, eps = (resident(norm.weight), norm.eps) if norm else (None, None)
        return Heads(Strided.of(x), resident(bias), gain, eps, constexpr(block), constexpr(op.dim))

    k, v = (bind_vectors(pool.planes, pool.kind) for pool in (keys, values))
    rule = bind_rule(op.scoring._replace(sinks=resident(op.sinks)), op.heads, op.kv_heads)
    p = Problem(
        device, of_rows(queries), k, v, of_rows(rotated if values.block > 1 else out), rule, batch.pages
    )
    norms, blocks = (op.q_norm, op.k_norm, None), (keys.block, keys.block, values.block)
    rope = store.constant(op.rope.frequencies), None if op.rope.magnitude == 1 else op.rope.magnitude
    launches: list[Launch] = [
        KernelLaunch(
            rope_and_append, (len(out), op.kv_heads), device,
            *map(heads, inputs, op.biases, norms, blocks), *rope, batch.positions, batch.cells, p.q, k, v,
            len(op.rope.frequencies), op.rope.adjacent, group, next_power_of_2(group), num_warps=1,
        )
    ]  # fmt: skip
    if decodes:
        launches += _bind_slices(p, batch.decodes, buffers[0], buffers[1])
    if short:
        tokens = tiles.short_tokens(short, group, device)
        launches += _bind_slices(p, batch.prefills, buffers[2], buffers[3], tokens)
    elif prefill:
        tile = tiles.prefill_tile(p.q, k, v, device)
        launches += _bind_prefill(p, batch.prefills, tile, most_tiles(prefill, tile.queries))
    if values.block > 1:
        launches += Elementwise(sink=Sink(Rotation(values.block))).bind(context, [rotated], [out])
    return launches


def bind_dense(device: Device, q: Tensor, k: Pool, v: Pool, out: Tensor, scoring: Scoring) -> list[Launch]:
    """Tensors are `[batch, heads, tokens, dim]`, with strides of whole vectors."""
    (batch, heads, tokens, dim), (_, kv_heads, keys, _) = q.shape, k.planes[0].shape
    operands = (
        bind_vectors([q]),
        bind_vectors(k.planes, k.kind),
        bind_vectors(v.planes, v.kind),
        bind_vectors([out]),
    )
    p = Problem(device, *operands, bind_rule(scoring, heads, kv_heads), None, tokens, keys)
    if tokens == 1:
        buffers = _slice_buffers(device, batch, batch, heads, kv_heads, dim)
        results, weights = (q.new_empty(shape, dtype=dtype) for shape, dtype in buffers)
        return _bind_slices(p, None, results, weights)
    tile = tiles.prefill_tile(p.q, p.k, p.v, device)
    return _bind_prefill(p, None, tile, batch * cdiv(tokens, tile.queries))


def _slice_buffers(
    device: Device, rows: int, tiles_at_once: int, heads: int, kv_heads: int, dim: int
) -> list[tuple[tuple[int, ...], torch.dtype]]:
    slices = rows, heads, tiles.decode_splits(max(tiles_at_once, 1) * kv_heads, device)
    return [((*slices, dim), torch.float32), (slices, torch.float32)]


def _bind_slices(
    p: Problem, spans: Tensor | None, results: Tensor, weights: Tensor, tokens: int = 1
) -> list[Launch]:
    """Of decodes or, with more `tokens` in a tile, of short chunks."""
    (rows, heads, count, dim), group = results.shape, p.rule.GROUP.value
    tile = tiles.decode_tile(tokens * group, p.q, p.k, p.v, p.device)
    slices = Slices(results, weights, *map(constexpr, (count, tile.keys, tile.queries, tokens)))
    arguments = p.device, p.q, p.k, p.v, slices, p.rule, spans, p.pages
    options: dict[str, Any] = {"num_warps": tile.warps, "num_stages": tile.stages}
    if tokens == 1:
        attending = KernelLaunch(attend_decode, (rows * heads // group, count), *arguments, p.keys, **options)
    else:
        attending = KernelLaunch(attend_short, (heads // group, count), *arguments, **options)
    grid = rows * heads, cdiv(dim, tiles.MERGED_DIMS)
    merging = slices, p.out, p.rule, spans, p.keys, tiles.MERGED_DIMS
    return [attending, KernelLaunch(merge_slices, grid, p.device, *merging)]


def _bind_prefill(p: Problem, spans: Tensor | None, tile: tiles.Tile, count: int) -> list[Launch]:
    launch = KernelLaunch(
        attend_prefill, (count * p.rule.HEADS.value,), p.device,
        p.q, p.k, p.v, p.out, p.rule, spans, p.pages, p.tokens, p.keys, tile.queries, tile.keys,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return [launch]

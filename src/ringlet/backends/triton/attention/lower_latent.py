"""Binds latent attention's launches."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.language import constexpr

from ringlet.backends.base import Launch
from ringlet.backends.common.context import Context, TensorList, torch_dtype
from ringlet.backends.common.device import Device
from ringlet.backends.common.kv_pools import kv_pools
from ringlet.backends.common.scoring import Scoring
from ringlet.backends.triton.attention import tiles
from ringlet.backends.triton.attention.append import append_latent
from ringlet.backends.triton.attention.latent import Latent, attend_latent_prefill, attend_latent_split
from ringlet.backends.triton.attention.lower import bind_heads, bind_rope, of_rows, unrotate
from ringlet.backends.triton.attention.softmax import bind_rule
from ringlet.backends.triton.attention.split_kv import KVSplits, merge_splits
from ringlet.backends.triton.attention.vectors import bind_vectors
from ringlet.backends.triton.core import lowers
from ringlet.backends.triton.core.batch import SHORT_PREFILL, max_tiles
from ringlet.backends.triton.core.launch import KernelLaunch
from ringlet.graph.memory import Needs
from ringlet.graph.ops.attention import LatentAttention
from ringlet.quant import DType


def _needs(op: LatentAttention, rows: int, device: Device) -> Needs:
    """Reserve scratch for the queries and, with quantized latents, for a result that is still rotated."""
    itemsize = (op.cache_types[1].dtype or DType.F16).itemsize + 4 * bool(op.cache_types[1].bits)
    return Needs(scratch=rows * op.heads * sum(op.dims) * itemsize)


@lowers(LatentAttention, needs=_needs)
def lower(op: LatentAttention, context: Context, inputs: TensorList, outputs: TensorList) -> list[Launch]:
    device, batch, (out,), pools = context.device, context.batch, outputs, kv_pools(op, context)
    (decodes, prefill), latents = batch.bucket, pools[1]
    short = prefill if prefill <= SHORT_PREFILL else 0
    k, v = (bind_vectors(pool.planes, pool.kind) for pool in pools)
    tile = tiles.latent_tile(min(max(next_power_of_2(op.heads), 16), 32), k, v, device)
    head_tiles = cdiv(op.heads, tile.queries)
    splits = [
        (rows, op.heads, tiles.decode_splits(max(rows, 1) * head_tiles, device)) for rows in (decodes, short)
    ]
    rotated, q, q_latent, *buffers = context.store.scratch(
        (out.shape if latents.block > 1 else (0,), torch.float32),
        *(
            (x.shape, torch_dtype(pool.kind.dtype or DType.F16))
            for x, pool in zip(inputs, pools, strict=False)
        ),
        *((shape, torch.float32) for each in splits for shape in ((*each, op.norm.width), each)),
    )
    p = Latent(
        of_rows(q, op.heads), of_rows(q_latent, op.heads), k, v, batch.page_table, constexpr(tile.keys)
    )
    result = of_rows(rotated if latents.block > 1 else out, op.heads)
    rule = bind_rule(Scoring(op.scale, causal=True), op.heads, 1, tiles.head_parts(v, device))

    def bind_slices(spans: Tensor, results: Tensor, weights: Tensor, tokens: int) -> list[Launch]:
        rows, _, count = weights.shape
        slices = KVSplits(results, weights, *map(constexpr, (count, tile.keys, tile.queries, tokens, False)))
        grid = rows, count, head_tiles
        attending = KernelLaunch(attend_latent_split, grid, device, p, slices, rule, spans, **_options(tile))
        merged = rows * op.heads, cdiv(op.norm.width, tiles.MERGED_DIMS)
        merging = slices, result, rule, spans, 0, tiles.MERGED_DIMS
        return [attending, KernelLaunch(merge_splits, merged, device, *merging)]

    sources = zip(inputs, op.dims * 2, (None, None, None, op.norm), pools * 2, strict=True)
    append = KernelLaunch(
        append_latent, (len(out), op.heads + 1), device,
        *(bind_heads(context, dim, x, None, norm, pool.block) for x, dim, norm, pool in sources),
        *bind_rope(context, op.rope)[:3], batch.slot_mapping, *p[:4],
        len(op.rope.frequencies), op.rope.adjacent,
        num_warps=1,
    )  # fmt: skip
    launches: list[Launch] = [append]
    if decodes:
        launches += bind_slices(batch.decodes, buffers[0], buffers[1], 1)
    if short:
        launches += bind_slices(batch.prefills, buffers[2], buffers[3], SHORT_PREFILL)
    elif prefill:
        large = tiles.latent_tile(64, k, v, device)
        grid = (max_tiles(prefill, large.queries) * op.heads,)
        arguments = p._replace(KEYS=constexpr(large.keys)), result, rule, batch.prefills, large.queries
        launches.append(KernelLaunch(attend_latent_prefill, grid, device, *arguments, **_options(large)))
    return launches + (unrotate(context, latents.block, rotated, out) if latents.block > 1 else [])


def _options(tile: tiles.Tile) -> dict[str, Any]:
    return {"num_warps": tile.warps, "num_stages": tile.stages}

"""Tiles and launches of attention."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.language import constexpr

from ringlet.device import Device
from ringlet.ops.batch_gpu import most_tiles
from ringlet.ops.flash_attention import Attention
from ringlet.ops.flash_attention.append import Heads, rope_and_append
from ringlet.ops.flash_attention.flash import Pool, attend_decode, attend_prefill, merge_slices
from ringlet.ops.kernel import KernelLaunch
from ringlet.ops.norm import Gain
from ringlet.ops.op import Context, Launch
from ringlet.ops.strided import Strided

MERGED_DIMS = 128


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


def _first_that_fits(tiles: Sequence[Tile], dim: int, device: Device) -> Tile:
    def fits(tile: Tile) -> bool:
        return (tile.queries + 2 * tile.keys * tile.stages) * dim * 2 <= device.shared_memory

    return next(filter(fits, tiles), tiles[-1])


def prefill_tile(dim: int, device: Device) -> Tile:
    return _first_that_fits(
        [Tile(128, 64, 8, 3), Tile(128, 64, 8, 2), Tile(64, 32, 4, 2), Tile(32, 32, 4, 1)], dim, device
    )


def decode_tile(group: int, dim: int, device: Device) -> Tile:
    queries = max(next_power_of_2(group), 16)
    return _first_that_fits(
        [Tile(queries, 64, 4, 2), Tile(queries, 32, 4, 2), Tile(queries, 32, 4, 1)], dim, device
    )


def decode_splits(programs: int, device: Device) -> int:
    return min(next_power_of_2(cdiv(device.processors, programs)), 64)


def bind(context: Context, op: Attention, inputs: Sequence[Tensor], out: Tensor) -> list[Launch]:
    device, batch, store = context.device, context.batch, context.store
    (q, k, v), (decodes, prefill) = inputs, batch.bucket
    group, dim = op.heads // op.kv_heads, max(next_power_of_2(op.dim), 16)
    keys, values = context.caches[op]
    pool = Pool(keys, values, batch.pages, *map(constexpr, (op.heads, op.kv_heads, op.dim, dim)))
    splits = decode_splits(max(decodes, 1) * op.kv_heads, device)
    queries, partial, weights = store.scratch(
        (out.shape, keys.dtype),
        ((decodes, op.heads, splits, op.dim), torch.float32),
        ((decodes, op.heads, splits), torch.float32),
    )

    def heads(x: Tensor, norm: Gain | None) -> Heads:
        return Heads(Strided.of(x), norm and store.constant(norm.weight), norm and norm.eps, pool.DIM)

    launches: list[Launch] = [
        KernelLaunch(
            rope_and_append, (len(out), op.kv_heads), device,
            heads(q, op.q_norm), heads(k, op.k_norm), Strided.of(v),
            store.constant(op.rope.frequencies), batch.positions, batch.cells, pool, queries,
            len(op.rope.frequencies), op.rope.adjacent, next_power_of_2(group), num_warps=1,
        )
    ]  # fmt: skip
    if decodes:
        tile = decode_tile(group, dim, device)
        launches += [
            KernelLaunch(
                attend_decode, (decodes * op.kv_heads, splits), device,
                queries, pool, batch.decodes, partial, weights,
                tile.queries, tile.keys, splits, num_warps=tile.warps, num_stages=tile.stages,
            ),
            KernelLaunch(
                merge_slices, (decodes * op.heads, cdiv(op.dim, MERGED_DIMS)), device, partial, weights, pool,
                batch.decodes, out, tile.keys, splits, MERGED_DIMS,
            ),
        ]  # fmt: skip
    if prefill:
        tile = prefill_tile(dim, device)
        launches += [
            KernelLaunch(
                attend_prefill, (most_tiles(prefill, tile.queries) * op.heads,), device,
                queries, pool, batch.prefills, out, tile.queries, tile.keys,
                num_warps=tile.warps, num_stages=tile.stages,
            )
        ]  # fmt: skip
    return launches

"""Chooses attention's tiles from the head size, the KV cache type and the device's shared memory."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from triton import cdiv, next_power_of_2

from ringlet.backends.common.device import Device
from ringlet.backends.triton.attention.fragments import run_columns
from ringlet.backends.triton.attention.vectors import Vectors

MERGED_DIMS = 128  # Half of this must still hold a block of the values' Hadamard transform.


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


def prefill_tile(q: Vectors, k: Vectors, v: Vectors, device: Device) -> Tile:
    if not device.target.matrix_instruction:  # Each product is an FMA, with its operands in registers.
        return Tile(16 if q.PADDED_DIM.value > 256 else 32, 16, 8, 1)
    if _is_rdna(device):
        dim = q.PADDED_DIM.value
        return _rdna_tile(16, q) if dim > 128 or _has_fp32(k, v) else Tile(128, 32 if dim <= 64 else 16, 8, 1)
    if q.PADDED_DIM.value > 256:  # The sums of so wide a tile need the registers of eight warps.
        return _first_that_fits([Tile(64, 32, 8, 2), Tile(32, 32, 8, 1), Tile(16, 16, 4, 1)], q, k, v, device)
    tiles = [Tile(128, 64, 8, 3), Tile(128, 64, 8, 2)]
    tiles += [Tile(64, 32, 4, 2), Tile(32, 32, 4, 1), Tile(16, 16, 4, 1)]
    return _first_that_fits(tiles, q, k, v, device)


def decode_tile(members: int, q: Vectors, k: Vectors, v: Vectors, device: Device) -> Tile:
    queries = max(next_power_of_2(members), 16)
    if not device.target.matrix_instruction:
        return Tile(queries, 16, 4, 1)
    if _is_rdna(device) and (queries > 16 or q.PADDED_DIM.value > 128 or _has_fp32(k, v)):
        return _rdna_tile(queries, q)
    stages = 3 if k.BITS and v.BITS else 2  # the most that leave room for two programs on an SM
    tiles = [Tile(queries, 64, 4, stages), Tile(queries, 32, 4, 2), Tile(queries, 16, 4, 1)]
    return _first_that_fits(tiles, q, k, v, device)


def takes_fragments(k: Vectors, tile: Tile, device: Device) -> bool:
    """Tell whether keys load as in `fragments.py`. That pays if the warps share the keys, not the queries."""
    fits = k.BITS.value > 0 and k.DIM.value == k.PADDED_DIM.value >= run_columns(k.BITS.value)
    return fits and tile.queries < tile.keys and device.target.capability >= 80


def latent_tile(queries: int, k: Vectors, v: Vectors, device: Device) -> Tile:
    """Choose latent attention's tile, of at most `queries`. Its wide sums fill the registers."""
    if not device.target.matrix_instruction:  # Its operands are staged in fp32.
        return Tile(8, 16, 8, 1)
    if _is_rdna(device):
        return _rdna_tile(16, v)
    tiles = [Tile(64, 32, 8, 2), Tile(32, 32, 8, 2), Tile(16, 32, 4, 2), Tile(16, 16, 4, 1)]
    queries = min(queries, 32) if v.BITS else queries  # Dequantizing needs registers too.
    itemsize = 2 if v.BITS else int(v.data.element_size())
    vectors = device.shared_memory // (itemsize * (k.PADDED_DIM.value + v.PADDED_DIM.value))
    fitting = (t for t in tiles if t.queries <= queries and t.queries + (t.stages + 1) * t.keys <= vectors)
    return next(fitting, tiles[-1])


def short_tokens(tokens: int, group: int, device: Device) -> int:
    """Return how many tokens of a short prefill chunk share a tile of queries."""
    queries = 64 if device.target.matrix_instruction and not _is_rdna(device) else 16
    return max(min(next_power_of_2(tokens), queries // next_power_of_2(group)), 2)


def takes_short_tiles(group: int, dim: int, device: Device) -> bool:
    """Tell whether two tokens' heads fit in a tile. Without a matrix instruction it is staged in fp32."""
    return bool(device.target.matrix_instruction) or dim <= 256 or group <= 8


def decode_splits(programs: int, device: Device) -> int:
    return min(next_power_of_2(cdiv(device.processors, programs)), 64)


def merge_tile(heads: int, splits: int, device: Device) -> tuple[int, int]:
    """Return the columns and warps of a program that merges slices. `heads` counts those of all tokens."""
    if splits <= 16:  # A batch has many programs, each with few slices.
        return MERGED_DIMS, 1
    return MERGED_DIMS // 2 if 4 * heads <= device.processors else MERGED_DIMS, 4


def head_parts(keys: Vectors, device: Device) -> int:
    """Split a head on a Radeon if a thread would hold too long a row: in fp32, or for RDNA 3's `v_wmma`."""
    dim = keys.PADDED_DIM.value
    is_too_wide = _has_fp32(keys) or (device.target.name == "gfx1100" and dim > 128)
    return max(dim // 32, 1) if _is_rdna(device) and is_too_wide else 1


def appends_apart(heads: int, device: Device) -> bool:
    """Few heads in a step are latency-bound, so each gets a program, though that repeats RoPE's table."""
    return heads <= 8 * device.processors


def append_warps(group: int, dim: int) -> int:
    """A thread holds at most 8 values of a head, and 64 of a group's queries."""
    return max(next_power_of_2(dim) * max(next_power_of_2(group), 8) // 2048, 1)


def _is_rdna(device: Device) -> bool:
    """A Radeon's thread has 256 registers for operands and sums together, so larger tiles would spill."""
    return device.target.matrix_instruction == "v_wmma"


def _has_fp32(*caches: Vectors) -> bool:
    return any(x.data.dtype == torch.float32 for x in caches)


def _rdna_tile(queries: int, x: Vectors) -> Tile:
    """The warps share a head's columns, since one warp cannot hold its sums beside the queries."""
    return Tile(queries, 16, max(x.PADDED_DIM.value // 32, 8), 1)


def _first_that_fits(tiles: Sequence[Tile], q: Vectors, k: Vectors, v: Vectors, device: Device) -> Tile:
    def operand_size(x: Vectors) -> int:
        return 2 if x.BITS else int(x.data.element_size())

    def column_bytes(tile: Tile) -> float:
        """Count shared bytes per head column. Quantized K and V are staged as codes, then once as fp16."""
        staged = sum(
            tile.stages * (x.BITS.value + 1) / 8 + 2 if x.BITS else tile.stages * operand_size(x)
            for x in (k, v)
        )
        return tile.queries * operand_size(k) + tile.keys * staged

    return next((t for t in tiles if column_bytes(t) * q.PADDED_DIM.value <= device.shared_memory), tiles[-1])

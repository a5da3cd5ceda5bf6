"""Attention's tiles, by head size, type and the device's shared memory."""

from collections.abc import Sequence
from typing import NamedTuple

from triton import cdiv, next_power_of_2

from ringlet.device import Device
from ringlet.ops.flash_attention.vectors import Vectors

MERGED_DIMS = 128


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


def prefill_tile(q: Vectors, k: Vectors, v: Vectors, device: Device) -> Tile:
    if not device.target.matrix_instruction:  # every product is an instruction, with operands in registers
        return Tile(32, 16, 8, 1)
    tiles = [
        Tile(128, 64, 8, 3),
        Tile(128, 64, 8, 2),
        Tile(64, 32, 4, 2),
        Tile(32, 32, 4, 1),
        Tile(16, 16, 4, 1),
    ]
    return _first_that_fits(tiles, q, k, v, device)


def decode_tile(members: int, q: Vectors, k: Vectors, v: Vectors, device: Device) -> Tile:
    queries = max(next_power_of_2(members), 16)
    if not device.target.matrix_instruction:
        return Tile(queries, 16, 4, 1)
    stages = 3 if k.BITS and v.BITS else 2  # as many as leave room for two programs on a processor
    tiles = [Tile(queries, 64, 4, stages), Tile(queries, 32, 4, 2), Tile(queries, 16, 4, 1)]
    return _first_that_fits(tiles, q, k, v, device)


def short_tokens(tokens: int, group: int, device: Device) -> int:
    """Of a short chunk, how many share a tile of queries."""
    queries = 64 if device.target.matrix_instruction else 16
    return max(min(next_power_of_2(tokens), queries // next_power_of_2(group)), 2)


def decode_splits(programs: int, device: Device) -> int:
    return min(next_power_of_2(cdiv(device.processors, programs)), 64)


def _first_that_fits(tiles: Sequence[Tile], q: Vectors, k: Vectors, v: Vectors, device: Device) -> Tile:
    def operand_size(x: Vectors) -> int:
        return 2 if x.BITS else int(x.data.element_size())

    def column_bytes(tile: Tile) -> float:
        """Codes wait in stages, and pass through shared memory once more as fp16."""
        staged = sum(
            tile.stages * (x.BITS.value + 1) / 8 + 2 if x.BITS else tile.stages * operand_size(x)
            for x in (k, v)
        )
        return tile.queries * operand_size(k) + tile.keys * staged

    return next((t for t in tiles if column_bytes(t) * q.PADDED_DIM.value <= device.shared_memory), tiles[-1])

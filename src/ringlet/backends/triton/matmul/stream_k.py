"""The tiles of `int8_hopper.py`, and their division among its persistent programs."""

from typing import Any, NamedTuple

import triton

from ringlet.backends.common.device import Device
from ringlet.backends.triton.core.operands import MAX_SWIZZLED_TOKENS, SLICE

PARTIAL_SUMS = 2 * 256 * 128  # for each processor: two pieces of the largest tile


class Tile(NamedTuple):
    teams: int
    rows: int  # of one team
    tokens: int
    stages: int
    per_processor: int  # programs
    registers: int  # of a thread, on average over the teams and the producers


class Schedule(NamedTuple):
    """Each program takes `waves` whole tiles, and then `share` of the `rest` slices of the other tiles."""

    tokens: Any
    height: Any
    slices: Any  # in a tile
    token_tiles: Any
    waves: Any
    share: Any
    rest: Any


def pick_tile(tokens: int) -> Tile:
    """Few tokens want many small programs, which leave registers for the next launch to start in.

    Under 1,024 tokens, tiles of 192 rows fill a wave better than those of 256.
    """
    if tokens <= 16:
        return Tile(1, 64, max(triton.next_power_of_2(tokens), 8), 3, 3, 72)
    if tokens <= MAX_SWIZZLED_TOKENS:
        return Tile(1, 64, 32, 4, 2, 96) if tokens <= 32 else Tile(1, 64, 64, 4, 2, 128)
    return Tile(3, 64, 128, 4, 1, 128) if tokens < 1024 else Tile(2, 128, 128, 4, 1, 168)


def schedule(tile: Tile, tokens: int, height: int, width: int, device: Device) -> tuple[int, Schedule]:
    """Return the number of programs, and their work. The tiles of the last wave are split to fill it."""
    slices, token_tiles = width // SLICE, triton.cdiv(tokens, tile.tokens)
    programs = tile.per_processor * device.processors
    waves, left = divmod(token_tiles * triton.cdiv(height, tile.teams * tile.rows), programs)
    share = triton.cdiv(slices, min(programs // max(left, 1), 4 if tile.teams > 1 else 8))
    work = Schedule(tokens, height, slices, token_tiles, waves, share, left * slices)
    return programs if waves else triton.cdiv(work.rest, share), work

"""Repacks a file's rows on the GPU in one pass, where the layout only moves their bits about.

The moves are read off the layout's definition. In probe `d`, each bit of a row holds digit `d` of its own
number. So wherever a bit lands, the probes spell out where it came from.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import wait
from typing import Any

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from ringlet.backends.triton.core.startup import start_triton

MAX_ROW_BYTES = 1 << 17  # A move has room for more, but the probes of longer rows take too long.
TRIALS = 16  # random rows on which the moves must equal the definition
ROWS, BYTES = 16, 128  # of the tile that one program writes


@triton.jit(do_not_specialize=["Source", "Target", "Moves", "rows", "source_bytes", "target_bytes", "terms"])
def move_bytes(
    Source: tl.tensor, Target: tl.tensor, Moves: tl.tensor, rows: int, source_bytes: int, target_bytes: int,
    terms: int, ROWS: tl.constexpr, BYTES: tl.constexpr,
) -> None:  # fmt: skip
    """Nothing is specialized, so that one compiled kernel serves every type and width."""
    row = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), rows - 1)[:, None].to(tl.int64)
    byte = tl.minimum(tl.program_id(1) * BYTES + tl.arange(0, BYTES), target_bytes - 1)[None, :]
    out = tl.broadcast_to(tl.load(Moves + byte), [ROWS, BYTES])
    for term in range(1, terms):
        move = tl.load(Moves + term * target_bytes + byte)
        twice = tl.load(Source + row * source_bytes + (move >> 11)).to(tl.int32) * 0x101
        out ^= twice >> (move >> 8 & 7) & move
    tl.store(Target + row * target_bytes + byte, out.to(tl.uint8))


def apply_moves(moves: Tensor, source: Tensor, target: Tensor) -> None:
    """Write `target` from `source`. Both are contiguous uint8 `[rows, bytes]`."""
    wait(start_triton() if source.is_cuda else ())
    grid = triton.cdiv(len(source), ROWS), triton.cdiv(target.shape[1], BYTES)
    move_bytes[grid](
        source, target, moves, *source.shape, target.shape[1], len(moves), ROWS, BYTES, enable_fp_fusion=True
    )


def find_moves(repack: Callable[[np.ndarray], Sequence[np.ndarray]], row_bytes: int) -> list[Any] | None:
    """Return each plane's moves, or None if `repack`, from rows of bytes to planes of bytes, does more.

    A plane's moves are int32 `[terms, bytes]`, and a byte is the XOR of its terms. The first is a constant.
    Each other is `source byte << 11 | bits to rotate it right << 8 | mask`.
    """
    if row_bytes > MAX_ROW_BYTES:
        return None
    numbers = np.arange(1, 8 * row_bytes + 1, dtype=np.uint32)
    digits = range(len(numbers).bit_length())
    probes = [np.packbits((numbers & 1 << digit).astype(bool), bitorder="little") for digit in digits]
    trials = np.random.default_rng(0).integers(0, 256, (TRIALS, row_bytes), np.uint8)
    found = []
    for plane in repack(np.vstack([np.zeros(row_bytes, np.uint8), *probes, trials])):
        changes = np.unpackbits(plane[1:-TRIALS] ^ plane[0], axis=1, bitorder="little")
        origins = np.einsum("d,db->b", np.int32(1) << np.arange(len(digits), dtype=np.int32), changes) - 1
        moves = np.vstack([plane[0], _terms(origins.reshape(-1, 8))])
        if origins.max() >= len(numbers) or not np.array_equal(_moved(moves, trials), plane[-TRIALS:]):
            return None
        found.append(np.ascontiguousarray(moves))
    return found


def _terms(origins: np.ndarray) -> np.ndarray:
    """Join the bits of a byte that move together. `origins` is `[bytes, 8]`, with -1 for a constant bit."""
    places = np.arange(8, dtype=np.int32)
    moves = origins >> 3 << 3 | origins - places & 7
    masks = np.packbits(moves[:, :, None] == moves[:, None, :], bitorder="little").reshape(-1, 8)
    is_first = (origins >= 0) & (masks & -masks == 1 << places)
    terms = np.sort(np.where(is_first, moves << 8 | masks, 0), axis=1).T
    return np.compress(terms.any(axis=1), terms, axis=0)


def _moved(moves: np.ndarray, rows: np.ndarray) -> np.ndarray:
    terms = rows[:, moves[1:] >> 11] * np.int32(0x101) >> (moves[1:] >> 8 & 7) & moves[1:]
    return np.asarray(np.bitwise_xor.reduce(terms, axis=1) ^ moves[0], np.uint8)

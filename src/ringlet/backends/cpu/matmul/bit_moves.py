"""Derives, from `layout.py`, the shifts and masks that take a weight type from its file's order to the CPU's.

For every type but the base-3 ones, each bit of the result is a bit of the file, its inverse, or a parity of a
few. So repacking a block with each single bit set shows the whole map, and one kernel serves all types.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from ringlet.backends.cpu.matmul.layout import order_rows
from ringlet.quant import Packed, WeightType

MOVE_FIELDS = 3


class BitMoves(NamedTuple):
    """An element of the result is its constant, XOR each of its moves: `rotate_left(word, bits) & mask`."""

    moves: np.ndarray  # int32 [moves, 3]: the index of a word of the file, the bits, and the mask
    ends: np.ndarray  # int32 [elements]: where each element's moves end. The three planes lie end to end.
    constants: np.ndarray  # int32 [elements]


@cache
def bit_moves(kind: WeightType, nbytes: int) -> BitMoves:
    """Derive the moves for a run of `nbytes` bytes, which are whole blocks."""
    bits = np.arange(8 * nbytes)
    probes = np.zeros((1 + len(bits), nbytes), np.uint8)
    probes[1 + bits, bits // 8] = 1 << bits % 8
    planes = [x.view(f"u{x.itemsize}") for x in order_rows(Packed(kind, probes))]
    results = np.concatenate(planes, 1, dtype=np.uint32)
    changes = results[1:] ^ results[0]
    sources, elements = np.divmod(np.flatnonzero(changes != 0), changes.shape[1])
    which, targets = np.nonzero(changes[sources, elements, None] >> np.arange(32) & 1)
    sources, elements = sources[which], elements[which]
    keys, move = np.unique(
        elements << 20 | sources // 32 << 5 | (targets - sources) % 32, return_inverse=True
    )
    masks = np.bincount(move, 1 << targets).astype(np.uint32)
    moves = np.stack([keys >> 5 & 0x7FFF, keys & 31, masks], 1).astype(np.int32)
    ends = np.searchsorted(keys >> 20, np.arange(changes.shape[1]), "right").astype(np.int32)
    return BitMoves(moves, ends, results[0].astype(np.int32))

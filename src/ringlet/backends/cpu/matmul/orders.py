"""How a CPU holds a row's codes: an order for each coding, with its inverse.

A row is cut into *groups* of 32 weights, and a group into eight *quads*. Every decoder gives a quad as the
four bytes of a word.
"""

from typing import Protocol

import numpy as np

from ringlet.backends.common.grid_words import count_words, pack_grid, unpack_grid
from ringlet.quant import Coding, Planes, WeightType
from ringlet.quant.arrays import flatten, unflatten
from ringlet.quant.bits import field_widths, pack, pack_trits, unpack, unpack_trits

AHEAD = 4096  # the prefetch distance in bytes; hardware prefetch stops at the end of each page
NIBBLES = 0, 2, 4, 6, 1, 3, 5, 7  # the nibble of each weight of an octet, as in a 4-bit field


class Order(Protocol):
    def period(self, kind: WeightType) -> tuple[int, int]:
        """Return the number of groups, and of words, after which the order repeats."""

    def pack(self, planes: Planes, kind: WeightType) -> np.ndarray:
        """Return the codes as int32 `[rows, periods, words]`."""

    def unpack(self, words: np.ndarray, kind: WeightType) -> dict[str, np.ndarray]: ...


def _as_words(parts: list[np.ndarray]) -> np.ndarray:
    return np.ascontiguousarray(np.concatenate(parts, -1)).view(np.int32)


class Fields:
    """The order of plain codes. A group takes a word per bit of its codes, in fields of 8, 4, 2 and 1 bits,
    the widest lowest. A field's words hold the eight quads in turn, each shifted past the one before."""

    def period(self, kind: WeightType) -> tuple[int, int]:
        return 1, kind.bits

    def pack(self, planes: Planes, kind: WeightType) -> np.ndarray:
        quads, words = unflatten(planes.codes.view(np.uint32), -1, 8), []
        for width in field_widths(kind.bits):
            fields = quads if width == kind.bits else quads & (2**width - 1) * 0x01010101
            first, *later = np.moveaxis(unflatten(fields, width, -1), -1, 0)
            words.append(sum((field << i * width for i, field in enumerate(later, 1)), first))
            quads = quads if width == kind.bits else quads >> width
        return _as_words(words)

    def unpack(self, words: np.ndarray, kind: WeightType) -> dict[str, np.ndarray]:
        quads, below = np.zeros((*words.shape[:2], 8), np.uint32), 0
        for width in field_widths(kind.bits):
            packed = words.view(np.uint32)[..., below : below + width]
            fields = flatten(np.stack([packed >> shift for shift in range(0, 8, width)], -1))
            quads |= (fields if width == 8 else fields & (2**width - 1) * 0x01010101) << below
            below += width
        return {"codes": flatten(quads).view(np.uint8)}


class Trits:
    """The order of trits. Four groups take seven words: one each for their first five quads, in base 3, and
    three for the sixth, seventh and eighth quads of all four, at two bits a weight."""

    def period(self, kind: WeightType) -> tuple[int, int]:
        return 4, 7

    def pack(self, planes: Planes, kind: WeightType) -> np.ndarray:
        quads = np.moveaxis(unflatten(planes.codes, -1, 4, 8, 4), 3, 0)  # each [rows, periods, group, 4]
        later = [pack(flatten(quad), 2, run=4) for quad in quads[5:]]
        return _as_words([flatten(pack_trits(list(quads[:5]))), *later])

    def unpack(self, words: np.ndarray, kind: WeightType) -> dict[str, np.ndarray]:
        early, *later = np.split(words.view(np.uint8), [16, 20, 24], -1)
        quads = *unpack_trits(early), *(unpack(word, 2, run=4) for word in later)
        return {"codes": flatten(np.stack([unflatten(quad, 4, 4) for quad in quads], 3), 4)}


class Grids:
    """The order of grid types: eight groups' words from `common/grid_words.py`, then the high index bits."""

    def period(self, kind: WeightType) -> tuple[int, int]:
        indices, signs, higher_bits = count_words(kind)
        return 8, 8 * (indices + signs) + higher_bits // 4

    def pack(self, planes: Planes, kind: WeightType) -> np.ndarray:
        words, higher = pack_grid(planes, kind, NIBBLES)
        rows, periods = len(words), words.shape[1] // 8
        parts = [part.reshape(rows, periods, part[0].size // periods) for part in (words, higher)]
        return _as_words(parts)

    def unpack(self, words: np.ndarray, kind: WeightType) -> dict[str, np.ndarray]:
        low, higher = np.split(words.view(np.uint8), [32 * sum(count_words(kind)[:2])], -1)
        return unpack_grid(low.reshape(len(low), 8 * low.shape[1], -1), flatten(higher), kind, NIBBLES)


ORDERS: dict[Coding, Order] = {
    Coding.LINEAR: Fields(),
    Coding.LEVELS: Fields(),
    Coding.TRITS: Trits(),
    Coding.GRID: Grids(),
}

"""How a CPU holds a row's codes: an order for each coding, with its inverse.

A row is cut into *groups* of 32 weights, and a group into eight *quads*. Every decoder gives a quad as the
four bytes of a word.
"""

from typing import Protocol

import torch
from torch import Tensor

from ringlet.backends.common.grid_words import count_words, pack_grid, unpack_grid
from ringlet.quant import Coding, Planes, WeightType
from ringlet.quant.bits import field_widths, pack, pack_trits, unpack, unpack_trits

NIBBLES = 0, 2, 4, 6, 1, 3, 5, 7  # the nibble of each weight of an octet, as in a 4-bit field


class Order(Protocol):
    def period(self, kind: WeightType) -> tuple[int, int]:
        """Return the number of groups, and of words, after which the order repeats."""

    def pack(self, planes: Planes, kind: WeightType) -> Tensor:
        """Return the codes as int32 `[rows, periods, words]`."""

    def unpack(self, words: Tensor, kind: WeightType) -> dict[str, Tensor]: ...


class Fields:
    """The order of plain codes. A group takes a word per bit of its codes, in fields of 8, 4, 2 and 1 bits,
    the widest lowest. A field's words hold the eight quads in turn, each shifted past the one before."""

    def period(self, kind: WeightType) -> tuple[int, int]:
        return 1, kind.bits

    def pack(self, planes: Planes, kind: WeightType) -> Tensor:
        quads, words = planes.codes.view(torch.int32).view(len(planes.codes), -1, 8), []
        for width in field_widths(kind.bits):
            fields = quads if width == kind.bits else quads & (2**width - 1) * 0x01010101
            first, *later = fields.unflatten(-1, (width, -1)).unbind(-1)
            words.append(sum((field << i * width for i, field in enumerate(later, 1)), first))
            quads = quads if width == kind.bits else quads >> width
        return torch.cat(words, -1)

    def unpack(self, words: Tensor, kind: WeightType) -> dict[str, Tensor]:
        quads, below = words.new_zeros((*words.shape[:2], 8)), 0
        for width in field_widths(kind.bits):
            packed = words[..., below : below + width]
            fields = torch.stack([packed >> shift for shift in range(0, 8, width)], -1).flatten(-2)
            quads |= (fields if width == 8 else fields & (2**width - 1) * 0x01010101) << below
            below += width
        return {"codes": quads.flatten(1).view(torch.uint8)}


class Trits:
    """The order of trits. Four groups take seven words: one each for their first five quads, in base 3, and
    three for the sixth, seventh and eighth quads of all four, at two bits a weight."""

    def period(self, kind: WeightType) -> tuple[int, int]:
        return 4, 7

    def pack(self, planes: Planes, kind: WeightType) -> Tensor:
        quads = planes.codes.view(len(planes.codes), -1, 4, 8, 4).unbind(3)  # each [rows, periods, group, 4]
        later = [pack(quad.flatten(2), 2, run=4) for quad in quads[5:]]
        return torch.cat([pack_trits(list(quads[:5])).flatten(2), *later], -1).view(torch.int32)

    def unpack(self, words: Tensor, kind: WeightType) -> dict[str, Tensor]:
        early, *later = words.view(torch.uint8).split_with_sizes([16, 4, 4, 4], -1)
        quads = *unpack_trits(early), *(unpack(word, 2, run=4) for word in later)
        return {"codes": torch.stack([quad.unflatten(-1, (4, 4)) for quad in quads], 3).flatten(1)}


class Grids:
    """The order of grid types: eight groups' words from `common/grid_words.py`, then the high index bits."""

    def period(self, kind: WeightType) -> tuple[int, int]:
        indices, signs, higher_bits = count_words(kind)
        return 8, 8 * (indices + signs) + higher_bits // 4

    def pack(self, planes: Planes, kind: WeightType) -> Tensor:
        words, higher = pack_grid(planes, kind, NIBBLES)
        rows, periods = len(words), words.shape[1] // 8
        parts = [part.reshape(rows, periods, part[0].numel() // periods) for part in (words, higher)]
        return torch.cat(parts, -1).view(torch.int32)

    def unpack(self, words: Tensor, kind: WeightType) -> dict[str, Tensor]:
        low, higher = words.view(torch.uint8).tensor_split([32 * sum(count_words(kind)[:2])], -1)
        return unpack_grid(low.reshape(len(low), 8 * low.shape[1], -1), higher.flatten(1), kind, NIBBLES)


ORDERS: dict[Coding, Order] = {
    Coding.LINEAR: Fields(),
    Coding.LEVELS: Fields(),
    Coding.TRITS: Trits(),
    Coding.GRID: Grids(),
}

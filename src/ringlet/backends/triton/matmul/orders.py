"""How a GPU holds a row's codes: an order for each coding, with its inverse.

A row is cut into *units* of 64 weights, and a unit into four *runs* of 16. Every decoder gives a run as four
words. Word `lane` holds weights `2 * lane + (0, 1, 8, 9)`: those that this lane feeds to a matrix core. The
int8 activations are stored in the same order, so the word also feeds `dp4a`.
"""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringlet.backends.common.grid_words import count_words, pack_grid, unpack_grid
from ringlet.backends.triton.core.operands import UNIT, count_units
from ringlet.quant import Coding, Planes, WeightType
from ringlet.quant.bits import field_widths, pack, pack_trits, unpack, unpack_trits

RUN = 16
NIBBLES = tuple(range(8))


class Order(Protocol):
    def pack(self, planes: Planes, kind: WeightType) -> list[Tensor]:
        """Return byte tensors, each `[rows, ...]`, that lie end to end in a row."""

    def unpack(self, row: Tensor, kind: WeightType, units: int) -> dict[str, Tensor]: ...


def _to_lanes(codes: Tensor) -> Tensor:
    """Reorder codes `[rows, width]` into lane order, `[rows, 4 runs, units, 16]`."""
    units = count_units(codes.shape[1])
    codes = pad(codes, (0, -codes.shape[1] % UNIT)).view(-1, units, 4, 2, 4, 2)  # run, pair, lane, element
    return codes.permute(0, 2, 1, 4, 3, 5).reshape(-1, 4, units, RUN)


def _from_lanes(lanes: Tensor) -> dict[str, Tensor]:
    return {"codes": torch.unflatten(lanes, -1, (4, 2, 2)).permute(0, 2, 1, 4, 3, 5).flatten(1)}


class Parts:
    """The order of linear codes, in *parts* of 16 bytes. A unit's 8-bit field takes four parts, a 4-bit field
    two and a 2-bit field one, with runs side by side in each byte. Two units' 1-bit fields share a part."""

    def pack(self, planes: Planes, kind: WeightType) -> list[Tensor]:
        codes, parts = _to_lanes(planes.codes), []
        for bits in field_widths(kind.bits):
            runs = codes & (1 << bits) - 1
            if bits == 1:
                runs = pad(runs, (0, 0, 0, runs.shape[2] % 2))
                runs = torch.cat([runs[:, :, ::2], runs[:, :, 1::2]], 1)
            parts.append(pack(runs.flatten(1), bits, run=runs[0, 0].numel()))
            codes = codes >> bits
        return parts

    def unpack(self, row: Tensor, kind: WeightType, units: int) -> dict[str, Tensor]:
        codes, below = row.new_zeros((len(row), 4, units, RUN)), 0
        for bits in field_widths(kind.bits):
            count = -(-units // 2) if bits == 1 else units
            parts, row = row.tensor_split([count * RUN * max(bits // 2, 1)], 1)
            runs = unpack(parts, bits, run=count * RUN).reshape(len(row), -1, count, RUN)
            if bits == 1:
                runs = torch.stack(runs.chunk(2, 1), 3).flatten(2, 3)[:, :, :units]
            codes, below = codes | runs << below, below + bits
        return _from_lanes(codes)


class Selectors:
    """The order of level codes: two parts, each of two runs. Half of a lane's word is a `prmt` selector."""

    def pack(self, planes: Planes, kind: WeightType) -> list[Tensor]:
        halves = pack(_to_lanes(planes.codes), 4).view(torch.int16)
        return [torch.stack([halves[:, ::2], halves[:, 1::2]], -1).view(torch.uint8)]

    def unpack(self, row: Tensor, kind: WeightType, units: int) -> dict[str, Tensor]:
        halves = row.reshape(-1, 2, units, 4, 2, 2).permute(0, 1, 4, 2, 3, 5)  # part, run, unit, lane, byte
        return _from_lanes(unpack(halves.reshape(-1, 4, units, 8), 4))


class Trits:
    """The order of trits: three words and a byte per unit. Word `r` has run `r`'s lanes as its first four
    digits, and lane `r` of the last run as its fifth. The byte has that run's last lane, as 2-bit codes."""

    def pack(self, planes: Planes, kind: WeightType) -> list[Tensor]:
        lanes = torch.unflatten(_to_lanes(planes.codes), -1, (4, 4))
        words = pack_trits([*lanes[:, :3].unbind(3), lanes[:, 3, :, :3].transpose(1, 2)])
        rest = pack(lanes[:, 3, :, 3], 2).flatten(1)
        return [words, pad(rest, (0, -rest.shape[1] % 4))]

    def unpack(self, row: Tensor, kind: WeightType, units: int) -> dict[str, Tensor]:
        *early, fifth = unpack_trits(row[:, : 12 * units].reshape(-1, 3, units, 4))
        last = torch.cat([*fifth.unbind(1), unpack(row[:, 12 * units : 13 * units, None], 2)], -1)
        return _from_lanes(torch.cat([torch.cat(early, -1), last[:, None]], 1))


class Grids:
    """The order of grid types: the words of `common/grid_words.py` as `[words, units]`, then high bits."""

    def pack(self, planes: Planes, kind: WeightType) -> list[Tensor]:
        words, higher = pack_grid(planes, kind, NIBBLES)
        return [words.view(len(words), words.shape[1] // 2, -1, 4).transpose(1, 2), higher]

    def unpack(self, row: Tensor, kind: WeightType, units: int) -> dict[str, Tensor]:
        words, higher = row.tensor_split([8 * units * sum(count_words(kind)[:2])], 1)
        words = words.reshape(len(row), -1, units, 4).transpose(1, 2).reshape(len(row), 2 * units, -1)
        return unpack_grid(words, higher, kind, NIBBLES)


ORDERS: dict[Coding, Order] = {
    Coding.LINEAR: Parts(),
    Coding.LEVELS: Selectors(),
    Coding.TRITS: Trits(),
    Coding.GRID: Grids(),
}

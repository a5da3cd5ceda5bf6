"""Where a block type keeps each plane's bits. The last axis of every tensor here is one block."""

from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ringlet.quant.bits import pack, pack_trits, unpack, unpack_trits


class Field(Protocol):
    """The same few bits of every value of a plane."""

    @property
    def bits(self) -> int: ...

    def read(self, blocks: Tensor) -> Tensor: ...

    def write(self, blocks: Tensor, values: Tensor) -> None:
        """Into bits that are still zero."""


@dataclass(frozen=True)
class Bytes:
    """Values that fill the bytes from `start` to `stop`, in the runs of `bits.unpack`."""

    start: int
    stop: int
    bits: int = 8
    run: int = 1

    def read(self, blocks: Tensor) -> Tensor:
        return unpack(blocks[..., self.start : self.stop], self.bits, self.run)

    def write(self, blocks: Tensor, values: Tensor) -> None:
        blocks[..., self.start : self.stop] = pack(values, self.bits, self.run)


@dataclass(frozen=True)
class Trits:
    """Three runs of bytes, each holding its first digits, then its second. The last has four, not five."""

    runs: tuple[int, int, int]
    bits = 2

    def read(self, blocks: Tensor) -> Tensor:
        runs = blocks[..., : sum(self.runs)].split_with_sizes(self.runs, -1)
        return torch.cat([digit for run in runs for digit in unpack_trits(run)][:-1], -1)

    def write(self, blocks: Tensor, values: Tensor) -> None:
        digits = list(values.split_with_sizes([run for run in self.runs for _ in range(5)][:-1], -1))
        blocks[..., : sum(self.runs)] = torch.cat([pack_trits(digits[i : i + 5]) for i in (0, 5, 10)], -1)


@dataclass(frozen=True)
class Scattered:
    """Each value at a bit position of its own. Slower than `Bytes`, so it is for planes of few values."""

    bits: int
    positions: tuple[int, ...]

    def __add__(self, later: "Scattered") -> "Scattered":
        return Scattered(self.bits, self.positions + later.positions)

    def read(self, blocks: Tensor) -> Tensor:
        at = _places(self, blocks.device)
        spans = blocks[..., at.byte]
        if at.last_byte is not None:
            spans = spans | blocks[..., at.last_byte].short() << 8
        return (spans >> at.bit).byte() & (1 << self.bits) - 1

    def write(self, blocks: Tensor, values: Tensor) -> None:
        at = _places(self, blocks.device)
        values = values * at.is_first
        blocks.index_add_(-1, at.byte, values << at.bit)
        if at.last_byte is not None:
            blocks.index_add_(-1, at.last_byte, (values.short() << at.bit >> 8).byte())


def scattered(bits: int, byte: int, bit: int, *axes: tuple[int, int]) -> Scattered:
    """Values from this byte and bit on. Each axis is a count and a stride in bits, the slowest first."""
    offsets = product(*([i * stride for i in range(count)] for count, stride in axes))
    return Scattered(bits, tuple(8 * byte + bit + sum(offset) for offset in offsets))


class Places(NamedTuple):
    byte: Tensor
    bit: Tensor
    last_byte: Tensor | None  # if any value lies across two
    is_first: Tensor  # of the values that share its position


@cache
def _places(field: Scattered, device: torch.device) -> Places:
    """Made once: each upload would wait for the GPU."""
    at = torch.tensor(field.positions, device=device)
    straddles = any(position % 8 + field.bits > 8 for position in field.positions)
    is_first = [field.positions.index(position) == i for i, position in enumerate(field.positions)]
    last_byte = (at + field.bits - 1) // 8 if straddles else None
    return Places(at // 8, (at % 8).byte(), last_byte, torch.tensor(is_first, device=device))


class Plane:
    """A value is its fields, the lowest bits first, and `plus` with wrap-around."""

    def __init__(self, *fields: Field, plus: int = 0) -> None:
        self.fields, self.plus, self.bits = fields, plus, sum(field.bits for field in fields)

    def read(self, blocks: Tensor) -> Tensor:
        """uint8, or int16 for over 8 bits."""
        values, *higher = (f.read(blocks).short() if self.bits > 8 else f.read(blocks) for f in self.fields)
        for below, field in enumerate(higher, start=1):
            values = values | field << sum(lower.bits for lower in self.fields[:below])
        return values + self.plus if self.plus else values

    def write(self, blocks: Tensor, values: Tensor) -> None:
        values = values.view(torch.int16 if self.bits > 8 else torch.uint8) - self.plus
        for field in self.fields:
            field.write(blocks, values.byte() & (1 << field.bits) - 1)
            values = values >> field.bits


def half(byte: int, *, negated: bool = False) -> Plane:
    return Plane(Bytes(byte, byte + 1), Bytes(byte + 1, byte + 2), plus=-0x8000 if negated else 0)

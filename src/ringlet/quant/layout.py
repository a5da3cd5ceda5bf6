"""Where a block type keeps each plane's bits. The last axis of every array here is one block."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise, product
from typing import Any, Protocol

from ringlet.quant.arrays import Array, astype, bitcast, namespace
from ringlet.quant.bits import pack, pack_trits, unpack, unpack_trits


class Field(Protocol):
    """A field is the same few bits of every value of a plane."""

    @property
    def bits(self) -> int: ...

    def read(self, blocks: Array) -> Array: ...

    def write(self, blocks: Array, values: Array) -> None:
        """Store the values in bits of `blocks` that are still zero."""


@dataclass(frozen=True)
class Bytes:
    """Values that fill the bytes from `start` to `stop`, in the runs of `bits.unpack`."""

    start: int
    stop: int
    bits: int = 8
    run: int = 1

    def read(self, blocks: Array) -> Array:
        return unpack(blocks[..., self.start : self.stop], self.bits, self.run)

    def write(self, blocks: Array, values: Array) -> None:
        blocks[..., self.start : self.stop] = pack(values, self.bits, self.run)


@dataclass(frozen=True)
class Trits:
    """Three runs of bytes, each holding its first digits, then its second. The last has four, not five."""

    runs: tuple[int, int, int]
    bits = 2

    def read(self, blocks: Array) -> Array:
        digits = [digit for run in _split(blocks, self.runs) for digit in unpack_trits(run)]
        return namespace(blocks).concatenate(digits[:-1], -1)

    def write(self, blocks: Array, values: Array) -> None:
        digits = _split(values, [run for run in self.runs for _ in range(5)][:-1])
        for i, run in enumerate(_split(blocks, self.runs)):
            run[...] = pack_trits(digits[5 * i : 5 * i + 5])


def _split(x: Array, sizes: Sequence[int]) -> list[Array]:
    return [x[..., start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]


@dataclass(frozen=True)
class Scattered:
    """Each value at a bit position of its own. Slower than `Bytes`, so it is for planes of few values."""

    bits: int
    positions: tuple[int, ...]

    def __add__(self, later: "Scattered") -> "Scattered":
        return Scattered(self.bits, self.positions + later.positions)

    def read(self, blocks: Array) -> Array:
        byte, bit, last_byte = _places(self, namespace(blocks), blocks.device)
        spans = blocks[..., byte]
        if last_byte is not None:
            spans = spans | astype(blocks[..., last_byte], "int16") << 8
        return astype(spans >> bit, "uint8") & (1 << self.bits) - 1

    def write(self, blocks: Array, values: Array) -> None:
        for i, position in enumerate(self.positions):
            byte, bit = divmod(position, 8)
            blocks[..., byte] |= values[..., i] << bit
            if bit + self.bits > 8:
                blocks[..., byte + 1] |= values[..., i] >> 8 - bit


def scattered(bits: int, byte: int, bit: int, *axes: tuple[int, int]) -> Scattered:
    """Describe values from this byte and bit on. Each axis is (count, stride in bits), the slowest first."""
    offsets = product(*([i * stride for i in range(count)] for count, stride in axes))
    return Scattered(bits, tuple(8 * byte + bit + sum(offset) for offset in offsets))


@cache
def _places(field: Scattered, xp: Any, device: Any) -> tuple[Array, Array, Array | None]:
    """Return each value's first byte, its bit, and its last byte if any value straddles two.

    They are cached, because each upload would wait for the GPU.
    """
    at = xp.asarray(field.positions, device=device)
    straddles = any(position % 8 + field.bits > 8 for position in field.positions)
    return at // 8, astype(at % 8, "uint8"), (at + field.bits - 1) // 8 if straddles else None


class Plane:
    """A plane's layout. A value joins its fields, the lowest bits first, and adds `plus` with wrap-around."""

    def __init__(self, *fields: Field, plus: int = 0) -> None:
        self.fields, self.bits = fields, sum(field.bits for field in fields)
        self._dtype, self.plus = ("int16", plus) if self.bits > 8 else ("uint8", plus % 256)

    def read(self, blocks: Array) -> Array:
        """Return the plane as uint8, or as int16 if it has more than 8 bits."""
        values, *higher = (astype(field.read(blocks), self._dtype) for field in self.fields)
        for below, field in enumerate(higher, start=1):
            values = values | field << sum(lower.bits for lower in self.fields[:below])
        return values + self.plus if self.plus else values

    def write(self, blocks: Array, values: Array) -> None:
        values = bitcast(values, self._dtype) - self.plus
        for field in self.fields:
            field.write(blocks, astype(values, "uint8") & (1 << field.bits) - 1)
            values = values >> field.bits


def half(byte: int, *, negated: bool = False) -> Plane:
    return Plane(Bytes(byte, byte + 1), Bytes(byte + 1, byte + 2), plus=-0x8000 if negated else 0)

"""Small integers into bytes and back, along the last axis."""

import torch
from torch import Tensor

POWERS = (81, 27, 9, 3, 1)


def unpack(packed: Tensor, bits: int, run: int = 1) -> Tensor:
    """A run of bytes holds `run` consecutive values in its lowest bits, then the next `run` above them."""
    if bits == 8:
        return packed
    if (bits, run) == (2, 1):  # a byte spreads over a word, several times faster than bytes interleave
        words = packed.int()
        words |= words << 12
        return ((words | words << 6) & 0x03030303).view(torch.uint8)
    runs = torch.unflatten(packed.contiguous(), -1, (-1, run))  # strided bytes shift at half the speed
    fields = [(runs >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)]
    return torch.stack(fields, -2).flatten(-3)


def pack(values: Tensor, bits: int, run: int = 1) -> Tensor:
    packed, *higher = torch.unflatten(values, -1, (-1, 8 // bits, run)).unbind(-2)
    for place, field in enumerate(higher, start=1):
        packed = packed | (field << place * bits)
    return packed.flatten(-2)


def unpack_trits(packed: Tensor) -> list[Tensor]:
    """A byte is a fraction of 256, and these are its first five digits in base 3."""
    shifted = [packed * power for power in reversed(POWERS)]  # bytes wrap, which drops the earlier digits
    return [(rest > 85).byte() + (rest > 170) for rest in shifted]


def pack_trits(digits: list[Tensor]) -> Tensor:
    """Missing digits are zero."""
    number = torch.stack([digit * power for digit, power in zip(digits, POWERS, strict=False)])
    return ((number.sum(0, dtype=torch.int32) * 256 + 242) // 243).byte()

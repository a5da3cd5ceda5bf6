"""Where each block type keeps its fields. The last axis of every tensor here is one block."""

from typing import Protocol

import torch
from torch import Tensor

from ringlet.quant.planes import Planes


class Layout(Protocol):
    def split(self, blocks: Tensor) -> Planes: ...

    def join(self, planes: Planes) -> Tensor: ...


class Q8:
    """fp16 scale, then a signed byte per weight. Flipping the top bit adds 128."""

    def split(self, blocks: Tensor) -> Planes:
        return Planes(blocks[..., 2:] ^ 0x80, _halves(blocks[..., :2]))

    def join(self, planes: Planes) -> Tensor:
        return _concatenate(planes.scales, planes.codes ^ 0x80)


class ScaleThenCodes:
    """fp16 scale, then codes of `bits` bits, in runs of `run` bytes."""

    def __init__(self, bits: int, run: int) -> None:
        self.bits, self.run = bits, run

    def split(self, blocks: Tensor) -> Planes:
        return Planes(_unpack(blocks[..., 2:], self.bits, self.run), _halves(blocks[..., :2]))

    def join(self, planes: Planes) -> Tensor:
        return _concatenate(planes.scales, _pack(planes.codes, self.bits, self.run))


class Q4K:
    """fp16 scale, fp16 min, eight 6-bit group scales and mins in 12 bytes, then 128 bytes of codes.

    Bytes 0-7 of the twelve hold the scales, then the mins, of groups 0-3. Those of groups 4-7 have their low
    four bits in bytes 8-11, and their high two in the spare bits of bytes 0-7.
    """

    def split(self, blocks: Tensor) -> Planes:
        scale, minimum, shared, nibbles, codes = blocks.split_with_sizes([2, 2, 8, 4, 128], -1)
        early = (shared & 63).view(torch.int8)
        late = (_unpack(nibbles, 4, run=4) | (shared >> 6 << 4)).view(torch.int8)
        return Planes(
            _unpack(codes, 4, run=32),
            _halves(scale),
            _halves(minimum),
            group_scales=torch.cat([early[..., :4], late[..., :4]], -1),
            group_mins=torch.cat([early[..., 4:], late[..., 4:]], -1),
        )

    def join(self, planes: Planes) -> Tensor:
        codes, scale, minimum, group_scales, group_mins = planes
        assert minimum is not None and group_scales is not None and group_mins is not None
        early = _concatenate(group_scales[..., :4], group_mins[..., :4])
        late = _concatenate(group_scales[..., 4:], group_mins[..., 4:])
        shared = early | (late >> 4 << 6)
        return _concatenate(scale, minimum, shared, _pack(late & 15, 4, run=4), _pack(codes, 4, run=32))


class Q6K:
    """The codes' low four bits, their high two bits, sixteen int8 group scales, then the fp16 scale."""

    def split(self, blocks: Tensor) -> Planes:
        low, high, group_scales, scale = blocks.split_with_sizes([128, 64, 16, 2], -1)
        codes = _unpack(low, 4, run=64) | (_unpack(high, 2, run=32) << 4)
        return Planes(codes, _halves(scale), group_scales=group_scales.view(torch.int8))

    def join(self, planes: Planes) -> Tensor:
        assert planes.group_scales is not None
        low, high = _pack(planes.codes & 15, 4, run=64), _pack(planes.codes >> 4, 2, run=32)
        return _concatenate(low, high, planes.group_scales, planes.scales)


def _unpack(packed: Tensor, bits: int, run: int) -> Tensor:
    """A run of bytes holds `run` consecutive codes in its lowest bits, then the next `run` above them."""
    if (bits, run) == (2, 1):  # a byte spreads over a word, several times faster than bytes interleave
        words = packed.int()
        words |= words << 12
        return ((words | words << 6) & 0x03030303).view(torch.uint8)
    runs = torch.unflatten(packed.contiguous(), -1, (-1, run))  # strided bytes shift at half the speed
    fields = [(runs >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)]
    return torch.stack(fields, -2).flatten(-3)


def _pack(codes: Tensor, bits: int, run: int) -> Tensor:
    packed, *higher = torch.unflatten(codes, -1, (-1, 8 // bits, run)).unbind(-2)
    for place, field in enumerate(higher, start=1):
        packed = packed | (field << place * bits)
    return packed.flatten(-2)


def _halves(pairs: Tensor) -> Tensor:
    return pairs.view(torch.float16)


def _concatenate(*fields: Tensor) -> Tensor:
    return torch.cat([field.view(torch.uint8) for field in fields], -1)

"""The types in which keys and values are kept, and their planes. Blocks of 32 run along the head.

A 4- or 5-bit block is four words. Word `w` holds element `8w + 4j + b` in nibble `j` of its byte `b`; a fifth
bit is bit `8b + 2w + j` of the block's word in a plane of its own. So a shift and a mask give four codes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ringlet.errors import InputError

BLOCK = 32


@dataclass(frozen=True)
class CacheType:
    """`(code - zero) * scale + min`, rounded as llama.cpp rounds it; or else plain floats."""

    name: str
    dtype: torch.dtype | None = None
    bits: int = 0
    has_min: bool = False

    @property
    def zero(self) -> int:
        return 0 if self.has_min else (1 << self.bits) // 2

    def planes(self, dim: int) -> list[tuple[int, torch.dtype]]:
        """The width and type of each: codes, scales with their mins, and fifth bits."""
        if self.dtype is not None:
            return [(dim, self.dtype)]
        if dim % BLOCK:
            raise InputError(f"A {self.name} cache needs heads that {BLOCK} divides, not {dim}; use f16.")
        blocks = dim // BLOCK
        planes = [(blocks * (self.bits & ~1), torch.int32), (blocks * (1 + self.has_min), torch.float16)]
        return planes + [(blocks, torch.int32)] * (self.bits & 1)

    def encode(self, x: Tensor) -> list[Tensor]:
        if self.dtype is not None:
            return [x.to(self.dtype)]
        blocks, top = torch.unflatten(x.float(), -1, (-1, BLOCK)), (1 << self.bits) - 1
        least, most = blocks.aminmax(dim=-1, keepdim=True)
        if self.has_min:
            scales, blocks = (most - least) / top, blocks - least
        elif self.bits == 8:
            scales = most.maximum(-least) / 127
        else:  # the largest magnitude gets the code 0, the one with no opposite
            scales = torch.where(most > -least, most, least) / -self.zero
        codes = (blocks / scales).nan_to_num().add(self.zero + 0.5).clamp(0, top).to(torch.uint8)
        sides = torch.cat([scales, least], -1) if self.has_min else scales
        return self.pack(codes.flatten(-2), sides.flatten(-2).half())

    def decode(self, planes: Sequence[Tensor]) -> Tensor:
        if self.dtype is not None:
            return planes[0]
        codes = torch.unflatten(self.unpack(planes), -1, (-1, BLOCK)).float()
        sides = torch.unflatten(planes[1], -1, (-1, 1 + self.has_min)).float()
        return ((codes - self.zero) * sides[..., :1] + (sides[..., 1:] if self.has_min else 0)).flatten(-2)

    def pack(self, codes: Tensor, scales: Tensor) -> list[Tensor]:
        """From unsigned codes, a byte each."""
        if self.bits == 8:
            return [codes.contiguous().view(torch.int32), scales.contiguous()]
        first, second = torch.unflatten(codes, -1, (-1, 2, 4)).unbind(-2)
        planes = [(first & 15 | second << 4).flatten(-2).view(torch.int32), scales.contiguous()]
        if self.bits == 5:
            fifths = torch.unflatten(codes >> 4, -1, (-1, 8, 4)) << _bit_places(codes)
            planes.append(fifths.sum(-2, dtype=torch.uint8).flatten(-2).view(torch.int32))
        return planes

    def unpack(self, planes: Sequence[Tensor]) -> Tensor:
        if self.bits == 8:
            return planes[0].view(torch.uint8)
        words = planes[0][..., None, None].view(torch.uint8)
        codes = torch.cat([words & 15, words >> 4], -2).flatten(-3)
        if self.bits == 5:
            codes |= (planes[2][..., None, None].view(torch.uint8) >> _bit_places(codes) & 1).flatten(-3) << 4
        return codes


def _bit_places(like: Tensor) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=like.device)[:, None]


CACHE_TYPES = {
    entry.name: entry
    for entry in (
        CacheType("f32", torch.float32),
        CacheType("f16", torch.float16),
        CacheType("bf16", torch.bfloat16),
        CacheType("q8_0", bits=8),
        CacheType("q5_1", bits=5, has_min=True),
        CacheType("q5_0", bits=5),
        CacheType("q4_1", bits=4, has_min=True),
        CacheType("q4_0", bits=4),
    )
}

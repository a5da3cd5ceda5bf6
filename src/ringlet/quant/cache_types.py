"""The types in which the KV cache may keep its vectors. Blocks of 32 elements run along a head."""

from dataclasses import dataclass

from ringlet.errors import InputError
from ringlet.quant.arrays import DType

BLOCK = 32


@dataclass(frozen=True)
class CacheType:
    """Plain floats of `dtype`, or else `(code - zero) * scale + min`, rounded as llama.cpp rounds it."""

    name: str
    dtype: DType | None = None
    bits: int = 0
    has_min: bool = False

    @property
    def zero(self) -> int:
        return 0 if self.has_min else (1 << self.bits) // 2

    def planes(self, dim: int) -> list[tuple[int, DType]]:
        """Return the width and type of each plane: the codes, the scales with their mins, the fifth bits."""
        if self.dtype is not None:
            return [(dim, self.dtype)]
        if dim % BLOCK:
            raise InputError(f"A {self.name} cache needs heads that {BLOCK} divides, not {dim}; use f16.")
        blocks = dim // BLOCK
        planes = [(blocks * (self.bits & ~1), DType.I32), (blocks * (1 + self.has_min), DType.F16)]
        return planes + [(blocks, DType.I32)] * (self.bits & 1)


CACHE_TYPES = {
    entry.name: entry
    for entry in (
        CacheType("f32", DType.F32),
        CacheType("f16", DType.F16),
        CacheType("bf16", DType.BF16),
        CacheType("q8_0", bits=8),
        CacheType("q5_1", bits=5, has_min=True),
        CacheType("q5_0", bits=5),
        CacheType("q4_1", bits=4, has_min=True),
        CacheType("q4_0", bits=4),
    )
}

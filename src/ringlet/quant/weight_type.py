"""What a weight type is: where its planes lie, and what their numbers stand for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from ringlet.quant.arrays import (
    Array,
    DType,
    astype,
    bitcast,
    constant_like,
    contiguous,
    flatten,
    namespace,
    unflatten,
)
from ringlet.quant.bits import unpack
from ringlet.quant.grids import Grid
from ringlet.quant.layout import Plane, Trits
from ringlet.quant.planes import Planes


class Coding(IntEnum):
    """How a code becomes a small integer. Each back end has one order and one decoder for each."""

    LINEAR = 0  # code * step - zero
    LEVELS = 1  # levels[code]
    GRID = 2  # levels[code], where the codes come from a grid
    TRITS = 3  # code - zero, and five codes share a byte


class ScaleFormat(IntEnum):
    """A block scale's format. Byte scales are halved, because FP4's levels are doubled to be integers."""

    FP16 = 0
    E8M0 = 1
    E4M3 = 2  # unsigned, and its NaN stands for zero

    def widen(self, scales: Array) -> Array:
        if self == ScaleFormat.E8M0:
            exponents = astype(scales, "int32")
            subnormal = 1 << 21 + (exponents & 1)
            return bitcast(namespace(scales).where(scales < 2, subnormal, exponents - 1 << 23), "float32")
        if self == ScaleFormat.E4M3:
            return e4m3_magnitude(scales) / 2 * (scales != 0x7F)
        return astype(scales, "float32")


def e4m3_magnitude(codes: Array) -> Array:
    """Widen fp8 bytes without their signs. Placed in an fp16 number, their bits are 256 times too small."""
    return astype(bitcast(astype(codes & 0x7F, "int16") << 7, "float16"), "float32") * 256


@dataclass(frozen=True)
class WeightType:
    """A float type has a `dtype`. A block type has the fields after it, and splits into `Planes`."""

    name: str
    id: int  # in GGUF tensor records
    block: int  # weights in a block
    block_bytes: int
    dtype: DType | None = None
    group: int = 0  # weights that share a scale
    zero: int = 0
    step: int = 1
    levels: tuple[int, ...] = ()
    grid: Grid | None = None
    grid_factor: float = 1.0  # under a grid, the group scale s stands for (2 s + 1) times this
    scale_format: ScaleFormat = ScaleFormat.FP16
    layout: Mapping[str, Plane] = field(default_factory=dict, compare=False, repr=False)  # by plane name

    @property
    def coding(self) -> Coding:
        if self.levels:
            return Coding.GRID if self.grid else Coding.LEVELS
        return (
            Coding.TRITS
            if self.layout and isinstance(self.layout["codes"].fields[0], Trits)
            else Coding.LINEAR
        )

    @property
    def bits(self) -> int:
        """The bits in a code or in a grid's index; 0 for a float type."""
        return self.layout["codes"].bits if self.layout else 0

    @property
    def bits_per_weight(self) -> float:
        """The bits that a file spends on each weight, scales included."""
        return 8 * self.block_bytes / self.block

    @property
    def has_min(self) -> bool:
        return "mins" in self.layout

    @property
    def group_bits(self) -> int:
        """The bits of a group's integer scale under its block's: 4, 8, or 0 with one level of scales."""
        return -(-self.layout["group_scales"].bits // 4) * 4 if "group_scales" in self.layout else 0

    @property
    def scale_span(self) -> int:
        """The number of weights that share one of `Planes.scales`."""
        return self.block if self.group_bits else self.group

    @property
    def offset(self) -> int:
        """The number added to each value to make it the unsigned byte that kernels multiply."""
        return -min(self.levels) if self.levels else self.zero

    @property
    def has_two_bit_units(self) -> bool:
        """Whether each 64 weights are plain 2-bit codes under one scale."""
        return (self.coding, self.bits) == (Coding.LINEAR, 2) and self.group >= 64

    def nbytes(self, weights: int) -> int:
        return weights // self.block * self.block_bytes

    def split(self, blocks: Array) -> Planes:
        """Split uint8 `[rows, row_bytes]` into contiguous planes."""
        blocks, planes = unflatten(blocks, -1, self.block_bytes), {}
        for name, plane in self.layout.items():
            numbers = contiguous(flatten(plane.read(blocks)))
            if name == "signs" and plane.bits == 7:  # The eighth sign makes the count of minus signs even.
                numbers = numbers | astype(unpack(numbers[..., None], 1).sum(-1), "uint8") << 7
            dtype = "float16" if plane.bits == 16 else "int8" if "group" in name else None
            planes[name] = bitcast(numbers, dtype) if dtype else numbers
        return Planes(**planes)

    def join(self, planes: Planes) -> Array:
        """Invert `split`."""
        rows, count = len(planes.scales), planes.scales.shape[-1] * self.scale_span // self.block
        xp = namespace(planes.codes)
        blocks = xp.zeros((rows, count, self.block_bytes), dtype=xp.uint8, device=planes.codes.device)
        for name, plane in self.layout.items():
            plane.write(blocks, unflatten(getattr(planes, name), count, -1))
        return flatten(blocks)

    def integers(self, planes: Planes) -> Array:
        """Return the integer that each weight's code stands for, as int8 `[rows, width]`."""
        codes = self.grid.expand(planes.codes, planes.signs, len(self.levels)) if self.grid else planes.codes
        if self.levels:
            return constant_like(np.array(self.levels, np.int8), codes)[astype(codes, "int32")]
        return bitcast(codes * self.step - self.zero, "int8")  # Bytes wrap around.

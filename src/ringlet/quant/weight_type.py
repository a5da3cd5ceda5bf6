"""What a weight type is: where its planes lie, and what their numbers stand for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum

import torch
from torch import Tensor

from ringlet.quant.bits import unpack
from ringlet.quant.grids import Grid
from ringlet.quant.layout import Plane, Trits
from ringlet.quant.planes import Planes


class Coding(IntEnum):
    """How a code becomes a small integer. Each device has one order and one decoder for each."""

    LINEAR = 0  # code * step - zero
    LEVELS = 1  # levels[code]
    GRID = 2  # likewise, and the codes come from a grid
    TRITS = 3  # code - zero, and five codes share a byte


class ScaleFormat(IntEnum):
    """The byte formats are halved, because FP4's levels are doubled to make them integers."""

    FP16 = 0
    E8M0 = 1
    E4M3 = 2  # with no sign, and its NaN for zero

    def widen(self, scales: Tensor) -> Tensor:
        if self == ScaleFormat.E8M0:
            exponents = scales.int()
            return torch.where(scales < 2, 1 << 21 + exponents, exponents - 1 << 23).view(torch.float32)
        if self == ScaleFormat.E4M3:
            return ((scales & 0x7F).short() << 7).view(torch.float16).float() * 128 * (scales != 0x7F)
        return scales.float()


@dataclass(frozen=True)
class WeightType:
    """A float type has a `dtype`. A block type has the fields after it, and splits into `Planes`."""

    name: str
    id: int  # in GGUF tensor records
    block: int  # weights in a block
    block_bytes: int
    dtype: torch.dtype | None = None
    group: int = 0  # weights that share a scale
    zero: int = 0
    step: int = 1
    levels: tuple[int, ...] = ()
    grid: Grid | None = None
    grid_factor: float = 1.0  # under a grid, the group scale s stands for (2 s + 1) times this
    scale_format: ScaleFormat = ScaleFormat.FP16
    layout: Mapping[str, Plane] = field(default_factory=dict, compare=False, repr=False)  # of `Planes`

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
        """In a code, or in a grid's index. 0 for a float type."""
        return self.layout["codes"].bits if self.layout else 0

    @property
    def has_min(self) -> bool:
        return "mins" in self.layout

    @property
    def group_bits(self) -> int:
        """That hold a group's integer scale under the block's: 4, 8, or 0 if there is but one level."""
        return -(-self.layout["group_scales"].bits // 4) * 4 if "group_scales" in self.layout else 0

    @property
    def scale_span(self) -> int:
        """Weights that share one of `Planes.scales`."""
        return self.block if self.group_bits else self.group

    @property
    def offset(self) -> int:
        """Kernels multiply unsigned bytes: each value plus this."""
        return -min(self.levels) if self.levels else self.zero

    @property
    def has_two_bit_units(self) -> bool:
        """Whether each 64 weights are plain 2-bit codes under one scale."""
        return (self.coding, self.bits) == (Coding.LINEAR, 2) and self.group >= 64

    def nbytes(self, weights: int) -> int:
        return weights // self.block * self.block_bytes

    def split(self, blocks: Tensor) -> Planes:
        """uint8 [rows, row_bytes] as contiguous planes."""
        blocks = torch.unflatten(blocks, -1, (-1, self.block_bytes))
        planes = {}
        for name, plane in self.layout.items():
            numbers = plane.read(blocks).flatten(-2).contiguous()
            if name == "signs" and plane.bits == 7:  # the eighth makes the count of minus signs even
                numbers = numbers | unpack(numbers[..., None], 1).sum(-1, dtype=torch.uint8) << 7
            dtype = torch.float16 if plane.bits == 16 else torch.int8 if "group" in name else numbers.dtype
            planes[name] = numbers.view(dtype)
        return Planes(**planes)

    def join(self, planes: Planes) -> Tensor:
        """The inverse of `split`."""
        rows, count = len(planes.scales), planes.scales.shape[-1] * self.scale_span // self.block
        blocks = planes.codes.new_zeros((rows, count, self.block_bytes), dtype=torch.uint8)
        for name, plane in self.layout.items():
            numbers = getattr(planes, name)
            plane.write(blocks, numbers.reshape(rows, count, numbers.shape[1] // count))
        return blocks.flatten(-2)

    def integers(self, planes: Planes) -> Tensor:
        """int8 [rows, width]: what each weight's code stands for."""
        codes = self.grid.expand(planes.codes, planes.signs, len(self.levels)) if self.grid else planes.codes
        if self.levels:
            return torch.tensor(self.levels, dtype=torch.int8, device=codes.device)[codes.int()]
        return (codes * self.step - self.zero).view(torch.int8)  # bytes wrap around

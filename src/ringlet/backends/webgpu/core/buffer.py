"""A view of device memory, and the ways in which a kernel can bind it."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from ringlet.quant import DType

ALIGNMENT = 256  # bytes: the most that an adapter may ask of a binding's offset


@dataclass(frozen=True)
class GpuBuffer:
    """Only the first axis may have gaps. `start` and `stride` count elements."""

    memory: Any  # wgpu's buffer, or None in a dry run
    shape: tuple[int, ...]
    dtype: DType
    start: int
    stride: int

    @classmethod
    def over(cls, memory: Any, shape: tuple[int, ...], dtype: DType, start: int = 0) -> Self:
        return cls(memory, shape, dtype, start, math.prod(shape[1:]))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | slice, /) -> Self:
        rows = range(len(self))[index]
        if isinstance(rows, int):
            return self.over(self.memory, self.shape[1:], self.dtype, self.start + rows * self.stride)
        return replace(self, shape=(len(rows), *self.shape[1:]), start=self.start + rows.start * self.stride)

    def columns(self, start: int, width: int) -> Self:
        return replace(self, shape=(len(self), width), start=self.start + start)

    def viewed(self, dtype: DType) -> Self:
        """View the last axis of a whole allocation as another type."""
        *leading, last = self.shape
        return self.over(self.memory, (*leading, last * self.dtype.itemsize // dtype.itemsize), dtype)

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def offset(self) -> int:
        return self.start * self.dtype.itemsize

    @property
    def extent(self) -> int:
        """The bytes from the first element to the end of the last."""
        return ((len(self) - 1) * self.stride + self.width) * self.dtype.itemsize if self.shape else 4

    @property
    def is_contiguous(self) -> bool:
        return not self.shape or len(self) == 1 or self.stride == self.width


class Array(NamedTuple):
    """Binds an aligned buffer as a WGSL array. No dispatch may bind one allocation in both modes."""

    buffer: GpuBuffer
    element: str = "f32"
    read_only: bool = False


class Scalars(NamedTuple):
    """Binds fp32 rows. For an argument `x`, the kernel gets `load_x(row, column)` and `store_x`."""

    buffer: GpuBuffer


class Vectors(NamedTuple):
    """Binds fp32 rows as `Scalars` does, but four columns at a time. Those past the width read as zero."""

    buffer: GpuBuffer


class Param(NamedTuple):
    """A number that the kernel reads from the uniform `params`, so that it is no compile key."""

    value: int

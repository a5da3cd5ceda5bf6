"""A matrix in its file's bytes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ringlet.quant.weight_type import WeightType


@dataclass(frozen=True, eq=False)
class Packed:
    type: WeightType
    blocks: Tensor  # uint8 [rows, row_bytes]

    @property
    def rows(self) -> int:
        return self.blocks.shape[0]

    @property
    def width(self) -> int:
        return self.blocks.shape[1] // self.type.block_bytes * self.type.block

    @property
    def nbytes(self) -> int:
        return self.blocks.numel()

    def __getitem__(self, rows: slice | Tensor) -> "Packed":
        """A slice of rows shares the bytes; a tensor of row numbers gathers them."""
        return Packed(self.type, self.blocks[rows])

    def dequantize(self) -> Tensor:
        """float32 [rows, width]. For F32 it is a view of `blocks`, which may be a read-only map."""
        if self.type.dtype is not None:
            return self.blocks.view(self.type.dtype).float()
        kind, planes = self.type, self.type.split(self.blocks)
        values, group_scales = kind.integers(planes).float(), planes.group_scales
        if kind.grid and group_scales is not None:
            group_scales = (2 * group_scales + 1) * kind.grid_factor
        groups = torch.unflatten(values, -1, (-1, kind.group))
        groups *= _per_group(kind.scale_format.widen(planes.scales), group_scales)
        if planes.mins is not None:
            groups -= _per_group(planes.mins, planes.group_mins)
        return values


def _per_group(of_blocks: Tensor, of_groups: Tensor | None) -> Tensor:
    """The two levels of a scale or a min multiplied out, as float32 [rows, groups, 1]."""
    factors = of_blocks.float()[..., None]
    if of_groups is None:
        return factors
    return (factors * torch.unflatten(of_groups, -1, (of_blocks.shape[-1], -1))).flatten(-2)[..., None]

"""The weight types that Ringlet reads. A new one is an entry here, and a layout if no existing one fits."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ringlet.quant.layouts import Q4K, Q6K, Q8, Layout, ScaleThenCodes
from ringlet.quant.planes import Planes


@dataclass(frozen=True)
class WeightType:
    """A float type has a `dtype`. A block type has the fields after it, and splits into `Planes`."""

    name: str
    id: int  # in GGUF tensor records
    block: int  # weights in a block
    block_bytes: int
    dtype: torch.dtype | None = None
    bits: int = 0  # in a code
    group: int = 0  # weights that share a scale
    zero: int = 0  # the code that stands for 0
    has_min: bool = False
    layout: Layout | None = field(default=None, compare=False, repr=False)

    @property
    def two_level(self) -> bool:
        """Whether each group has an integer scale of its own, under the block's fp16 one."""
        return 0 < self.group < self.block

    def nbytes(self, weights: int) -> int:
        return weights // self.block * self.block_bytes

    def split(self, blocks: Tensor) -> Planes:
        """uint8 [rows, row_bytes] as contiguous planes."""
        assert self.layout, f"{self.name} has no planes"
        planes = self.layout.split(torch.unflatten(blocks, -1, (-1, self.block_bytes)))
        return planes.map(lambda plane: plane.flatten(-2).contiguous())

    def join(self, planes: Planes) -> Tensor:
        """The inverse of `split`."""
        assert self.layout, f"{self.name} has no planes"
        count = planes.scales.shape[-1]
        by_block = planes.map(
            lambda plane: plane.clone(memory_format=torch.contiguous_format).view(
                len(plane), count, plane.shape[1] // count
            )
        )
        return self.layout.join(by_block).flatten(-2)


TYPES: dict[str, WeightType] = {
    entry.name: entry
    for entry in (
        WeightType("F32", 0, 1, 4, torch.float32),
        WeightType("F16", 1, 1, 2, torch.float16),
        WeightType("BF16", 30, 1, 2, torch.bfloat16),
        WeightType("Q8_0", 8, 32, 34, bits=8, group=32, zero=128, layout=Q8()),
        WeightType("Q4_0", 2, 32, 18, bits=4, group=32, zero=8, layout=ScaleThenCodes(4, run=16)),
        WeightType("Q4_K", 12, 256, 144, bits=4, group=32, has_min=True, layout=Q4K()),
        WeightType("Q6_K", 14, 256, 210, bits=6, group=16, zero=32, layout=Q6K()),
        WeightType("Q2_0", 42, 64, 18, bits=2, group=64, zero=1, layout=ScaleThenCodes(2, run=1)),
        WeightType("PQ2_0", 142, 128, 34, bits=2, group=128, zero=1, layout=ScaleThenCodes(2, run=1)),
    )
}


def type_name(type_id: int) -> str | None:
    """The name of any type that we have heard of, for messages about those that we cannot read."""
    from gguf import GGMLQuantizationType

    names = {member.value: member.name for member in GGMLQuantizationType}
    names |= {43: "F8_E4M3", 143: "PTQ1_0"} | {entry.id: entry.name for entry in TYPES.values()}
    return names.get(type_id)

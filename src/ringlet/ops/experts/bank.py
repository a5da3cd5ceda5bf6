"""All experts' weights of a projection, as one matrix."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ringlet.ops.matrix import Matrix

SIDE_MULTIPLE = 64  # of an expert's two sides, so that no unit of an operand straddles two slots


@dataclass(frozen=True, eq=False)
class Bank:
    """A *slab* is one expert's rows of one *part*. Gate and up may be two parts of a bank."""

    matrix: Matrix
    scales: Tensor  # of each slab's product
    bias: Tensor | None = None  # of each row, added after the scale
    parts: int = 1
    alternating: bool = False  # an expert's parts are neighbours, as in `ffn_gate_up_exps`

    @property
    def height(self) -> int:
        return self.matrix.rows // len(self.scales)

    @property
    def steps(self) -> tuple[int, int]:
        """In slabs: from an expert to the next, and from a part to the next."""
        return (self.parts, 1) if self.alternating else (1, len(self.scales) // self.parts)

    def joined(self, other: Self) -> list[Self]:
        """One bank of two parts if a single matmul can serve both, or else the two."""
        one, two = ((b.matrix.type, b.matrix.rotation, b.bias is None) for b in (self, other))
        if one != two:
            return [self, other]
        bias = None if self.bias is None or other.bias is None else torch.cat([self.bias, other.bias])
        scales = torch.cat([self.scales, other.scales])
        return [type(self)(Matrix.stack(self.matrix, other.matrix), scales, bias, parts=2)]

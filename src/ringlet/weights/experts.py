"""All experts' weights of a projection, as one matrix."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ringlet.weights.matrix import Matrix

SIDE_MULTIPLE = 64  # This divides both sides of an expert, so no 64 columns of an operand span two experts.


@dataclass(frozen=True, eq=False)
class ExpertWeights:
    """The experts' matrices, stacked. With two `parts` it holds both gate and up.

    A *slab* is the rows of one expert in one part.
    """

    matrix: Matrix
    scales: np.ndarray  # the factor on each slab's product
    bias: np.ndarray | None = None  # one for each row, added after the scale
    parts: int = 1
    alternating: bool = False  # If true, an expert's parts are adjacent, as in `ffn_gate_up_exps`.

    @property
    def height(self) -> int:
        return self.matrix.rows // len(self.scales)

    @property
    def steps(self) -> tuple[int, int]:
        """The strides, in slabs, from one expert to the next and from one part to the next."""
        return (self.parts, 1) if self.alternating else (1, len(self.scales) // self.parts)

    def joined(self, other: Self) -> list[Self]:
        """Stack both as two parts if one matmul can serve them, or else return the two."""
        one, two = ((b.matrix.type, b.matrix.rotation, b.bias is None) for b in (self, other))
        if one != two:
            return [self, other]
        bias = None if self.bias is None or other.bias is None else np.concatenate([self.bias, other.bias])
        scales = np.concatenate([self.scales, other.scales])
        return [type(self)(Matrix.stack(self.matrix, other.matrix), scales, bias, parts=2)]

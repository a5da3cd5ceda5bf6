"""All experts' weights of a projection, as one matrix."""

from dataclasses import dataclass, replace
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

    def slabs(self, experts: np.ndarray) -> np.ndarray:
        """Return the slabs of these experts: all their first parts, then all their second."""
        return np.ravel(experts * self.steps[0] + np.arange(self.parts)[:, None] * self.steps[1])

    def rows(self, slabs: np.ndarray) -> np.ndarray:
        return np.ravel(slabs[:, None] * self.height + np.arange(self.height))

    def first(self, count: int) -> Self:
        """Return the first `count` experts, with scales and biases of their own."""
        slabs = np.sort(self.slabs(np.arange(count)))
        runs = np.split(slabs, 1 if self.alternating else self.parts)
        cuts = (self.matrix.cut(run[0] * self.height, (run[-1] + 1) * self.height) for run in runs)
        bias = None if self.bias is None else self.bias[self.rows(slabs)]
        return replace(self, matrix=Matrix.stack(*cuts), scales=self.scales[slabs], bias=bias)

    def joined(self, other: Self) -> list[Self]:
        """Stack both as two parts if one matmul can serve them, or else return the two."""
        one, two = ((b.matrix.type, b.matrix.rotation, b.bias is None) for b in (self, other))
        if one != two:
            return [self, other]
        bias = None if self.bias is None or other.bias is None else np.concatenate([self.bias, other.bias])
        scales = np.concatenate([self.scales, other.scales])
        return [type(self)(Matrix.stack(self.matrix, other.matrix), scales, bias, parts=2)]

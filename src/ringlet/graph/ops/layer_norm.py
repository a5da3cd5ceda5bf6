"""LayerNorm over whole rows."""

from dataclasses import dataclass

import numpy as np

from ringlet.graph.ops.base import Op, Type


@dataclass(frozen=True, eq=False)
class LayerNorm(Op):
    """Normalizes its input, or the sum of its two inputs, to a mean of 0 and a variance of 1."""

    weight: np.ndarray
    bias: np.ndarray
    eps: float

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        self.expect(inputs, *[inputs[0].dense(len(self.weight))] * min(len(inputs), 2))
        return inputs[:1]

    def describe(self, inputs: int) -> str:
        return f"{'add + ' * (inputs - 1)}layer norm"

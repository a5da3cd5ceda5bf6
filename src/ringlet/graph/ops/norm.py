"""RMSNorm over whole rows, and over groups of columns."""

from dataclasses import dataclass

import numpy as np

from ringlet.graph.ops.base import Op, Type
from ringlet.graph.ops.epilogue import Epilogue


@dataclass(frozen=True, eq=False)
class RMSNormWeight:
    """The parameters of an RMSNorm over runs of `width` columns: a whole row, or each head."""

    weight: np.ndarray
    eps: float

    @property
    def width(self) -> int:
        return len(self.weight)


@dataclass(frozen=True)
class RMSNorm(Op):
    """RMSNorm with an output per epilogue. Given two inputs it normalizes their sum, and outputs that too."""

    gain: RMSNormWeight
    epilogues: tuple[Epilogue, ...] = (Epilogue(),)

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        x = inputs[0].dense(self.gain.width)
        self.expect(inputs, *[x] * min(len(inputs), 2))
        return *(epilogue.infer(x) for epilogue in self.epilogues), *inputs[1:]

    def describe(self, inputs: int) -> str:
        return f"{'add + ' * (inputs - 1)}norm -> {' | '.join(str(end) or 'fp32' for end in self.epilogues)}"


@dataclass(frozen=True, eq=False)
class GroupRMSNorm(Op):
    """Normalizes each group of columns alone. Unlike the heads of a head norm, each has its own weights."""

    weight: np.ndarray  # [groups, columns]
    eps: float

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        self.expect(inputs, inputs[0].dense(self.weight.size))
        return inputs

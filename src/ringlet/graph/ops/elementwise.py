"""Elementwise ops, such as the residual add and gated activations."""

from dataclasses import dataclass
from enum import StrEnum, auto

import numpy as np

from ringlet.graph.ops.base import Op, Type
from ringlet.graph.ops.epilogue import Epilogue
from ringlet.graph.ops.norm import RMSNormWeight


class BinaryOp(StrEnum):
    COPY = auto()  # COPY has only one input.
    ADD = auto()
    SWIGLU = auto()  # silu(a) * b
    SIGMOID_GATE = auto()  # sigmoid(a) * b
    GEGLU = auto()  # gelu(a) * b, by the tanh approximation
    MULTIPLY = auto()
    SOFT_CAP = auto()  # a * tanh(b / a)
    CLAMPED_SWIGLU = auto()  # as in gpt-oss
    REGLU = auto()  # relu(a) * b
    BIAS_GELU = auto()  # gelu(a + b), by the tanh approximation
    MAXIMUM = auto()
    MINIMUM = auto()


@dataclass(frozen=True, eq=False)
class FixedRow:
    """An input that is the same for every token, such as a bias. Kernels read it with a stride of zero."""

    values: np.ndarray


@dataclass(frozen=True)
class Elementwise(Op):
    """Computes `epilogue(fn(a, head_norm(b)))`, where `fixed` may stand for `a`."""

    fn: BinaryOp = BinaryOp.COPY
    head_norm: RMSNormWeight | None = None
    epilogue: Epilogue = Epilogue()
    fixed: FixedRow | None = None

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        x = inputs[0].dense(len(self.fixed.values) if self.fixed else None)
        self.expect(inputs, *[x] * (1 if self.fn == BinaryOp.COPY or self.fixed else 2))
        if self.head_norm and x.width % self.head_norm.width:
            raise TypeError(f"A norm of heads of {self.head_norm.width} cannot take {x}")
        return (self.epilogue.infer(x),)

    def describe(self, inputs: int) -> str:
        stages = ["head norm"] * bool(self.head_norm) + [self.fn.value] * (self.fn != BinaryOp.COPY)
        return " -> ".join(filter(None, (" + ".join(stages), str(self.epilogue))))

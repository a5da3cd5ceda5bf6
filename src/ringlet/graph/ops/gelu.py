"""The exact GELU activation."""

from dataclasses import dataclass

from ringlet.graph.ops.base import Op, Type


@dataclass(frozen=True)
class Gelu(Op):
    """Computes `x * (1 + erf(x / √2)) / 2`. `BinaryOp.GEGLU` has the tanh approximation."""

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        self.expect(inputs, inputs[0].dense())
        return inputs

    def describe(self, inputs: int) -> str:
        return "gelu"

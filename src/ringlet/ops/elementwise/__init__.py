"""A formula over one or two values, such as SwiGLU, with a norm of each head before it and a sink after."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ringlet.ops.elementwise.reference import FORMULAS
from ringlet.ops.norm import Gain
from ringlet.ops.op import Context, Launch, Op
from ringlet.ops.sink import Sink


@dataclass(frozen=True)
class Elementwise(Op):
    formula: str = "copy"
    head_norm: Gain | None = None  # of the last input
    sink: Sink = Sink()

    def reference(self, context: Context, *inputs: Tensor) -> Sequence[Tensor]:
        last = self.head_norm.reference(inputs[-1]) if self.head_norm else inputs[-1]
        return [self.sink.reference(FORMULAS[self.formula](*inputs[:-1], last))]

    def gpu(self, context: Context, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Launch]:
        from ringlet.ops.elementwise import gpu

        return gpu.bind(context, self, inputs, outputs[0])

    def cpu(self, context: Context, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Launch]:
        from ringlet.ops.elementwise import cpu

        return cpu.bind(context, self, inputs, outputs[0])

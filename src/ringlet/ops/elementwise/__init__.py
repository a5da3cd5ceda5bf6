"""A formula over one or two values, such as SwiGLU, with a norm of each head before it and a sink after."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ringlet.ops.elementwise.reference import FORMULAS
from ringlet.ops.norm import Gain
from ringlet.ops.op import Context, Launch, Op
from ringlet.ops.sink import Sink


@dataclass(frozen=True, eq=False)
class FixedRow:
    """An input that is the same for every token, such as a bias. Kernels read it with a stride of zero."""

    values: Tensor


@dataclass(frozen=True)
class Elementwise(Op):
    formula: str = "copy"
    head_norm: Gain | None = None  # of the last input
    sink: Sink = Sink()
    fixed: FixedRow | None = None  # stands for the first input

    def reference(self, context: Context, *inputs: Tensor) -> Sequence[Tensor]:
        inputs = self._with_fixed(context, inputs)
        last = self.head_norm.reference(inputs[-1]) if self.head_norm else inputs[-1]
        return [self.sink.reference(FORMULAS[self.formula](*inputs[:-1], last))]

    def gpu(self, context: Context, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Launch]:
        from ringlet.ops.elementwise import gpu

        return gpu.bind(context, self, self._with_fixed(context, inputs), outputs[0])

    def cpu(self, context: Context, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Launch]:
        from ringlet.ops.elementwise import cpu

        return cpu.bind(context, self, self._with_fixed(context, inputs), outputs[0])

    def _with_fixed(self, context: Context, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if self.fixed is None:
            return tuple(inputs)
        return context.store.constant(self.fixed.values).expand(inputs[0].shape), *inputs

"""Sampling from logits."""

from dataclasses import dataclass

from ringlet.graph.ops.base import Op, Type


@dataclass(frozen=True)
class Sample(Op):
    """Samples a token from each row of logits, which it may overwrite, by the step's sampling table.

    It has no output: the token goes to the device's table of latest tokens, where the next step reads it.
    """

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        self.expect(inputs, inputs[0].dense())
        return ()

    def describe(self, inputs: int) -> str:
        return "sample"

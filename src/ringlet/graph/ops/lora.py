"""The scale of a LoRA adapter, which each request chooses for itself."""

from dataclasses import dataclass

from ringlet.graph.ops.base import Op, Type


@dataclass(frozen=True)
class LoraScale(Op):
    """Holds in every column of a row the scale that the row's request gives to one adapter.

    It launches nothing: its output is a buffer outside the arena, which the engine fills.
    """

    adapter: int  # an index into `WeightFile.adapters`
    output: Type

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        self.expect(inputs)
        return (self.output,)

"""Cutting a value into runs of columns, which launches nothing, and joining such runs."""

from dataclasses import dataclass

from ringlet.graph.ops.base import Op, Type


@dataclass(frozen=True)
class Columns(Op):
    """A view of `width` columns of its input, from `start` on."""

    start: int
    width: int

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        self.expect(inputs, inputs[0].dense(max(inputs[0].width, self.start + self.width)))
        return (inputs[0].dense(self.width),)


@dataclass(frozen=True)
class Concat(Op):
    """Copies its inputs side by side."""

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        self.expect(inputs, *(inputs[0].dense(x.width) for x in inputs))
        return (inputs[0].dense(sum(x.width for x in inputs)),)

"""Puts a vision encoder's embeddings into the residual stream."""

from dataclasses import dataclass

from ringlet.graph.ops.base import Op, Type


@dataclass(frozen=True)
class InsertPictures(Op):
    """Takes `x` and `embeddings`. In a picture's rows the embeddings replace `x`, or with `adds` join it.

    `Batch.in_picture` marks those rows. The embeddings' other rows hold anything, and are not read.
    """

    adds: bool = False

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        self.expect(inputs, *[inputs[0].dense()] * 2)
        return inputs[:1]

    def describe(self, inputs: int) -> str:
        return "add pictures" if self.adds else "insert pictures"

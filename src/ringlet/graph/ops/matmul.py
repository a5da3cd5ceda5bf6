"""The ops that read a packed matrix: matmuls, and the embedding lookup."""

from dataclasses import dataclass
from typing import Literal

from ringlet.graph.ops.base import BatchShape, Layout, Op, Type, Work
from ringlet.weights import Matrix


@dataclass(frozen=True)
class Matmul(Op):
    """Computes `x @ matrix.T`. An epilogue has already rotated `x` and rounded it into an operand."""

    matrix: Matrix

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        layout = Layout.for_matrix(self.matrix)
        self.expect(inputs, inputs[0].dense(self.matrix.width)._replace(layout=layout))
        return (inputs[0].dense(self.matrix.rows),)

    def matrices(self) -> tuple[Matrix, ...]:
        return (self.matrix,)

    def weight_bytes(self, tokens: int) -> float:
        return self.matrix.nbytes

    def work(self, batch: BatchShape) -> Work:
        return Work(self.matrix.nbytes, 2 * batch.rows * self.matrix.width * self.matrix.rows)

    def describe(self, inputs: int) -> str:
        return f"matmul {self.matrix}"


@dataclass(frozen=True)
class BatchedMatmul(Op):
    """Multiplies each head of `x` by a matrix of its own. `matrix` is those matrices, stacked.

    It takes plain rows, which a back end rounds as it sees fit.
    """

    matrix: Matrix
    heads: int

    @property
    def height(self) -> int:
        return self.matrix.rows // self.heads

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        self.expect(inputs, inputs[0].dense(self.heads * self.matrix.width))
        return (inputs[0].dense(self.matrix.rows),)

    def matrices(self) -> tuple[Matrix, ...]:
        return (self.matrix,)

    def weight_bytes(self, tokens: int) -> float:
        return self.matrix.nbytes

    def work(self, batch: BatchShape) -> Work:
        return Matmul(self.matrix).work(batch)

    def describe(self, inputs: int) -> str:
        return f"matmul by head {self.matrix.type.name} [{self.heads}, {self.height}, {self.matrix.width}]"


@dataclass(frozen=True)
class Embed(Op):
    """Looks up the step's tokens in `table`, or else their positions or segments."""

    table: Matrix
    by: Literal["tokens", "positions", "segments"] = "tokens"  # a field of the step's `Batch`

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        self.expect(inputs)
        return (Type(self.table.width),)

    def matrices(self) -> tuple[Matrix, ...]:
        return (self.table,)

    def work(self, batch: BatchShape) -> Work:
        return Work(batch.rows * self.table.nbytes / self.table.rows)

    def describe(self, inputs: int) -> str:
        return f"embed {self.table}"

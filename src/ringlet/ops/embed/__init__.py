"""The step's tokens, looked up in a packed table."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ringlet.ops.batch import resolve_tokens
from ringlet.ops.embed import reference
from ringlet.ops.matrix import Matrix
from ringlet.ops.op import Context, Launch, Op


@dataclass(frozen=True)
class Embed(Op):
    table: Matrix

    def matrices(self) -> tuple[Matrix, ...]:
        return (self.table,)

    def reference(self, context: Context, *inputs: Tensor) -> Sequence[Tensor]:
        batch, (table,) = context.batch, self.table.pieces
        return [reference.embed(resolve_tokens(batch.tokens[: batch.live_rows], batch.latest), table)]

    def gpu(self, context: Context, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Launch]:
        from ringlet.ops.embed import gpu

        return gpu.bind(context, self.table, outputs[0])

    def cpu(self, context: Context, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Launch]:
        from ringlet.ops.embed import cpu

        return cpu.bind(context, self.table, outputs[0])

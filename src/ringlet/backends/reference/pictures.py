"""Puts a vision encoder's embeddings into the residual stream."""

from torch import Tensor

from ringlet.backends.common.context import Context
from ringlet.backends.reference.lowering import computes
from ringlet.graph.ops.pictures import InsertPictures


@computes(InsertPictures)
def _(op: InsertPictures, context: Context, x: Tensor, embeddings: Tensor) -> list[Tensor]:
    in_picture = context.batch.in_picture[: len(x), None] > 0
    return [(x + embeddings if op.adds else embeddings).where(in_picture, x)]

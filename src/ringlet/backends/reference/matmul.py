"""The matmul and the embedding lookup, on weights that are dequantized a slice at a time."""

import torch
from torch import Tensor

from ringlet.backends.common.context import Context, in_torch
from ringlet.backends.reference.lowering import computes
from ringlet.graph.ops.matmul import BatchedMatmul, Embed, Matmul
from ringlet.weights import Matrix

SLICE_WEIGHTS = 1 << 20


def matmul(x: Tensor, matrix: Matrix) -> Tensor:
    step = max(SLICE_WEIGHTS // matrix.width, 1)
    slices = (piece[row : row + step] for piece in matrix.pieces for row in range(0, piece.rows, step))
    return torch.cat([x @ in_torch(rows).dequantize().to(x).T for rows in slices], -1)


def resolve_tokens(tokens: Tensor, latest: Tensor) -> Tensor:
    """Replace each `pending_token` by the token that it stands for."""
    return torch.where(tokens < 0, latest[(-1 - tokens).clamp(min=0)], tokens)


@computes(Matmul)
def _(op: Matmul, context: Context, x: Tensor) -> list[Tensor]:
    return [matmul(x, op.matrix)]


@computes(BatchedMatmul)
def _(op: BatchedMatmul, context: Context, x: Tensor) -> list[Tensor]:
    matrices = (op.matrix.cut(row, row + op.height) for row in range(0, op.matrix.rows, op.height))
    return [torch.cat(list(map(matmul, x.chunk(op.heads, 1), matrices)), 1)]


@computes(Embed)
def _(op: Embed, context: Context) -> list[Tensor]:
    batch, (table,) = context.batch, op.table.pieces
    tokens = resolve_tokens(getattr(batch, op.by)[: batch.live_rows], batch.latest)
    return [in_torch(table)[tokens.to("cpu", torch.int64)].dequantize().to(tokens.device)]

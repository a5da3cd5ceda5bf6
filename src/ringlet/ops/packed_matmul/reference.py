import torch
from torch import Tensor

from ringlet.ops.matrix import Matrix

SLICE_WEIGHTS = 1 << 20  # unpacked at a time, so that the matrix stays packed


def matmul(x: Tensor, matrix: Matrix) -> Tensor:
    step = max(SLICE_WEIGHTS // matrix.width, 1)
    slices = (piece[row : row + step] for piece in matrix.pieces for row in range(0, piece.rows, step))
    return torch.cat([x @ rows.dequantize().to(x).T for rows in slices], -1)

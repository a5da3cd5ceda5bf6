"""Picks the matmul kernel by the form in which the activations were left."""

import torch
from torch import Tensor

from ringlet.ops.matrix import Matrix
from ringlet.ops.op import Context, Launch
from ringlet.ops.packed_matmul import gemm, gemv
from ringlet.ops.packed_matmul.decode import bind_weights
from ringlet.ops.sink import Form
from ringlet.ops.sink.gpu import carve


def bind(context: Context, matrix: Matrix, operand: Tensor, y: Tensor) -> list[Launch]:
    w = bind_weights(context, matrix)
    x, scales = carve(operand, Form.for_matrix(matrix))
    if scales is None:
        return gemv.bind_float(context.device, w, x, y)
    if x.dtype == torch.int8:
        return gemv.bind_packed(context.device, w, x.view(torch.int32), scales, y)
    return gemm.bind(context, w, x, scales, y)

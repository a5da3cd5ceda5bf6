"""Binds the method that the policy chooses. The sink asked the same policy for the operand's form."""

import torch
from torch import Tensor

from ringlet.ops.matrix import Matrix
from ringlet.ops.op import Context, Launch
from ringlet.ops.packed_matmul import blas, dp4a, gemm, gemv, thin
from ringlet.ops.packed_matmul.decode import bind_weights
from ringlet.ops.packed_matmul.policy import Choice, Method, choose
from ringlet.ops.sink import Form
from ringlet.ops.sink.gpu import carve
from ringlet.progress import note


def bind(context: Context, matrix: Matrix, operand: Tensor, y: Tensor) -> list[Launch]:
    device, w = context.device, bind_weights(context, matrix)
    choice = choose(device, matrix.type, len(y), matrix.rows, matrix.width)
    if device.settings.trace:
        note(_describe(choice, matrix, len(y)))
    x, scales = carve(operand, Form.for_matrix(matrix), device)
    if scales is None or (choice.method == Method.GEMV and matrix.type.dtype):
        return gemv.bind_float(device, w, x, scales, y)
    match choice.method:
        case Method.GEMV:
            return gemv.bind_packed(device, w, x.view(torch.int32), scales, y)
        case Method.DP4A:
            return dp4a.bind(context, w, x.view(torch.int32), scales, y)
        case Method.THIN:
            return thin.bind(context, w, x.view(torch.int32), scales, y)
        case Method.GEMM:
            return gemm.bind(context, w, x, scales, y)
        case Method.BLAS:
            return blas.bind(context, w, x, scales, y, choice)


def _describe(choice: Choice, matrix: Matrix, tokens: int) -> str:
    whole = (choice.tokens, choice.rows) == (tokens, matrix.rows)
    calls = "" if whole else f", {choice.tokens} tokens by {choice.rows} rows at a time"
    shape = f"[{tokens}, {matrix.width}] by {matrix.type.name} [{matrix.rows}, {matrix.width}]"
    return f"matmul {shape}: {choice.method.value}{calls}"

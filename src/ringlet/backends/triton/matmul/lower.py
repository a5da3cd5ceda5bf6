"""Lowers the matmul to the method that the policy chooses."""

from collections.abc import Sequence

from torch import Tensor

from ringlet.backends.base import Launch
from ringlet.backends.common.context import Context
from ringlet.backends.common.device import Device
from ringlet.backends.triton.core import lowers
from ringlet.backends.triton.core.operands import Operand
from ringlet.backends.triton.matmul import blas, dp4a, gemm, gemv, thin
from ringlet.backends.triton.matmul.decode import bind_weights
from ringlet.backends.triton.matmul.policy import Choice, Method, choose, scratch_bytes
from ringlet.graph.memory import Needs
from ringlet.graph.ops.matmul import Matmul
from ringlet.progress import note
from ringlet.weights import Matrix


def _needs(op: Matmul, rows: int, device: Device) -> Needs:
    return Needs(scratch_bytes(device, op.matrix.type, rows, op.matrix.rows, op.matrix.width))


@lowers(Matmul, needs=_needs)
def lower(op: Matmul, context: Context, inputs: Sequence[Operand], outputs: Sequence[Tensor]) -> list[Launch]:
    (x,), (y,), device, matrix = inputs, outputs, context.device, op.matrix
    w, choice = bind_weights(context, matrix), choose(device, matrix.type, len(y), matrix.rows, matrix.width)
    if device.config.trace:
        note(_describe(choice, matrix, len(y)))
    if x.scales is None or (choice.method == Method.GEMV and matrix.type.dtype):
        return gemv.bind_float(device, w, x.data, x.scales, y)
    match choice.method:
        case Method.GEMV:
            return gemv.bind_packed(device, w, x.words, x.scales, y)
        case Method.DP4A:
            return dp4a.bind(context, w, x.words, x.scales, y)
        case Method.THIN:
            return thin.bind(context, w, x.words, x.scales, y)
        case Method.GEMM:
            return gemm.bind(context, w, x.data, x.scales, y)
        case Method.BLAS:
            return blas.bind(context, w, x.data, x.scales, y, choice)


def _describe(choice: Choice, matrix: Matrix, tokens: int) -> str:
    whole = (choice.tokens, choice.rows) == (tokens, matrix.rows)
    calls = "" if whole else f", {choice.tokens} tokens by {choice.rows} rows at a time"
    return f"matmul [{tokens}, {matrix.width}] by {matrix}: {choice.method.value}{calls}"

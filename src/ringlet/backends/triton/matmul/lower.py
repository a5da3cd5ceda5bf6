"""Lowers the matmul to the method that the policy chooses."""

from collections.abc import Sequence
from functools import cache

import torch
import triton
from torch import Tensor

from ringlet.backends.base import Launch
from ringlet.backends.common.context import Context
from ringlet.backends.common.device import Device
from ringlet.backends.triton.core import lowers
from ringlet.backends.triton.core.operands import SLICE, Operand
from ringlet.backends.triton.matmul import blas, dp4a, float_gemv, gemm, gemv, int8, int8_dense
from ringlet.backends.triton.matmul.decode import bind_weights
from ringlet.backends.triton.matmul.policy import Choice, Method, choose, scratch_bytes
from ringlet.backends.triton.matmul.requantize import bind_rounding
from ringlet.graph.memory import Needs
from ringlet.graph.ops.matmul import Matmul
from ringlet.progress import note
from ringlet.weights import Matrix

NEWEST_GLUON = 3, 9  # the last release of Triton for which `int8_hopper.py` is known to compile


def _shape(matrix: Matrix) -> tuple[int, int, int]:
    return matrix.rows, matrix.width, matrix.block


def _needs(op: Matmul, rows: int, device: Device) -> Needs:
    return Needs(scratch_bytes(device, op.matrix.type, rows, *_shape(op.matrix)))


@lowers(Matmul, needs=_needs)
def lower(op: Matmul, context: Context, inputs: Sequence[Operand], outputs: Sequence[Tensor]) -> list[Launch]:
    (x,), (y,), device, matrix = inputs, outputs, context.device, op.matrix
    w, choice = bind_weights(context, matrix), choose(device, matrix.type, len(y), *_shape(matrix))
    if device.config.trace:
        note(_describe(choice, matrix, len(y)))
    if x.scales is None or (choice.method == Method.GEMV and matrix.type.dtype):
        return float_gemv.bind(device, w, x.data, x.scales, y)
    match choice.method:
        case Method.GEMV:
            return gemv.bind(device, w, x.words, x.scales, y)
        case Method.DP4A:
            return dp4a.bind(context, w, x.words, x.scales, y)
        case Method.INT8:
            return _bind_int8(context, matrix, x.data, x.scales, y)
        case Method.UNPACKED_INT8:
            return int8_dense.bind(context, matrix, x.data, x.scales, y)
        case Method.GEMM:
            return gemm.bind(context, w, x.data, x.scales, y)
        case Method.BLAS:
            return blas.bind(context, w, x.data, x.scales, y, choice)


def _bind_int8(context: Context, matrix: Matrix, x: Tensor, scales: Tensor, y: Tensor) -> list[Launch]:
    """Few tokens come as int8 already. Many come as fp16, since one scale for a token needs its whole row."""
    launches, bind = [], int8.bind
    if x.dtype == torch.float16:
        rounded = context.store.scratch(((len(y), matrix.width), torch.int8), (scales.shape, torch.float32))
        launches.append(bind_rounding(context.device, x, scales, *rounded))
        x, scales = rounded
    # `cp.async` moves at least four bytes, so the Gluon kernel needs two scales in a slice.
    if context.device.target.name == "sm_90" and matrix.type.group < SLICE and _has_gluon():
        from ringlet.backends.triton.matmul.int8_hopper import bind
    return launches + bind(context, matrix, x, scales, y)


@cache
def _has_gluon() -> bool:
    """Gluon is experimental, and changes with each release. The interpreter cannot run it."""
    known = tuple(map(int, triton.__version__.split(".")[:2])) <= NEWEST_GLUON
    if not known:
        note(f"Ringlet's fastest matmul does not know Triton {triton.__version__}; a slower one is used.")
    return known and not triton.knobs.runtime.interpret


def _describe(choice: Choice, matrix: Matrix, tokens: int) -> str:
    whole = (choice.tokens, choice.rows) == (tokens, matrix.rows)
    calls = "" if whole else f", {choice.tokens} tokens by {choice.rows} rows at a time"
    return f"matmul [{tokens}, {matrix.width}] by {matrix}: {choice.method.value}{calls}"

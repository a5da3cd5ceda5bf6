"""Lowers the experts' matmuls: by token-expert pairs for few tokens, else as a grouped GEMM."""

from collections.abc import Sequence
from typing import Any

import torch

from ringlet.backends.base import Launch
from ringlet.backends.common.context import Context, TensorList
from ringlet.backends.common.routes import Routes, needs_of_products
from ringlet.backends.triton.core import lowers
from ringlet.backends.triton.core.strided import Strided
from ringlet.backends.triton.experts import gemm, gemv
from ringlet.backends.triton.experts.routing import uses_gemv
from ringlet.backends.triton.experts.slabs import bind_slabs
from ringlet.backends.triton.matmul.decode import bind_weights
from ringlet.graph.ops.moe import MoeDown, MoeGateUp


@lowers(MoeGateUp)
def lower_gate_up(
    op: MoeGateUp, context: Context, inputs: Sequence[Any], outputs: TensorList
) -> list[Launch]:
    w, slabs = bind_weights(context, op.weights.matrix), bind_slabs(context, op.router, op.weights)
    x, routes, (y,) = inputs[0], Routes.of(op.router, inputs[1]), outputs
    if uses_gemv(context.device, len(y)):
        return gemv.bind_gate_up(context, w, slabs, x.words, x.scales, routes, y)
    return [gemm.bind_products(context, op.router, w, slabs, x.words, x.scales, routes, y, x_by_pair=False)]


@lowers(MoeDown, needs=needs_of_products)
def lower_down(op: MoeDown, context: Context, inputs: Sequence[Any], outputs: TensorList) -> list[Launch]:
    w, slabs = bind_weights(context, op.weights.matrix), bind_slabs(context, op.router, op.weights)
    x, routes, (y,) = inputs[0], Routes.of(op.router, inputs[1]), outputs
    gate, shared = (None, None, *map(Strided.of, inputs[2:]))[-2:]
    operands = w, slabs, x.words, x.scales
    if uses_gemv(context.device, len(y)):
        return gemv.bind_down(context, *operands, routes, gate, shared, y, after_gate_up=op.after_gate_up)
    (products,) = context.store.scratch(((len(y), op.router.top_k, op.weights.height), torch.float32))
    down = gemm.bind_products(context, op.router, *operands, routes, products, x_by_pair=True)
    return [down, gemm.bind_mix(context, products, routes, gate, shared, y)]

"""Binds the matmuls by pairs or by batches. The routing made the same choice, and sorted only for batches."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ringlet.ops.experts import gemm, gemv
from ringlet.ops.experts.bank import Bank
from ringlet.ops.experts.routes import Router
from ringlet.ops.experts.routing import goes_by_pairs
from ringlet.ops.experts.slabs import bind_slabs
from ringlet.ops.op import Context, Launch
from ringlet.ops.packed_matmul.decode import bind_weights
from ringlet.ops.sink import Form
from ringlet.ops.sink.gpu import carve
from ringlet.ops.strided import Strided


def _carve_operand(context: Context, bank: Bank, place: Tensor) -> tuple[Tensor, Tensor | None]:
    x, scales = carve(place, Form.for_experts(bank.matrix), context.device)
    return x.view(torch.int32) if x.dtype == torch.int8 else x, scales


def bind_fan_out(
    context: Context, router: Router, bank: Bank, inputs: Sequence[Tensor], y: Tensor
) -> list[Launch]:
    w, slabs = bind_weights(context, bank.matrix), bind_slabs(context, router, bank)
    (x, scales), routes = _carve_operand(context, bank, inputs[0]), router.carve(inputs[1])
    if goes_by_pairs(context.device, len(y)):
        return gemv.bind_fan_out(context, w, slabs, x, scales, routes, y)
    return [gemm.bind_products(context, router, w, slabs, x, scales, routes, y, x_by_pair=False)]


def bind_fan_in(
    context: Context, router: Router, bank: Bank, inputs: Sequence[Tensor], y: Tensor
) -> list[Launch]:
    w, slabs = bind_weights(context, bank.matrix), bind_slabs(context, router, bank)
    (x, scales), routes = _carve_operand(context, bank, inputs[0]), router.carve(inputs[1])
    gate, shared = map(Strided.of, inputs[2:]) if inputs[2:] else (None, None)
    if goes_by_pairs(context.device, len(y)):
        return gemv.bind_fan_in(context, w, slabs, x, scales, routes, gate, shared, y)
    (products,) = context.store.scratch(((len(y), router.slots, bank.height), torch.float32))
    return [
        gemm.bind_products(context, router, w, slabs, x, scales, routes, products, x_by_pair=True),
        gemm.bind_mix(context, products, routes, gate, shared, y),
    ]

"""The elementwise ops."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from ringlet.backends.common.context import Context
from ringlet.backends.reference.lowering import computes
from ringlet.backends.reference.norm import apply_epilogue, apply_norm
from ringlet.graph.ops.elementwise import BinaryOp, Elementwise
from ringlet.graph.ops.view import Concat


def clamped_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    gate = gate.clamp(max=7)
    return gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)


BINARY_OPS: dict[BinaryOp, Callable[..., Tensor]] = {
    BinaryOp.COPY: lambda x: x,
    BinaryOp.ADD: lambda a, b: a + b,
    BinaryOp.SWIGLU: lambda gate, up: silu(gate) * up,
    BinaryOp.SIGMOID_GATE: lambda gate, x: gate.sigmoid() * x,
    BinaryOp.GEGLU: lambda gate, up: gelu(gate, approximate="tanh") * up,
    BinaryOp.MULTIPLY: lambda a, b: a * b,
    BinaryOp.SOFT_CAP: lambda cap, x: cap * (x / cap).tanh(),
    BinaryOp.CLAMPED_SWIGLU: clamped_swiglu,
    BinaryOp.REGLU: lambda gate, up: gate.relu() * up,
    BinaryOp.BIAS_GELU: lambda bias, x: gelu(bias + x, approximate="tanh"),
    BinaryOp.MAXIMUM: torch.maximum,
    BinaryOp.MINIMUM: torch.minimum,
}


@computes(Elementwise)
def _(op: Elementwise, context: Context, *inputs: Tensor) -> list[Tensor]:
    *first, last = context.with_fixed_row(op, inputs)
    return [apply_epilogue(op.epilogue, BINARY_OPS[op.fn](*first, apply_norm(op.head_norm, last)))]


@computes(Concat)
def _(op: Concat, context: Context, *inputs: Tensor) -> list[Tensor]:
    return [torch.cat(inputs, 1)]

"""SwiGLU and the Walsh-Hadamard transform in one launch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ringlet.backends.common.arguments import FwhtProblem
from ringlet.graph.ops.elementwise import BinaryOp
from ringlet.ops.public.checks import check_like, check_tensor
from ringlet.ops.public.fwht import checked_block, transform, transform_into


def swiglu_fwht(gate: Tensor, up: Tensor, *, block: int | None = None, signs: Tensor | None = None) -> Tensor:
    """Return `fwht(silu(gate) * up, block=block, signs=signs)`. The product stays in registers, in fp32."""
    check_tensor("gate", gate, shape=["...", "width"])
    check_like("up", up, gate)
    return _swiglu_fwht(gate, up, signs, checked_block(gate, block, signs))


@torch.library.custom_op("ringlet::swiglu_fwht", mutates_args=())
def _swiglu_fwht(gate: Tensor, up: Tensor, signs: Tensor | None, block: int) -> Tensor:
    problem = FwhtProblem([gate, up], signs, block, fn=BinaryOp.SWIGLU)
    return transform_into(gate.new_empty(gate.shape), problem)


@_swiglu_fwht.register_fake
def _(gate: Tensor, *_: Any) -> Tensor:
    return gate.new_empty(gate.shape)


def _remember(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    *tensors, ctx.block = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    gate, up, signs = ctx.saved_tensors
    of_product = transform(grad.float(), signs, ctx.block, None, True)
    sigmoid = gate.float().sigmoid()
    silu = gate * sigmoid
    of_gate = of_product * up * (sigmoid + silu * (1 - sigmoid))
    return of_gate.to(gate.dtype), (of_product * silu).to(up.dtype), None, None


_swiglu_fwht.register_autograd(_backward, setup_context=_remember)

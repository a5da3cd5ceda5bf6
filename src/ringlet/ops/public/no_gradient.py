"""Autograd for functions without a gradient: forward works on any tensor, and backward raises."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def raise_on_backward(op: Any, name: str) -> None:
    """Make `op`'s backward raise when it runs, but not when `torch.compile` merely traces it."""

    def remember(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.kinds = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in inputs]

    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        wanted = zip(ctx.kinds, ctx.needs_input_grad, strict=False)
        return tuple(_no_gradient(grad, name, *kind) if needed else None for kind, needed in wanted)

    op.register_autograd(backward, setup_context=remember)


@torch.library.custom_op("ringlet::no_gradient", mutates_args=())
def _no_gradient(grad: Tensor, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    raise NotImplementedError(f"ringlet.ops.{name} has no gradient; detach its inputs, or do not train it.")


@_no_gradient.register_fake
def _(grad: Tensor, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return grad.new_empty(shape, dtype=dtype)

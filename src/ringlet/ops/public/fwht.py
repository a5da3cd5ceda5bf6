"""The Walsh-Hadamard transform."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ringlet.backends.common.arguments import FwhtProblem
from ringlet.backends.registry import library_of
from ringlet.errors import InputError
from ringlet.ops.public.checks import FLOATS, check_block, check_tensor
from ringlet.ops.public.outputs import check_output


def fwht(
    x: Tensor,
    *,
    block: int | None = None,
    signs: Tensor | None = None,
    scale: float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Return `scale * H(signs * x)` on each `block` of the last axis, with H in Sylvester order.

    `block` is a power of two, by default the whole axis. `signs` is as long as that axis. `scale` defaults
    to `block ** -0.5`, which makes H its own inverse. `out` may be `x`.
    """
    check_tensor("x", x, shape=["...", "width"])
    block = checked_block(x, block, signs)
    if out is None:
        return transform(x, signs, block, scale, False)
    check_output("out", out, {"x": x}, {"signs": signs})
    if torch.compiler.is_compiling() or x.is_meta:
        return out.copy_(transform(x, signs, block, scale, False))
    return transform_into(out, FwhtProblem([x], signs, block, scale))


def checked_block(x: Tensor, block: int | None, signs: Tensor | None) -> int:
    width = x.shape[-1]
    block = max(width, 1) if block is None else block
    check_block("block", block, width)
    if signs is not None:
        dtypes = (*FLOATS, torch.int8, torch.int32, torch.int64)
        check_tensor("signs", signs, dtypes=dtypes, shape=[width], device=x.device)
        if signs.requires_grad and torch.is_grad_enabled():
            raise InputError("`signs` has no gradient; detach it.")
    return block


def transform_into(out: Tensor, problem: FwhtProblem) -> Tensor:
    if out.numel():
        library_of(out).fwht(problem, out)
    return out


@torch.library.custom_op("ringlet::fwht", mutates_args=())
def transform(x: Tensor, signs: Tensor | None, block: int, scale: float | None, signs_last: bool) -> Tensor:
    return transform_into(x.new_empty(x.shape), FwhtProblem([x], signs, block, scale, signs_last))


@transform.register_fake
def _(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _remember(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    _, signs, ctx.block, ctx.scale, ctx.signs_last = inputs
    ctx.save_for_backward(signs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Apply the transposed transform. H is symmetric, so that only moves the signs to its other side."""
    (signs,) = ctx.saved_tensors
    return transform(grad, signs, ctx.block, ctx.scale, not ctx.signs_last), None, None, None, None


transform.register_autograd(_backward, setup_context=_remember)

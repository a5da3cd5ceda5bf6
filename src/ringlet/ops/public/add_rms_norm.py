"""The residual add and the RMSNorm after it, in one launch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ringlet.backends.registry import library_of
from ringlet.errors import InputError
from ringlet.ops.public.checks import check_like, check_tensor
from ringlet.ops.public.outputs import check_output


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    *,
    eps: float = 1e-6,
    out: Tensor | None = None,
    sum_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `(rms_norm(x + residual) * weight, x + residual)` over the last axis, computed in fp32.

    `out` and `sum_out` receive the two results. Each may be exactly `x` or `residual`; any other overlap
    raises `ValueError`.
    """
    check_tensor("x", x, shape=["...", "width"])
    check_like("residual", residual, x)
    check_tensor("weight", weight, shape=[x.shape[-1]], device=x.device)
    if eps < 0:
        raise InputError(f"`eps` must not be negative, and is {eps}.")
    if out is None and sum_out is None:
        return _add_rms_norm(x, residual, weight, eps)
    inputs = {"x": x, "residual": residual}
    if out is not None:
        check_output("out", out, inputs, {"weight": weight})
    if sum_out is not None:
        check_output("sum_out", sum_out, inputs, {"weight": weight, "out": out})
    out = x.new_empty(x.shape) if out is None else out
    sum_out = x.new_empty(x.shape) if sum_out is None else sum_out
    if torch.compiler.is_compiling() or x.is_meta:
        normed, summed = _add_rms_norm(x, residual, weight, eps)
        return out.copy_(normed), sum_out.copy_(summed)
    return _write(out, sum_out, x, residual, weight, eps)


def _write(
    out: Tensor, sum_out: Tensor, x: Tensor, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    if x.numel():
        library_of(x).add_rms_norm(x, residual, weight, float(eps), out, sum_out)
    return out, sum_out


@torch.library.custom_op("ringlet::add_rms_norm", mutates_args=())
def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return _write(x.new_empty(x.shape), x.new_empty(x.shape), x, residual, weight, eps)


@_add_rms_norm.register_fake
def _(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape)


def _remember(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    _, _, weight, ctx.eps = inputs
    ctx.save_for_backward(output[1], weight)


def _backward(ctx: Any, of_normed: Tensor, of_summed: Tensor) -> tuple[Tensor | None, ...]:
    summed, weight = ctx.saved_tensors
    shrink = (summed.float().square().mean(-1, keepdim=True) + ctx.eps).rsqrt()
    unit, of_unit = summed * shrink, of_normed * weight.float()
    across = of_unit - unit * (of_unit * unit).mean(-1, keepdim=True)  # The norm ignores a change of length.
    of_inputs = (of_summed + shrink * across).to(summed.dtype)
    of_weight = None
    if ctx.needs_input_grad[2]:
        of_weight = (of_normed * unit).sum_to_size(weight.shape).to(weight.dtype)
    return of_inputs, of_inputs, of_weight, None


_add_rms_norm.register_autograd(_backward, setup_context=_remember)

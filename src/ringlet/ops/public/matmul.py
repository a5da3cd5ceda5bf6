"""`x @ weight.T` for a packed weight."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ringlet.backends.common.arguments import FwhtProblem, PackedWeight
from ringlet.backends.common.rows import as_rows
from ringlet.backends.registry import library_of
from ringlet.ops.public.checks import check_device, check_shape, check_tensor
from ringlet.ops.public.fwht import transform_into
from ringlet.ops.public.packed_tensor import PackedTensor, ungroup
from ringlet.quant import TYPES


def matmul(x: Tensor, weight: PackedTensor) -> Tensor:
    """Return `x @ weight.dequantize().T` in the type of `x`, while the weight stays packed."""
    if not isinstance(weight, PackedTensor):
        given = type(weight).__name__
        raise TypeError(f"`weight` must come from ringlet.quantize or a file, not be a {given}.")
    check_shape("weight", weight.shape, ["rows", "width"])
    rows, width = weight.shape
    check_tensor("x", x, shape=["...", width])
    check_device("weight", weight.device, x.device)
    rotation = weight.rotation
    block = 1 if rotation is None else rotation.block
    key_heads, value_heads = (1, 1) if rotation is None or rotation.regroup is None else rotation.regroup
    codes, scales, groups = (*weight.planes, None, None)[:3]
    facts = weight.type.name, len(weight.planes) > 1, rows, width, block, key_heads, value_heads
    return _matmul(x, codes, scales, groups, weight.signs, *facts, False)


@torch.library.custom_op("ringlet::matmul", mutates_args=())
def _matmul(
    x: Tensor, codes: Tensor, scales: Tensor | None, groups: Tensor | None, signs: Tensor | None,
    type_name: str, resident: bool, rows: int, width: int, block: int, key_heads: int, value_heads: int,
    transposed: bool,
) -> Tensor:  # fmt: skip
    """Compute `x @ weight.T`, or `x @ weight` if `transposed`. Each of the two is the other's gradient."""
    shape = *x.shape[:-1], width if transposed else rows
    if x.numel() == 0 or 0 in shape:
        return x.new_zeros(shape)
    planes = (codes, scales, groups) if resident else (codes,)
    regroup = None if key_heads == value_heads else (key_heads, value_heads)
    weight = PackedWeight(TYPES[type_name], rows, width, planes, block, signs, regroup)
    return (_times_weight(x, weight) if transposed else library_of(x).matmul(as_rows(x), weight)).view(shape)


def _times_weight(grad: Tensor, weight: PackedWeight) -> Tensor:
    """Compute `grad @ weight` as rows. A GPU multiplies in the type of `grad`, as `torch.nn.Linear` would."""
    rows = as_rows(grad if grad.is_cuda else grad.float())
    total = rows.new_zeros((len(rows), weight.width), dtype=torch.float32)
    for some, values in library_of(grad).weight_slices(weight, rows.dtype):
        total += rows[:, some] @ values
    if weight.is_rotated:
        transform_into(total, FwhtProblem([total], weight.signs, weight.block, signs_last=True))
    return ungroup(total, weight.regroup).to(grad.dtype).contiguous()


@_matmul.register_fake
def _(x: Tensor, *facts: Any) -> Tensor:
    *_, rows, width, _, _, _, transposed = facts
    return x.new_empty((*x.shape[:-1], width if transposed else rows))


def _remember(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    _, codes, scales, groups, signs, *ctx.facts, ctx.transposed = inputs
    ctx.save_for_backward(codes, scales, groups, signs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    others = *ctx.saved_tensors, *ctx.facts, not ctx.transposed
    return _matmul(grad, *others), *[None] * len(others)


_matmul.register_autograd(_backward, setup_context=_remember)

"""RMSNorm, and the epilogue that may follow it."""

import torch
from torch import Tensor

from ringlet.backends.common.context import Context, as_tensor
from ringlet.backends.reference.lowering import computes
from ringlet.graph.ops.epilogue import Epilogue
from ringlet.graph.ops.norm import GroupRMSNorm, RMSNorm, RMSNormWeight


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalize each run of `len(weight)` columns: the whole row, or a head."""
    runs = torch.unflatten(x, -1, (-1, len(weight)))
    return (runs * (runs.square().mean(-1, keepdim=True) + eps).rsqrt() * weight.to(x)).flatten(-2)


def apply_norm(gain: RMSNormWeight | None, x: Tensor) -> Tensor:
    return rms_norm(x, as_tensor(gain.weight), gain.eps) if gain else x


def apply_epilogue(epilogue: Epilogue, x: Tensor) -> Tensor:
    """Rotate only: the reference never rounds an operand."""
    if rotation := epilogue.rotation:
        x = rotation.inverse(x) if epilogue.inverse else rotation.forward(x)
    return x


@computes(RMSNorm)
def _(op: RMSNorm, context: Context, *inputs: Tensor) -> list[Tensor]:
    sums = [inputs[0] + inputs[1]] if len(inputs) == 2 else []
    normed = apply_norm(op.gain, (sums or inputs)[0])
    return [*(apply_epilogue(epilogue, normed) for epilogue in op.epilogues), *sums]


@computes(GroupRMSNorm)
def _(op: GroupRMSNorm, context: Context, x: Tensor) -> list[Tensor]:
    groups = zip(x.chunk(len(op.weight), 1), as_tensor(op.weight), strict=True)
    return [torch.cat([rms_norm(group, weight, op.eps) for group, weight in groups], 1)]

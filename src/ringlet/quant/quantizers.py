"""Quantizes PyTorch tensors to weight types, with no calibration data."""

from collections.abc import Callable

import torch
from torch import Tensor

from ringlet.errors import InputError
from ringlet.quant.k_quants import quantize_k
from ringlet.quant.packed import Packed
from ringlet.quant.planes import Planes
from ringlet.quant.table import TYPES
from ringlet.quant.weight_type import WeightType


def quantize(tensor: Tensor, type_name: str) -> Packed:
    """Quantize along the last axis. The axes before it become rows."""
    if type_name not in QUANTIZERS:
        raise InputError(f"Ringlet cannot quantize to {type_name}; choose one of {', '.join(QUANTIZERS)}.")
    target, width = TYPES[type_name], tensor.shape[-1]
    if width % target.block:
        raise InputError(
            f"{type_name} needs rows that are a multiple of {target.block} wide, not {width}; "
            "choose a type with smaller blocks."
        )
    return Packed(target, QUANTIZERS[type_name](tensor.detach().reshape(-1, width), target))


def _cast(rows: Tensor, target: WeightType) -> Tensor:
    return rows.to(getattr(torch, str(target.dtype))).contiguous().view(torch.uint8)


def _with_gguf(rows: Tensor, target: WeightType) -> Tensor:
    from gguf import GGMLQuantizationType, quants

    blocks = quants.quantize(rows.float().cpu().contiguous().numpy(), GGMLQuantizationType(target.id))
    return torch.from_numpy(blocks).to(rows.device)


def _ternary(rows: Tensor, target: WeightType) -> Tensor:
    """Scale each block by its largest magnitude, which is exact for weights that are already ternary."""
    blocks = torch.unflatten(rows.float(), -1, (-1, target.block))
    scales = blocks.abs().amax(-1, keepdim=True)
    trits = blocks.sign() * (2 * blocks.abs() >= scales)
    packed: Tensor = target.join(
        Planes((trits + target.zero).to(torch.uint8).flatten(-2), scales[..., 0].half())
    )
    return packed


QUANTIZERS: dict[str, Callable[[Tensor, WeightType], Tensor]] = {
    "F32": _cast,
    "F16": _cast,
    "BF16": _cast,
    **dict.fromkeys(("Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0"), _with_gguf),
    **dict.fromkeys(("Q6_K", "Q5_K", "Q4_K", "Q3_K", "Q2_K"), quantize_k),
    "Q2_0": _ternary,
    "PQ2_0": _ternary,
}

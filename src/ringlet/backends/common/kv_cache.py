"""The layout of the KV cache's planes, and the codec between them and floats.

A 4- or 5-bit block is four words. Word `w` holds element `8w + 4j + b` in nibble `j` of its byte `b`; a fifth
bit is bit `8b + 2w + j` of the block's word in a plane of its own. So a shift and a mask give four codes.
"""

import torch
from torch import Tensor

from ringlet.backends.common.context import TensorList, torch_dtype
from ringlet.quant.cache_types import BLOCK, CacheType


def encode(kind: CacheType, x: Tensor) -> list[Tensor]:
    if kind.dtype is not None:
        return [x.to(torch_dtype(kind.dtype))]
    blocks, top = torch.unflatten(x.float(), -1, (-1, BLOCK)), (1 << kind.bits) - 1
    least, most = blocks.aminmax(dim=-1, keepdim=True)
    if kind.has_min:
        scales, blocks = (most - least) / top, blocks - least
    elif kind.bits == 8:
        scales = most.maximum(-least) / 127
    else:  # The largest magnitude gets the code 0, the one with no opposite.
        scales = torch.where(most > -least, most, least) / -kind.zero
    codes = (blocks / scales).nan_to_num().add(kind.zero + 0.5).clamp(0, top).to(torch.uint8)
    sides = torch.cat([scales, least], -1) if kind.has_min else scales
    return pack_codes(kind, codes.flatten(-2), sides.flatten(-2).half())


def decode(kind: CacheType, planes: TensorList) -> Tensor:
    if kind.dtype is not None:
        return planes[0]
    codes = torch.unflatten(unpack_codes(kind, planes), -1, (-1, BLOCK)).float()
    sides = torch.unflatten(planes[1], -1, (-1, 1 + kind.has_min)).float()
    return ((codes - kind.zero) * sides[..., :1] + (sides[..., 1:] if kind.has_min else 0)).flatten(-2)


def pack_codes(kind: CacheType, codes: Tensor, scales: Tensor) -> list[Tensor]:
    """Make the planes from unsigned codes of a byte each."""
    if kind.bits == 8:
        return [codes.contiguous().view(torch.int32), scales.contiguous()]
    first, second = torch.unflatten(codes, -1, (-1, 2, 4)).unbind(-2)
    planes = [(first & 15 | second << 4).flatten(-2).view(torch.int32), scales.contiguous()]
    if kind.bits == 5:
        fifths = torch.unflatten(codes >> 4, -1, (-1, 8, 4)) << _bit_places(codes)
        planes.append(fifths.sum(-2, dtype=torch.uint8).flatten(-2).view(torch.int32))
    return planes


def unpack_codes(kind: CacheType, planes: TensorList) -> Tensor:
    if kind.bits == 8:
        return planes[0].view(torch.uint8)
    words = planes[0][..., None, None].view(torch.uint8)
    codes = torch.cat([words & 15, words >> 4], -2).flatten(-3)
    if kind.bits == 5:
        codes |= (planes[2][..., None, None].view(torch.uint8) >> _bit_places(codes) & 1).flatten(-3) << 4
    return codes


def _bit_places(like: Tensor) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=like.device)[:, None]

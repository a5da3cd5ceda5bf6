"""The one layout in which a GPU holds a weight matrix, for every token count. `restore` inverts `repack`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringlet.backends.common.context import torch_dtype
from ringlet.backends.triton.core.operands import UNIT, count_units
from ringlet.backends.triton.matmul.orders import ORDERS
from ringlet.quant import Packed, Planes, WeightType
from ringlet.quant.bits import pack, unpack


class Resident(NamedTuple):
    codes: Tensor  # int32 [rows, words], as `orders.py` has them; for a float type, the matrix itself
    blocks: Tensor | None  # [rows, blocks] scales; [rows, blocks, 2] with mins
    groups: Tensor | None  # uint8 [rows, units, bytes]: a unit's group scales, then its group mins


def repack(packed: Packed) -> Resident:
    kind = packed.type
    if kind.dtype is not None:
        return Resident(packed.blocks.view(torch_dtype(kind.dtype)), None, None)
    planes, units = kind.split(packed.blocks), count_units(packed.width)
    codes = torch.cat([part.flatten(1) for part in ORDERS[kind.coding].pack(planes, kind)], 1)
    spare = -packed.width % UNIT // kind.scale_span
    blocks = pad(planes.scales, (0, spare))
    if planes.mins is not None:
        blocks = torch.stack([blocks, pad(planes.mins, (0, spare))], -1)
    integers = [
        p.reshape(packed.rows, units, -1) for p in (planes.group_scales, planes.group_mins) if p is not None
    ]
    groups = pack(torch.cat(integers, -1).view(torch.uint8), kind.group_bits) if integers else None
    return Resident(codes.view(torch.int32), blocks, groups)


def restore(resident: Resident, kind: WeightType, width: int) -> Packed:
    if resident.blocks is None:
        return Packed(kind, resident.codes.view(torch.uint8))
    planes = ORDERS[kind.coding].unpack(resident.codes.view(torch.uint8), kind, count_units(width))
    planes["codes"] = planes["codes"][:, :width]
    blocks = resident.blocks[:, : width // kind.scale_span]
    planes |= zip(("scales", "mins"), blocks.unbind(-1) if kind.has_min else [blocks], strict=False)
    if resident.groups is not None:
        sides = unpack(resident.groups, kind.group_bits).chunk(1 + kind.has_min, -1)
        planes |= zip(("group_scales", "group_mins"), (side.flatten(1) for side in sides), strict=False)
    return Packed(kind, kind.join(Planes(**planes)))


def restore_rows(planes: Sequence[Any], kind: WeightType, width: int, rows: slice) -> Packed:
    return restore(Resident._make(plane if plane is None else plane[rows] for plane in planes), kind, width)

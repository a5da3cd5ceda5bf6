"""The one layout in which a GPU holds a weight matrix, for every token count. `restore` inverts `repack`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringlet.backends.common.context import Store, as_tensor, torch_dtype
from ringlet.backends.common.grid_words import grid_table
from ringlet.backends.triton.core.operands import UNIT, count_units
from ringlet.backends.triton.matmul.orders import NIBBLES, ORDERS
from ringlet.quant import Packed, Planes, WeightType
from ringlet.quant.bits import pack, unpack
from ringlet.weights import Matrix

SLICE_WEIGHTS = 1 << 25  # weights repacked at a time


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


def make_resident(
    store: Store, matrix: Matrix, advance: Callable[[int], None] = lambda nbytes: None
) -> Resident:
    """Copy the file's bytes to the device, once, and repack them there a slice at a time."""

    def load() -> Resident:
        if matrix.type.grid:  # Upload the codebook now, because its first use may be in a graph capture.
            grid_table(matrix.type, NIBBLES, store.place)
        planes: list[Any] = []
        row, step = 0, max(SLICE_WEIGHTS // matrix.width, 1)
        for blocks in (part for piece in matrix.pieces for part in as_tensor(piece.blocks).split(step)):
            # Pinning reads the file's pages on all cores, and the host need not wait for the transfer.
            source = blocks.pin_memory() if blocks.is_cpu and store.place.type == "cuda" else blocks
            ordered = repack(Packed(matrix.type, source.to(store.place, non_blocking=source.is_cpu)))
            planes = planes or [p if p is None else p.new_empty((matrix.rows, *p.shape[1:])) for p in ordered]
            for out, plane in zip(planes, ordered, strict=True):
                if plane is not None:
                    out[row : row + len(blocks)] = plane
            row += len(blocks)
            advance(blocks.nbytes)
        return Resident(*planes)

    return store.keep(matrix, load)

"""The one layout in which a CPU holds a weight matrix. Sixteen rows form a *tile*, and are the last axis of
every plane: a vector's lanes are rows, so no sum ever crosses lanes."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from ringlet.backends.cpu.matmul.orders import ORDERS
from ringlet.quant import Packed, Planes, WeightType
from ringlet.quant.arrays import Array, bitcast, flatten, unflatten
from ringlet.quant.bits import pack, unpack

TILE = 16


class Tiled(NamedTuple):
    codes: Array  # int32 [tiles, words, 16], as `orders.py` has them; for a float type, the weights
    blocks: Array  # [tiles, blocks, 16] scales; with mins, each follows its scale
    groups: Array  # group scales and mins, laid out as `blocks`; two to a byte if they have 4 bits


def _interleave(*planes: Array | None) -> Array:
    present = [plane for plane in planes if plane is not None]
    return flatten(np.stack(present, -1)) if len(present) > 1 else present[0]


def order_rows(packed: Packed) -> Tiled:
    """Return the planes as `[rows, elements]`, before they are cut into tiles."""
    kind, blocks = packed.type, packed.blocks
    scales, groups = np.empty((len(blocks), 0), np.float16), np.empty((len(blocks), 0), np.uint8)
    if kind.dtype is not None:
        return Tiled(bitcast(blocks, kind.dtype), scales, groups)
    planes = kind.split(blocks)
    if kind.group_bits:
        groups = pack(_interleave(planes.group_scales, planes.group_mins).view(np.uint8), kind.group_bits)
    codes = flatten(ORDERS[kind.coding].pack(planes, kind))
    return Tiled(codes, _interleave(planes.scales, planes.mins), groups)


def repack(packed: Packed) -> Tiled:
    """Define the layout, in NumPy. `loading.py` gives the same, faster."""
    whole = Packed(packed.type, np.pad(packed.blocks, ((0, -packed.rows % TILE), (0, 0))))
    return Tiled(*(x.reshape(len(x) // TILE, TILE, x.shape[1]).mT for x in order_rows(whole)))


@cache
def placeholder(kind: WeightType) -> Tiled:
    """Return the planes of one tile, one block wide, which show each plane's dtype and size."""
    return repack(Packed(kind, np.zeros((TILE, kind.block_bytes), np.uint8)))


def restore_rows(planes: Sequence[Array], kind: WeightType, width: int, rows: slice) -> Packed:
    tiles, within = slice(rows.start // TILE, -(-rows.stop // TILE)), rows.start % TILE
    turned = (plane[tiles].mT.copy() for plane in planes)
    codes, blocks, groups = (
        x.reshape(len(x) * TILE, x.shape[2])[within:][: rows.stop - rows.start] for x in turned
    )
    if kind.dtype is not None:
        return Packed(kind, codes.view(np.uint8))

    def apart(plane: Array, *names: str) -> dict[str, Array]:
        return dict(zip(names, np.moveaxis(unflatten(plane, -1, 1 + kind.has_min), -1, 0), strict=False))

    order = ORDERS[kind.coding]
    split = order.unpack(unflatten(codes, -1, order.period(kind)[1]), kind) | apart(blocks, "scales", "mins")
    if kind.group_bits:
        split |= apart(unpack(groups, kind.group_bits), "group_scales", "group_mins")
    return Packed(kind, kind.join(Planes(**split)))

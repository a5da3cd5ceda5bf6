"""The one layout in which a CPU holds a weight matrix. Sixteen rows form a *tile*, and are the last axis of
every plane: a vector's lanes are rows, so no sum ever crosses lanes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ringlet.backends.common.context import Store, as_tensor, torch_dtype
from ringlet.backends.cpu.matmul.orders import ORDERS
from ringlet.quant import Packed, Planes, WeightType
from ringlet.quant.bits import pack, unpack
from ringlet.weights import Matrix

TILE = 16
SLICE_WEIGHTS = 1 << 20  # weights repacked at a time, few enough to stay in the cache


class Tiled(NamedTuple):
    codes: Tensor  # int32 [tiles, words, 16], as `orders.py` has them; for a float type, the weights
    blocks: Tensor  # [tiles, blocks, 16] scales; with mins, each follows its scale
    groups: Tensor  # group scales and mins, laid out as `blocks`; two to a byte if they have 4 bits


def _interleave(*planes: Tensor | None) -> Tensor:
    present = [plane for plane in planes if plane is not None]
    return torch.stack(present, -1).flatten(1) if len(present) > 1 else present[0]


def _to_tiles(plane: Tensor) -> Tensor:
    return torch.unflatten(plane, 0, (-1, TILE)).mT


def repack(packed: Packed) -> Tiled:
    kind, blocks = packed.type, pad(packed.blocks, (0, 0, 0, -packed.rows % TILE))
    scales = blocks.new_empty((len(blocks), 0), dtype=torch.float16)
    groups = blocks.new_empty((len(blocks), 0), dtype=torch.uint8)
    if kind.dtype is not None:
        return Tiled(*map(_to_tiles, (blocks.view(torch_dtype(kind.dtype)), scales, groups)))
    planes = kind.split(blocks)
    if kind.group_bits:
        groups = pack(_interleave(planes.group_scales, planes.group_mins).view(torch.uint8), kind.group_bits)
    codes = ORDERS[kind.coding].pack(planes, kind).flatten(1)
    return Tiled(*map(_to_tiles, (codes, _interleave(planes.scales, planes.mins), groups)))


def restore_rows(planes: Sequence[Any], kind: WeightType, width: int, rows: slice) -> Packed:
    tiles, within = slice(rows.start // TILE, -(-rows.stop // TILE)), rows.start % TILE
    turned = (plane[tiles].mT.clone(memory_format=torch.contiguous_format) for plane in planes)
    codes, blocks, groups = (plane.flatten(0, 1)[within:][: rows.stop - rows.start] for plane in turned)
    if kind.dtype is not None:
        return Packed(kind, codes.view(torch.uint8))

    def apart(plane: Tensor, *names: str) -> dict[str, Tensor]:
        return dict(zip(names, torch.unflatten(plane, 1, (-1, 1 + kind.has_min)).unbind(-1), strict=False))

    order = ORDERS[kind.coding]
    by_period = codes.unflatten(1, (-1, order.period(kind)[1]))
    split = order.unpack(by_period, kind) | apart(blocks, "scales", "mins")
    if kind.group_bits:
        split |= apart(unpack(groups, kind.group_bits), "group_scales", "group_mins")
    return Packed(kind, kind.join(Planes(**split)))


def _allocate(tiles: int, like: Tensor) -> Tensor:
    """Allocate through NumPy, which asks Linux for huge pages. Those spare the prefetcher page walks."""
    nbytes = tiles * like[0].nbytes
    memory = torch.from_numpy(np.empty(nbytes + 64, np.uint8))
    return memory[-memory.data_ptr() % 64 :][:nbytes].view(like.dtype).view(tiles, *like.shape[1:])


def make_resident(
    store: Store, matrix: Matrix, advance: Callable[[int], None] = lambda nbytes: None
) -> Tiled:
    def load() -> Tiled:
        planes: list[Any] = []
        tiles, step = -(-matrix.rows // TILE), max(SLICE_WEIGHTS // matrix.width // TILE, 1)
        for first in range(0, tiles, step):
            some = matrix.cut(first * TILE, (first + step) * TILE)
            joined = torch.cat([as_tensor(piece.blocks) for piece in some.pieces])
            ordered = repack(Packed(matrix.type, joined))
            planes = planes or [_allocate(tiles, plane) for plane in ordered]
            for out, plane in zip(planes, ordered, strict=True):
                out[first : first + step] = plane
            advance(some.nbytes)
        return Tiled(*planes)

    return store.keep(matrix, load)

"""The one order in which a CPU holds a weight matrix. Sixteen rows form a *tile*, and are the last axis of
every plane: a vector's lanes are rows, so no sum ever crosses lanes.

A *group* of 32 weights takes a word for each bit of its codes. A code's bits fall into fields of 8, 4, 2 and
1, the widest lowest. A field's words hold the group's eight quads in turn, each shifted past the one before.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ringlet.ops.matrix import Matrix
from ringlet.ops.op import Store
from ringlet.quant import Packed, Planes, WeightType

TILE = 16
SLICE_WEIGHTS = 1 << 20  # repacked at a time, in the cache


class Tiled(NamedTuple):
    codes: Tensor  # int32 [tiles, groups * bits, 16]; for a float type, the weights [tiles, width, 16]
    blocks: Tensor  # fp16 [tiles, blocks, 16] scales; with mins, each follows its scale
    groups: Tensor  # int8 likewise, for a type with two levels of scales


def _tiles(*planes: Tensor | None) -> Tensor:
    """Interleaves the planes that exist, and turns them by tiles. Nothing is copied unless there are two."""
    present = [plane for plane in planes if plane is not None]
    joined = torch.stack(present, -1).flatten(1) if len(present) > 1 else present[0]
    return torch.unflatten(joined, 0, (-1, TILE)).mT


def _pack_fields(codes: Tensor, bits: int) -> Tensor:
    quads, words = codes.view(torch.int32).view(len(codes), -1, 8), []
    for width in (width for width in (8, 4, 2, 1) if bits & width):
        fields = quads if width == bits else quads & (2**width - 1) * 0x01010101
        first, *later = fields.unflatten(-1, (width, -1)).unbind(-1)
        words.append(sum((field << i * width for i, field in enumerate(later, 1)), first))
        quads = quads if width == bits else quads >> width
    return torch.cat(words, -1).flatten(1)


def repack(packed: Packed) -> Tiled:
    kind, blocks = packed.type, pad(packed.blocks, (0, 0, 0, -packed.rows % TILE))
    scales, groups = (
        blocks.new_empty((len(blocks), 0), dtype=dtype) for dtype in (torch.float16, torch.int8)
    )
    if kind.dtype is not None:
        return Tiled(_tiles(blocks.view(kind.dtype)), _tiles(scales), _tiles(groups))
    planes = kind.split(blocks)
    return Tiled(
        _tiles(_pack_fields(planes.codes, kind.bits)),
        _tiles(planes.scales, planes.mins),
        _tiles(planes.group_scales, planes.group_mins) if kind.two_level else _tiles(groups),
    )


def _unpack_fields(words: Tensor, bits: int) -> Tensor:
    quads, below = words.new_zeros((len(words), words.shape[1] // bits, 8)), 0
    for width in (width for width in (8, 4, 2, 1) if bits & width):
        packed = words.unflatten(1, (-1, bits))[..., below : below + width]
        fields = torch.stack([packed >> shift for shift in range(0, 8, width)], -1).flatten(-2)
        quads |= (fields if width == 8 else fields & (2**width - 1) * 0x01010101) << below
        below += width
    return quads.flatten(1).view(torch.uint8)


def restore_rows(planes: Sequence[Any], kind: WeightType, width: int, rows: slice) -> Packed:
    tiles, within = slice(rows.start // TILE, -(-rows.stop // TILE)), rows.start % TILE
    turned = (plane[tiles].mT.clone(memory_format=torch.contiguous_format) for plane in planes)
    codes, blocks, groups = (plane.flatten(0, 1)[within:][: rows.stop - rows.start] for plane in turned)
    if kind.dtype is not None:
        return Packed(kind, codes.view(torch.uint8))

    def apart(plane: Tensor, present: bool) -> list[Any]:
        sides = torch.unflatten(plane, 1, (-1, 1 + kind.has_min)).unbind(-1) if present else ()
        return [*sides, None, None][:2]

    split = Planes(_unpack_fields(codes, kind.bits), *apart(blocks, True), *apart(groups, kind.two_level))
    return Packed(kind, kind.join(split))


def _allocate(tiles: int, like: Tensor) -> Tensor:
    """Through NumPy, which asks Linux for huge pages. They spare the prefetcher a walk of the page table."""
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
            ordered = repack(Packed(matrix.type, torch.cat([piece.blocks for piece in some.pieces])))
            planes = planes or [_allocate(tiles, plane) for plane in ordered]
            for out, plane in zip(planes, ordered, strict=True):
                out[first : first + step] = plane
            advance(some.nbytes)
        return Tiled(*planes)

    return store.keep(matrix, load)

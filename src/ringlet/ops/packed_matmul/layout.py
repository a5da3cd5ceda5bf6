"""The one order in which a GPU holds a weight matrix, for every token count. Each step has an inverse.

A row is cut into *units* of 64 weights, and a unit into four *runs* of 16. A *part* is 16 bytes of a
unit, and holds one bit field for each of its runs: 8-bit codes take four parts, 4-bit codes two,
2-bit codes one, and 6-bit codes two for their low bits and one for the rest.

Within a run, word `lane` of a part holds weights `2 * lane + (0, 1, 8, 9)`: those that this lane feeds
to a matrix core. The int8 activations are stored in the same order, so the word also feeds `dp4a`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringlet.ops.matrix import Matrix
from ringlet.ops.op import Store
from ringlet.quant import Packed, Planes, WeightType

UNIT, RUN = 64, 16
FIELDS = {2: (2,), 4: (4,), 6: (4, 2), 8: (8,)}  # a code's bit fields, lowest first
SLICE_WEIGHTS = 1 << 25  # repacked at a time


class Resident(NamedTuple):
    codes: Tensor  # int32 [rows, parts, units, 4 lanes]; for a float type, the matrix itself
    blocks: Tensor | None  # fp16 [rows, blocks] scales; [rows, blocks, 2] with mins
    groups: Tensor | None  # int8 [rows, units, 4]: four scales, or two scales and two mins


def count_units(width: int) -> int:
    return -(-width // UNIT)


def repack(packed: Packed) -> Resident:
    kind = packed.type
    if kind.dtype is not None:
        return Resident(packed.blocks.view(kind.dtype), None, None)
    planes, units = kind.split(packed.blocks), count_units(packed.width)
    spare = units * UNIT - packed.width
    codes = pad(planes.codes, (0, spare)).view(-1, units, 4, 2, 4, 2)  # row, unit, run, pair, lane, element
    codes = codes.permute(0, 2, 1, 4, 3, 5).reshape(-1, 4, units, RUN)
    parts = []
    for bits in FIELDS[kind.bits]:
        fields = (codes & (1 << bits) - 1).unflatten(1, (-1, 8 // bits)).unbind(2)
        parts.append(sum((field << i * bits for i, field in enumerate(fields[1:], 1)), fields[0]))
        codes = codes >> bits
    blocks = pad(planes.scales, (0, spare // kind.block))
    if planes.mins is not None:
        blocks = torch.stack([blocks, planes.mins], -1)
    integers = [
        p.reshape(packed.rows, units, -1) for p in (planes.group_scales, planes.group_mins) if p is not None
    ]
    groups = torch.cat(integers, -1) if integers else None
    return Resident(torch.cat(parts, 1).view(torch.int32), blocks, groups)


def restore(resident: Resident, kind: WeightType, width: int) -> Packed:
    if resident.blocks is None:
        return Packed(kind, resident.codes.view(torch.uint8))
    rows, _, units, _ = resident.codes.shape
    widths = FIELDS[kind.bits]
    codes, shift = resident.codes.new_zeros((rows, 4, units, RUN), dtype=torch.uint8), 0
    for bits, parts in zip(
        widths, resident.codes.view(torch.uint8).split([b // 2 for b in widths], 1), strict=True
    ):
        fields = torch.stack([parts >> i & (1 << bits) - 1 for i in range(0, 8, bits)], 2)
        codes, shift = codes | fields.flatten(1, 2) << shift, shift + bits
    codes = codes.view(rows, 4, units, 4, 2, 2).permute(0, 2, 1, 4, 3, 5).reshape(rows, -1)
    scales, mins = resident.blocks.unbind(-1) if kind.has_min else (resident.blocks, None)
    groups: list[Tensor | None] = [None, None]
    if resident.groups is not None:
        groups[: 1 + kind.has_min] = [g.flatten(1) for g in resident.groups.chunk(1 + kind.has_min, -1)]
    return Packed(kind, kind.join(Planes(codes[:, :width], scales[:, : width // kind.block], mins, *groups)))


def restore_rows(planes: Sequence[Any], kind: WeightType, width: int, rows: slice) -> Packed:
    return restore(Resident._make(plane if plane is None else plane[rows] for plane in planes), kind, width)


def make_resident(
    store: Store, matrix: Matrix, advance: Callable[[int], None] = lambda nbytes: None
) -> Resident:
    """Copies the file's bytes to the device, once, and orders them there a slice at a time."""

    def load() -> Resident:
        planes: list[Any] = []
        row, step = 0, max(SLICE_WEIGHTS // matrix.width, 1)
        for blocks in (part for piece in matrix.pieces for part in piece.blocks.split(step)):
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

"""How kernels read the order of `layout.py`: `weight = (code - ZERO) * scale + bias` in each run."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ringlet.ops.intrinsics import load_weight
from ringlet.ops.matrix import Matrix
from ringlet.ops.op import Context
from ringlet.ops.packed_matmul import layout


class Weights(NamedTuple):
    """A resident matrix as a kernel's argument."""

    codes: Any
    blocks: Any  # fp16 bits: an int32 holds a scale and a min, or the scales of a unit's two blocks
    groups: Any
    rows: Any
    WIDTH: tl.constexpr
    UNITS: tl.constexpr
    BITS: tl.constexpr  # 0 for a float type
    ZERO: tl.constexpr
    BLOCK: tl.constexpr
    HAS_MIN: tl.constexpr


def bind_weights(context: Context, matrix: Matrix) -> Weights:
    codes, blocks, groups = layout.make_resident(context.store, matrix)
    kind, units = matrix.type, layout.count_units(matrix.width)
    facts = (0, 0, 0, False)
    if blocks is not None:
        facts = kind.bits, kind.zero, kind.block, kind.has_min
        blocks = blocks.view(torch.int32 if kind.has_min or kind.block < layout.UNIT else torch.int16)
    groups = groups if groups is None else groups.view(torch.int32)
    return Weights(codes, blocks, groups, matrix.rows, *map(tl.constexpr, (matrix.width, units, *facts)))


@triton.jit
def load_parts(w: Weights, row: tl.tensor, unit: tl.tensor) -> tl.tuple:
    """`row` and `unit` broadcast to two axes. Each part adds a third, its four lanes."""
    PARTS: tl.constexpr = w.BITS // 2
    first = (row.to(tl.int64) * (PARTS * w.UNITS) + unit)[:, :, None] * 4 + tl.arange(0, 4)[None, None, :]
    parts: tl.tuple = ()
    for part in tl.static_range(PARTS):
        parts += (tl.load(w.codes + first + part * w.UNITS * 4),)
    return parts


@triton.jit
def _load_side(pointer: tl.tensor, BY_ASSEMBLY: tl.constexpr) -> tl.tensor:
    if BY_ASSEMBLY:
        return load_weight(pointer)
    else:
        return tl.load(pointer).to(tl.int32)


@triton.jit
def load_sides(w: Weights, row: tl.tensor, unit: tl.tensor, BY_ASSEMBLY: tl.constexpr) -> tl.tuple:
    """The words from which `scale_of` takes a unit's scales."""
    SHARING: tl.constexpr = (w.BLOCK + 63) // 64  # units in a block
    sides: tl.tuple = (_load_side(w.blocks + row * (w.UNITS // SHARING) + unit // SHARING, BY_ASSEMBLY),)
    if w.groups is not None:
        sides += (_load_side(w.groups + row * w.UNITS + unit, BY_ASSEMBLY),)
    return sides


@triton.constexpr_function
def place_of(bits: int, run: int) -> int:
    """The lowest bit of a run's codes in the bytes that `codes_in_place` gives."""
    return 0 if bits == 6 else run * bits % 8


@triton.jit
def codes_in_place(w: Weights, parts: tl.tuple, RUN: tl.constexpr) -> tl.tensor:
    """A run's codes in unsigned bytes, four to a lane's word."""
    if w.BITS == 6:
        return parts[RUN // 2] >> RUN % 2 * 4 & 0x0F0F0F0F | (parts[2] >> RUN * 2 & 0x03030303) << 4
    else:
        MASK: tl.constexpr = (2**w.BITS - 1) * 2 ** place_of(w.BITS, RUN) * 0x01010101
        return parts[RUN * w.BITS // 8] & MASK - MASK // 2**31 * 2**32  # as a signed word


@triton.jit
def codes_of(w: Weights, parts: tl.tuple, RUN: tl.constexpr) -> tl.tensor:
    """Likewise, from bit 0 of each byte."""
    unsigned = codes_in_place(w, parts, RUN).to(tl.uint32, bitcast=True)
    return (unsigned >> place_of(w.BITS, RUN)).to(tl.int32, bitcast=True)


@triton.jit
def _half(word: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    return (word >> 16 * INDEX).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _byte(word: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    return ((word << 24 - 8 * INDEX) >> 24).to(tl.float32)


@triton.constexpr_function
def runs_per_scale(has_groups: bool, has_min: bool) -> int:
    """Activations have a scale for every two runs, so no more than two can be summed as integers."""
    return 1 if has_groups and not has_min else 2


@triton.jit
def scale_of(w: Weights, sides: tl.tuple, RUN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A run's scale and bias."""
    bias = tl.zeros(sides[0].shape, tl.float32)
    if w.groups is None:
        scale = _half(sides[0], RUN * 16 // w.BLOCK)
    elif w.HAS_MIN:
        scale = _half(sides[0], 0) * _byte(sides[1], RUN // 2)
        bias = -_half(sides[0], 1) * _byte(sides[1], 2 + RUN // 2)
    else:
        scale = _half(sides[0], 0) * _byte(sides[1], RUN)
    return scale, bias

"""How kernels read the order of `layout.py`: `weight = (code - ZERO) * scale + bias` in each run."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ringlet.ops.matrix import Matrix
from ringlet.ops.op import Context
from ringlet.ops.packed_matmul.decoders import (
    grid_run,
    levels_run,
    linear_run,
    load_whole_parts,
    load_word,
    load_words,
    place_of,
    trits_run,
)
from ringlet.ops.packed_matmul.grid_words import count_words, grid_table
from ringlet.ops.packed_matmul.layout import make_resident
from ringlet.ops.packed_matmul.orders import NIBBLES, UNIT, count_units
from ringlet.quant import Coding, ScaleFormat, WeightType

LEVELS, TRITS, GRID = (tl.constexpr(coding.value) for coding in (Coding.LEVELS, Coding.TRITS, Coding.GRID))
E8M0, E4M3 = (tl.constexpr(kind.value) for kind in (ScaleFormat.E8M0, ScaleFormat.E4M3))
WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int32}  # by the bytes that a unit reads


class Weights(NamedTuple):
    """A resident matrix as a kernel's argument."""

    codes: Any
    blocks: Any  # as words, each of which holds all or half of a unit's scales and mins
    groups: Any  # likewise
    grid: Any
    rows: Any
    WIDTH: tl.constexpr
    UNITS: tl.constexpr
    ROW_WORDS: tl.constexpr
    CODING: tl.constexpr
    BITS: tl.constexpr  # 0 for a float type, and 8 where codes decode to bytes
    ZERO: tl.constexpr
    LEVELS: tl.constexpr  # plus ZERO, a byte each
    BLOCK: tl.constexpr
    SCALE_FORMAT: tl.constexpr
    GROUP: tl.constexpr
    GROUP_BITS: tl.constexpr
    HAS_MIN: tl.constexpr
    SPAN: tl.constexpr  # from here on, of a grid
    HALF_WORDS: tl.constexpr  # in half a unit
    HIGH_BITS: tl.constexpr  # in an index, above its byte
    SIGN_BIT: tl.constexpr  # in a code; 0 for no signs
    FACTOR: tl.constexpr


def _facts(kind: WeightType) -> tuple[float, ...]:
    bits = kind.bits if kind.coding == Coding.LINEAR else 8
    levels = int.from_bytes([level + kind.offset for level in kind.levels], "little")
    scales = kind.scale_span, kind.scale_format.value, kind.group, kind.group_bits, kind.has_min
    grid = 0, 0, 0, 0, 0.0
    if kind.grid:
        sign_bit = (len(kind.levels).bit_length() - 2) * kind.grid.has_signs
        grid = kind.grid.span, sum(count_words(kind)[:2]), kind.bits - 8, sign_bit, kind.grid_factor
    return kind.coding.value, bits, kind.offset, levels, *scales, *grid


def bind_weights(context: Context, matrix: Matrix) -> Weights:
    (codes, blocks, groups), kind = make_resident(context.store, matrix), matrix.type
    if kind.dtype == torch.float8_e4m3fn:  # a type that Triton knows only on recent cards
        codes = codes.view(torch.uint8)
    if blocks is not None:
        blocks = blocks.view(WORDS[blocks[0, : max(UNIT // kind.scale_span, 1)].nbytes])
    if groups is not None:
        groups = groups.view(WORDS[groups.shape[-1]])
    grid = grid_table(kind, NIBBLES, context.store.place) if kind.grid else None
    constants = matrix.width, count_units(matrix.width), codes.shape[1], *_facts(kind)
    return Weights(codes, blocks, groups, grid, matrix.rows, *map(tl.constexpr, constants))


@triton.jit
def _widen_e4m3(byte: tl.tensor) -> tl.tensor:
    """Its exponent and mantissa, placed in an fp16 number, are 256 times too small."""
    byte = byte.to(tl.int32)
    return _half((byte & 0x80) << 8 | (byte & 0x7F) << 7, 0) * 256.0


@triton.jit
def load_floats(w: Weights, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The weights of a float type, or zero."""
    weights = tl.load(w.codes + offsets, mask, 0)
    if weights.dtype == tl.uint8:
        return _widen_e4m3(weights)
    else:
        return weights


@triton.jit
def load_parts(
    w: Weights, row: tl.tensor, unit: tl.tensor, BY_ASSEMBLY: tl.constexpr, grid: tl.tensor = None
) -> tl.tuple:
    """The words from which `codes_of` takes a unit's codes. `row` and `unit` broadcast to two axes.

    Those of a grid type end with its table, for which `grid` may stand.
    """
    if w.CODING == GRID:
        words = load_words(w, row, unit, 2 * w.HALF_WORDS, 64 // w.SPAN * w.HIGH_BITS, BY_ASSEMBLY)
        return words + (w.grid if grid is None else grid,)  # noqa: RUF005
    elif w.CODING == TRITS:
        return load_words(w, row, unit, 3, 8, BY_ASSEMBLY)
    else:
        return load_whole_parts(w, row, unit, 4 if w.CODING == LEVELS else w.BITS)


@triton.jit
def load_sides(w: Weights, row: tl.tensor, unit: tl.tensor, BY_ASSEMBLY: tl.constexpr) -> tl.tuple:
    """The words from which `scale_of` takes a unit's scales."""
    SHARING: tl.constexpr = (w.BLOCK + 63) // 64  # units in a block
    if w.HAS_MIN and w.BLOCK == 32:
        first = w.blocks + 2 * (row * w.UNITS + unit)
        sides: tl.tuple = (load_word(first, BY_ASSEMBLY), load_word(first + 1, BY_ASSEMBLY))
    else:
        sides = (load_word(w.blocks + row * (w.UNITS // SHARING) + unit // SHARING, BY_ASSEMBLY),)
    if w.groups is not None:
        sides += (load_word(w.groups + row * w.UNITS + unit, BY_ASSEMBLY),)
    return sides


@triton.jit
def codes_in_place(w: Weights, parts: tl.tuple, RUN: tl.constexpr) -> tl.tensor:
    """A run's codes in unsigned bytes, four to a lane's word, from the bit that `place_of` names."""
    if w.CODING == GRID:
        return grid_run(w, parts, RUN)
    elif w.CODING == TRITS:
        return trits_run(parts, RUN)
    elif w.CODING == LEVELS:
        return levels_run(w, parts, RUN)
    else:
        return linear_run(w, parts, RUN)


@triton.jit
def codes_of(w: Weights, parts: tl.tuple, RUN: tl.constexpr) -> tl.tensor:
    """Likewise, from bit 0 of each byte."""
    unsigned = codes_in_place(w, parts, RUN).to(tl.uint32, bitcast=True)
    return (unsigned >> place_of(w.BITS, RUN)).to(tl.int32, bitcast=True)


@triton.jit
def _half(word: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    return (word >> 16 * INDEX).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _block_scale(w: Weights, word: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    if w.SCALE_FORMAT == E8M0:
        return (tl.maximum((word >> 8 * INDEX & 0xFF) - 1, 0) << 23).to(tl.float32, bitcast=True)
    elif w.SCALE_FORMAT == E4M3:
        byte = word >> 8 * INDEX & 0x7F
        return tl.where(byte == 0x7F, 0.0, _widen_e4m3(byte) * 0.5)
    else:
        return _half(word, INDEX)


@triton.jit
def _group_scale(w: Weights, word: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    if w.GROUP_BITS == 8:
        return ((word << 24 - 8 * INDEX) >> 24).to(tl.float32)
    elif w.CODING == GRID:
        return (word >> 4 * INDEX & 15).to(tl.float32) * (2 * w.FACTOR) + w.FACTOR
    else:
        return (word >> 4 * INDEX & 15).to(tl.float32)


@triton.jit
def scale_of(w: Weights, sides: tl.tuple, RUN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A run's scale and bias."""
    GROUP: tl.constexpr = RUN * 16 // w.GROUP
    bias = tl.zeros(sides[0].shape, tl.float32)
    if w.groups is not None:
        scale = _half(sides[0], 0) * _group_scale(w, sides[1], GROUP)
        if w.HAS_MIN:
            bias = -_half(sides[0], 1) * _group_scale(w, sides[1], 64 // w.GROUP + GROUP)
    elif w.HAS_MIN:
        scale, bias = _half(sides[GROUP], 0), -_half(sides[GROUP], 1)
    else:
        scale = _block_scale(w, sides[0], GROUP)
    return scale, bias

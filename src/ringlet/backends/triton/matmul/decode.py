"""Reads weights in the layout of `layout.py`. In each run, `weight = (code - ZERO) * scale + bias`."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ringlet.backends.common.context import Context
from ringlet.backends.common.grid_words import count_words, grid_table
from ringlet.backends.triton.core.operands import UNIT, count_units
from ringlet.backends.triton.matmul.decoders import (
    grid_run,
    levels_run,
    linear_run,
    load_whole_parts,
    load_word,
    load_words,
    place_of,
    trits_run,
)
from ringlet.backends.triton.matmul.loading import make_resident
from ringlet.backends.triton.matmul.orders import NIBBLES
from ringlet.quant import TYPES, Coding, DType, ScaleFormat, WeightType
from ringlet.weights import Matrix

LEVELS, TRITS, GRID = (tl.constexpr(coding.value) for coding in (Coding.LEVELS, Coding.TRITS, Coding.GRID))
E8M0, E4M3 = (tl.constexpr(kind.value) for kind in (ScaleFormat.E8M0, ScaleFormat.E4M3))
WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int32}  # by the bytes that a unit reads


class Weights(NamedTuple):
    """A resident matrix as a kernel's argument."""

    codes: Any
    blocks: Any  # block scales and mins, as words that each hold all or half of a unit's
    groups: Any  # group scales and mins, as one word per unit
    grid: Any
    rows: Any
    WIDTH: tl.constexpr
    UNITS: tl.constexpr
    ROW_WORDS: tl.constexpr
    CODING: tl.constexpr
    BITS: tl.constexpr  # 0 for a float type, and 8 where codes decode to bytes
    ZERO: tl.constexpr
    LEVELS: tl.constexpr  # each level plus ZERO, packed a byte each
    BLOCK: tl.constexpr
    SCALE_FORMAT: tl.constexpr
    GROUP: tl.constexpr
    GROUP_BITS: tl.constexpr
    HAS_MIN: tl.constexpr
    SPAN: tl.constexpr  # weights in a grid entry; this and the later fields are for grid types
    HALF_WORDS: tl.constexpr  # words in half a unit
    HIGH_BITS: tl.constexpr  # bits of a grid index above its low byte
    SIGN_BIT: tl.constexpr  # the sign's bit in a code; 0 for no signs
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
    if kind.dtype == DType.F8_E4M3:  # Triton knows this type only on recent cards.
        codes = codes.view(torch.uint8)
    if blocks is not None:
        blocks = blocks.view(WORDS[blocks[0, : max(UNIT // kind.scale_span, 1)].nbytes])
    if groups is not None:
        groups = groups.view(WORDS[groups.shape[-1]])
    grid = grid_table(kind, NIBBLES, context.store.place) if kind.grid else None
    constants = matrix.width, count_units(matrix.width), codes.shape[1], *_facts(kind)
    return Weights(codes, blocks, groups, grid, matrix.rows, *map(tl.constexpr, constants))


def bind_halves(x: Tensor) -> Weights:
    """Present contiguous fp16 rows as a matrix of the type F16."""
    rows, width = x.shape
    constants = width, count_units(width), width, *_facts(TYPES["F16"])
    return Weights(x, None, None, None, rows, *map(tl.constexpr, constants))


@triton.jit
def _widen_e4m3(byte: tl.tensor) -> tl.tensor:
    """Widen fp8 bytes to fp32. Their bits, placed in an fp16 number, read 256 times too small."""
    byte = byte.to(tl.int32)
    return _half((byte & 0x80) << 8 | (byte & 0x7F) << 7, 0) * 256.0


@triton.jit
def load_floats(w: Weights, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load weights of a float type, or zero where `mask` is false."""
    weights = tl.load(w.codes + offsets, mask, 0)
    if weights.dtype == tl.uint8:
        return _widen_e4m3(weights)
    else:
        return weights


@triton.jit
def load_parts(
    w: Weights, row: tl.tensor, unit: tl.tensor, BY_ASSEMBLY: tl.constexpr, grid: tl.tensor = None
) -> tl.tuple:
    """Load the words from which `codes_of` takes a unit's codes. `row` and `unit` broadcast to two axes.

    For a grid type the tuple ends with its codebook, for which `grid` may stand.
    """
    if w.CODING == GRID:
        words = load_words(w, row, unit, 2 * w.HALF_WORDS, 64 // w.SPAN * w.HIGH_BITS, BY_ASSEMBLY)
        return words + (w.grid if grid is None else grid,)  # noqa: RUF005
    elif w.CODING == TRITS:
        return load_words(w, row, unit, 3, 8, BY_ASSEMBLY)
    else:
        return load_whole_parts(w, row, unit, 4 if w.CODING == LEVELS else w.BITS, BY_ASSEMBLY)


@triton.jit
def load_sides(w: Weights, row: tl.tensor, unit: tl.tensor, BY_ASSEMBLY: tl.constexpr) -> tl.tuple:
    """Load the words from which `scale_of` takes a unit's scales and mins."""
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
    """Return a run's codes as unsigned bytes, four to a lane's word, shifted left by `place_of` bits."""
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
    """Return a run's codes as unsigned bytes, four to a lane's word, each starting at bit 0."""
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
    """Return a run's scale and bias, in fp32."""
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

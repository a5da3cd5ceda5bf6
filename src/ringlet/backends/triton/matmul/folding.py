"""Turns 2-bit weights into int8, for the 8-bit matrix cores.

A group's scale is folded into its weights as a 7-bit share of the row's largest weight, so a row needs only
one integer sum. One `prmt` then looks up four weights. Work goes in *slices* of 256 columns, a unit to each
of the four lanes that share a row of the matrix core's operand, so that no weight moves between threads.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ringlet.backends.common.context import Store
from ringlet.backends.triton.core.intrinsics import pick_bytes
from ringlet.backends.triton.matmul.loading import make_resident
from ringlet.weights import Matrix

# Adding this to a small float leaves its rounded value in the lowest byte, and 0 in the third.
ROUNDER = tl.constexpr(float(2**23 + 2**15))
GAIN_COLUMNS = 256


@triton.jit(do_not_specialize=["words", "blocks"])
def measure_gains(
    Codes: tl.tensor, Scales: tl.tensor, Gains: tl.tensor, words: int, blocks: int, COLUMNS: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    threes, peaks = tl.zeros([COLUMNS], tl.int32), tl.full([COLUMNS], 1e-20, tl.float32)
    for first in range(0, words, COLUMNS):  # A row has fewer blocks than words.
        codes = tl.load(Codes + row * words + first + columns, first + columns < words, 0)
        scales = tl.load(Scales + row * blocks + first + columns, first + columns < blocks, 0)
        threes |= codes & codes >> 1 & 0x55555555
        peaks = tl.maximum(peaks, tl.abs(scales.to(tl.float32)))
    tl.store(Gains + row, tl.div_rn(tl.where(tl.max(threes, 0) > 0, 63.0, 127.0), tl.max(peaks, 0)))


def gains_by_kernel(codes: Tensor, scales: Tensor) -> Tensor:
    """Equal `gains_of`, in one launch and with no memory but the result's."""
    gains = scales.new_empty(len(scales), dtype=torch.float32)
    sizes = codes.shape[1], scales.shape[1], GAIN_COLUMNS
    with torch.cuda.device_of(codes):
        measure_gains[(len(codes),)](codes, scales, gains, *sizes, enable_fp_fusion=True)
    return gains


def gains_of(codes: Tensor, scales: Tensor) -> Tensor:
    """Return the factor that takes each row's largest weight to 127. The code 3 is twice its scale."""
    has_threes = (codes & codes >> 1 & 0x55555555).any(1)
    return torch.where(has_threes, 63, 127) / scales.abs().amax(1).float().clamp(min=1e-20)


def row_gains(store: Store, matrix: Matrix) -> Tensor:
    def make() -> Tensor:
        codes, scales, _ = make_resident(store, matrix)
        assert scales is not None
        return gains_by_kernel(codes, scales) if codes.is_cuda else gains_of(codes, scales)

    return store.keep(("gains", matrix), make)


@triton.jit
def fold(scale: tl.tensor, gain: tl.tensor) -> tl.tensor:
    """Return the int8 values of the four codes as a word's bytes: -s, 0, s and 2s, for `s = scale * gain`."""
    scale = scale.to(tl.float32)
    plus = tl.fma(scale, gain, ROUNDER).to(tl.int32, bitcast=True)
    minus = tl.fma(scale, -gain, ROUNDER).to(tl.int32, bitcast=True)
    return pick_bytes(minus, plus, 0x2420) + plus * (1 << 25)


@triton.jit
def expand(words: tl.tensor, table: tl.tensor, BYTES_OF: tl.constexpr) -> tl.tensor:
    """Look up the codes `[rows, 4 units, words]` in `table`, as int8 in `epilogue.swizzled` order."""
    even, odd = words & 0x33333333, words >> 2 & 0x33333333
    picked = tl.join(
        tl.join(pick_bytes(table, table, even), pick_bytes(table, table, even >> 16)),
        tl.join(pick_bytes(table, table, odd), pick_bytes(table, table, odd >> 16)),
    )  # row, unit, word, pair, odd
    tile = tl.permute(BYTES_OF(picked), [0, 2, 3, 4, 1, 5])
    return tl.reshape(tile, [words.shape[0], 64 * words.shape[2]])

"""The epilogue of the row-wise kernels: signs, Hadamard, then a store as floats or a matmul's int8 operand.

That operand is `[tokens / tile, groups, tile]` records: 32 codes, then in fp32 their scale, the sum of their
values, and the sum of each half. A token's fp32 row has room for more than two tokens' records.
"""

from typing import Any, NamedTuple

import numpy as np

from ringlet.backends.cpu.core.arithmetic import ROUNDER, Rows, copy, hadamard, maximum
from ringlet.backends.cpu.core.context import Context
from ringlet.backends.cpu.core.isa import ISA, LANES
from ringlet.backends.cpu.core.kernel import jit
from ringlet.backends.cpu.core.values import Pointer
from ringlet.backends.cpu.core.vector import largest, load, load_some, reinterpret, store, total, view
from ringlet.graph.ops.epilogue import Epilogue

GROUP = 32
SCALE, SUM, HALF_SUMS, RECORD = 8, 9, 10, 12  # a record's field offsets and size, in words
TASK_ROWS = 8  # A task takes whole token tiles, so that no two threads write one cache line.
NO_SIGNS = np.empty(0, np.int8)


def token_tile(tokens: int) -> int:
    """Return how many tokens a matmul multiplies by each weight that it unpacks."""
    return 1 if tokens == 1 else 4 if tokens <= 4 else ISA.depth


class EpilogueArgs(NamedTuple):
    out: Rows
    tile: int = 0  # the operand's token tile; 0 for a float output
    block: int = 1
    scale: float = 1.0
    signs: Any = NO_SIGNS
    signs_first: bool = False
    signs_last: bool = False


def bind_epilogue(context: Context, epilogue: Epilogue, out: np.ndarray) -> EpilogueArgs:
    tile = token_tile(len(out)) if epilogue.layout.is_packed else 0
    args = EpilogueArgs(Rows.of(out), tile, epilogue.block, epilogue.block**-0.5)
    if (signs := context.store.signs(epilogue.rotation)) is None:
        return args
    return args._replace(signs=signs, signs_first=not epilogue.inverse, signs_last=epilogue.inverse)


@jit
def _flip(x: Pointer, signs: Pointer, width: int) -> None:
    for i in range(0, width, LANES):
        store(x + i, load(x + i) * load_some(signs + i, width - i))


@jit
def _round(x: Pointer, records: Pointer, width: int, tile: int) -> None:
    for group in range(width // GROUP):
        low, high = load(x + group * GROUP), load(x + group * GROUP + LANES)
        most = largest(maximum(maximum(maximum(low, 0.0 - low), maximum(high, 0.0 - high)), 1e-30))
        scale, record = most / 127, records + group * tile * RECORD
        low, high = low * (127 / most) + ROUNDER, high * (127 / most) + ROUNDER
        store(view(record, "int8"), reinterpret(low))
        store(view(record, "int8") + LANES, reinterpret(high))
        low_sum, high_sum = total(low - ROUNDER) * scale, total(high - ROUNDER) * scale
        record[SCALE], record[SUM] = scale, low_sum + high_sum
        record[HALF_SUMS], record[HALF_SUMS + 1] = low_sum, high_sum


@jit
def apply_epilogue(x: Pointer, epilogue: EpilogueArgs, row: int, width: int) -> None:
    """Rotate, round and store the row in the scratch `x`, which this overwrites."""
    if epilogue.signs_first:
        _flip(x, epilogue.signs, width)
    if epilogue.block > 1 or epilogue.scale != 1:
        hadamard(x, width, epilogue.block, epilogue.scale)
    if epilogue.signs_last:
        _flip(x, epilogue.signs, width)
    if epilogue.tile:
        record = row // epilogue.tile * (width // GROUP) * epilogue.tile + row % epilogue.tile
        _round(x, view(epilogue.out.start, "float32") + record * RECORD, width, epilogue.tile)
    else:
        copy(x, epilogue.out.start + row * epilogue.out.stride, width)

"""A row leaves a thread's scratch: signs, Hadamard, and either floats or a matmul's int8 operand.

That operand is `[tokens / tile, groups, tile]` records: 32 codes, then in fp32 their scale, the sum of their
values, and that of each half. A token's fp32 row has room for more than two tokens' records.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringlet.ops.cpu.arithmetic import ROUNDER, Rows, copy, hadamard, maximum
from ringlet.ops.cpu.forms import FORM, LANES
from ringlet.ops.cpu.kernel import jit
from ringlet.ops.cpu.values import Pointer
from ringlet.ops.cpu.vector import largest, load, load_some, reinterpret, store, total, view
from ringlet.ops.op import Context
from ringlet.ops.sink import Sink

GROUP = 32
SCALE, SUM, HALF_SUMS, RECORD = 8, 9, 10, 12  # in words
TASK_ROWS = 8  # whole tiles, so that no two threads write one cache line
NO_SIGNS = torch.empty(0, dtype=torch.int8)


def token_tile(tokens: int) -> int:
    """How many tokens a matmul multiplies by each weight that it unpacks."""
    return 1 if tokens == 1 else 4 if tokens <= 4 else FORM.depth


class Drain(NamedTuple):
    out: Rows
    tile: int = 0  # of the operand; 0 for floats
    block: int = 1
    scale: float = 1.0
    signs: Any = NO_SIGNS
    signs_first: bool = False
    signs_last: bool = False


def bind_sink(context: Context, sink: Sink, out: Tensor) -> Drain:
    tile = token_tile(len(out)) if sink.form.is_packed else 0
    drain = Drain(Rows.of(out), tile, sink.block, sink.block**-0.5)
    if not sink.rotation or not (listed := sink.rotation.signs):
        return drain
    signs = context.store.keep(listed, lambda: torch.frombuffer(bytearray(listed), dtype=torch.int8))
    return drain._replace(signs=signs, signs_first=not sink.inverse, signs_last=sink.inverse)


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
def drain(x: Pointer, sink: Drain, row: int, width: int) -> None:
    """It spoils `x`."""
    if sink.signs_first:
        _flip(x, sink.signs, width)
    if sink.block > 1 or sink.scale != 1:
        hadamard(x, width, sink.block, sink.scale)
    if sink.signs_last:
        _flip(x, sink.signs, width)
    if sink.tile:
        record = row // sink.tile * (width // GROUP) * sink.tile + row % sink.tile
        _round(x, view(sink.out.start, "float32") + record * RECORD, width, sink.tile)
    else:
        copy(x, sink.out.start + row * sink.out.stride, width)

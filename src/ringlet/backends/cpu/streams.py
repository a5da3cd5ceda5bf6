"""Hyper-connections. A task takes one row."""

import math

from ringlet.backends.base import Launch
from ringlet.backends.cpu.core import lowers
from ringlet.backends.cpu.core.arithmetic import Rows, dot, sigmoid
from ringlet.backends.cpu.core.context import Arrays, Context
from ringlet.backends.cpu.core.isa import LANES
from ringlet.backends.cpu.core.kernel import inline, jit
from ringlet.backends.cpu.core.launch import CpuLaunch
from ringlet.backends.cpu.core.values import Pointer, Tile
from ringlet.backends.cpu.core.vector import load_some, store_some, zeros
from ringlet.graph.ops.streams import LEAST_MATCH, GateStreams, ReadStreams, WriteStreams


@inline
def _load(x: Rows, row: int, column: int, count: int) -> Tile:
    return load_some(x.start + row * x.stride + column, count)


@jit
def read_streams(
    row: int, scratch: Pointer, gates: Rows, streams: Rows, out: Rows, count: int, width: int, live: Pointer
) -> None:
    for i in range(0, width if row < live[0] else 0, LANES):
        total = zeros(1)
        for own in range(i, count * width, width):
            total += sigmoid(_load(gates, row, own, width - i)) * _load(streams, row, own, width - i)
        store_some(out.start + row * out.stride + i, total, width - i)


@jit
def write_streams(
    row: int, scratch: Pointer, streams: Rows, gates: Rows, output: Rows, out: Rows, count: int, width: int,
    live: Pointer,
) -> None:  # fmt: skip
    for stream in range(count if row < live[0] else 0):
        gate = 2.0 * sigmoid(zeros(1) + gates.start[row * gates.stride + stream])
        for i in range(0, width, LANES):
            total = _load(streams, row, stream * width + i, width - i) + gate * _load(
                output, row, i, width - i
            )
            store_some(out.start + row * out.stride + stream * width + i, total, width - i)


@jit
def gate_streams(
    row: int, scratch: Pointer, keys: Rows, queries: Rows, value: Rows, out: Rows, count: int, width: int,
    live: Pointer,
) -> None:  # fmt: skip
    for first in range(0, count * width if row < live[0] else 0, width):
        key, query = keys.start + row * keys.stride + first, queries.start + row * queries.stride + first
        match = dot(key, query, width) / math.sqrt(width)
        root = math.sqrt(max(abs(match), LEAST_MATCH))
        gate = sigmoid(zeros(1) + (root if match > 0 else -root if match < 0 else match))
        for i in range(0, width, LANES):
            store_some(
                out.start + row * out.stride + first + i, gate * _load(value, row, i, width - i), width - i
            )


KERNELS = {ReadStreams: read_streams, WriteStreams: write_streams, GateStreams: gate_streams}


@lowers(ReadStreams)
@lowers(WriteStreams)
@lowers(GateStreams)
def lower(
    op: ReadStreams | WriteStreams | GateStreams, context: Context, inputs: Arrays, outputs: Arrays
) -> list[Launch]:
    (rows, total), tensors = inputs[0].shape, map(Rows.of, (*inputs, *outputs))
    sizes = op.count, total // op.count, context.batch.live
    return [CpuLaunch(KERNELS[type(op)], rows, context.device, *tensors, *sizes)]

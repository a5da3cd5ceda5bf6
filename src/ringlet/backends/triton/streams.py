"""Hyper-connections."""

import triton
import triton.language as tl

from ringlet.backends.base import Launch
from ringlet.backends.common.context import Context, TensorList
from ringlet.backends.triton.core import lowers
from ringlet.backends.triton.core.intrinsics import pdl_launch_dependents, pdl_wait
from ringlet.backends.triton.core.launch import KernelLaunch
from ringlet.backends.triton.core.strided import Strided, load_row, store_row
from ringlet.graph.ops.streams import LEAST_MATCH, GateStreams, ReadStreams, WriteStreams

COLUMNS = 512  # of each stream, for one program
LEAST = tl.constexpr(LEAST_MATCH)


@triton.jit
def read_streams(
    gates: Strided, streams: Strided, out: Strided, COUNT: tl.constexpr, WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    pdl_launch_dependents()
    pdl_wait()
    total, inside = tl.zeros([COLUMNS], tl.float32), columns < WIDTH
    for stream in tl.static_range(COUNT):
        own = stream * WIDTH + columns
        total += tl.sigmoid(load_row(gates, row, own, inside)) * load_row(streams, row, own, inside)
    store_row(out, row, columns, total, inside)


@triton.jit
def write_streams(
    streams: Strided, gates: Strided, output: Strided, out: Strided, COUNT: tl.constexpr, WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    pdl_launch_dependents()
    pdl_wait()
    inside = columns < WIDTH
    doubled = 2 * load_row(output, row, columns, inside)
    for stream in tl.static_range(COUNT):
        own, gate = stream * WIDTH + columns, tl.sigmoid(load_row(gates, row, stream, True))
        store_row(out, row, own, load_row(streams, row, own, inside) + gate * doubled, inside)


@triton.jit
def gate_streams(keys: Strided, queries: Strided, value: Strided, out: Strided, WIDTH: tl.constexpr) -> None:
    """Gate one stream of one row."""
    row, columns = tl.program_id(0), tl.arange(0, triton.next_power_of_2(WIDTH))
    own, inside = tl.program_id(1) * WIDTH + columns, columns < WIDTH
    pdl_launch_dependents()
    pdl_wait()
    match = tl.sum(load_row(keys, row, own, inside) * load_row(queries, row, own, inside), 0) * WIDTH**-0.5
    root = tl.sqrt(tl.maximum(tl.abs(match), LEAST))
    gate = tl.sigmoid(tl.where(match > 0, root, tl.where(match < 0, -root, match)))
    store_row(out, row, own, gate * load_row(value, row, columns, inside), inside)


@lowers(ReadStreams)
def lower_read(op: ReadStreams, context: Context, inputs: TensorList, outputs: TensorList) -> list[Launch]:
    (rows, width), tensors = outputs[0].shape, map(Strided.of, (*inputs, *outputs))
    grid = rows, triton.cdiv(width, COLUMNS)
    return [KernelLaunch(read_streams, grid, context.device, *tensors, op.count, width, COLUMNS)]


@lowers(WriteStreams)
def lower_write(op: WriteStreams, context: Context, inputs: TensorList, outputs: TensorList) -> list[Launch]:
    (rows, width), tensors = inputs[-1].shape, map(Strided.of, (*inputs, *outputs))
    grid = rows, triton.cdiv(width, COLUMNS)
    return [KernelLaunch(write_streams, grid, context.device, *tensors, op.count, width, COLUMNS)]


@lowers(GateStreams)
def lower_gate(op: GateStreams, context: Context, inputs: TensorList, outputs: TensorList) -> list[Launch]:
    (rows, width), tensors = inputs[-1].shape, map(Strided.of, (*inputs, *outputs))
    return [KernelLaunch(gate_streams, (rows, op.count), context.device, *tensors, width)]

"""Puts a vision encoder's embeddings into the residual stream. A task takes one row."""

from ringlet.backends.base import Launch
from ringlet.backends.cpu.core import lowers
from ringlet.backends.cpu.core.arithmetic import Rows
from ringlet.backends.cpu.core.context import Arrays, Context
from ringlet.backends.cpu.core.isa import LANES
from ringlet.backends.cpu.core.kernel import jit
from ringlet.backends.cpu.core.launch import CpuLaunch
from ringlet.backends.cpu.core.values import Pointer
from ringlet.backends.cpu.core.vector import load_some, store_some
from ringlet.graph.ops.pictures import InsertPictures


@jit
def insert_pictures(
    row: int,
    scratch: Pointer,
    x: Rows,
    embeddings: Rows,
    out: Rows,
    in_picture: Pointer,
    adds: bool,
    width: int,
) -> None:
    for i in range(0, width, LANES):
        some = load_some(x.start + row * x.stride + i, width - i)
        if in_picture[row]:
            seen = load_some(embeddings.start + row * embeddings.stride + i, width - i)
            some = some + seen if adds else seen
        store_some(out.start + row * out.stride + i, some, width - i)


@lowers(InsertPictures)
def lower(op: InsertPictures, context: Context, inputs: Arrays, outputs: Arrays) -> list[Launch]:
    (rows, width), operands = outputs[0].shape, map(Rows.of, (*inputs, *outputs))
    arguments = *operands, context.batch.in_picture, op.adds, width
    return [CpuLaunch(insert_pictures, rows, context.device, *arguments)]

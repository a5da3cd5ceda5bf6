"""Puts a vision encoder's embeddings into the residual stream."""

import triton
import triton.language as tl

from ringlet.backends.base import Launch
from ringlet.backends.common.context import Context, TensorList
from ringlet.backends.triton.core import lowers
from ringlet.backends.triton.core.intrinsics import pdl_launch_dependents, pdl_wait
from ringlet.backends.triton.core.launch import KernelLaunch
from ringlet.backends.triton.core.strided import Strided, load_row, store_row
from ringlet.graph.ops.pictures import InsertPictures

BLOCK = 1024


@triton.jit
def insert_pictures(
    x: Strided, embeddings: Strided, out: Strided, InPicture: tl.tensor,
    ADDS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pdl_launch_dependents()
    in_picture, inside = tl.load(InPicture + row) > 0, columns < WIDTH
    pdl_wait()
    values, seen = load_row(x, row, columns, inside), load_row(embeddings, row, columns, inside & in_picture)
    store_row(out, row, columns, tl.where(in_picture, values + seen if ADDS else seen, values), inside)


@lowers(InsertPictures)
def lower(op: InsertPictures, context: Context, inputs: TensorList, outputs: TensorList) -> list[Launch]:
    (rows, width), operands = outputs[0].shape, map(Strided.of, (*inputs, *outputs))
    arguments = *operands, context.batch.in_picture, op.adds, width, BLOCK
    return [KernelLaunch(insert_pictures, (rows, triton.cdiv(width, BLOCK)), context.device, *arguments)]

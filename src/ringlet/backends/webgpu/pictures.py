"""Puts a vision encoder's embeddings into the residual stream."""

from ringlet.backends.base import Launch
from ringlet.backends.webgpu.core import lowers
from ringlet.backends.webgpu.core.buffer import Param, Vectors
from ringlet.backends.webgpu.core.context import BufferList, Context, ceil_div
from ringlet.graph.ops.pictures import InsertPictures


@lowers(InsertPictures)
def lower(op: InsertPictures, context: Context, inputs: BufferList, outputs: BufferList) -> list[Launch]:
    (x, embeddings), (out,) = inputs, outputs
    launch = context.launch(
        "insert_pictures", [ceil_div(x.width, 512), len(x)], THREADS=128, ADDS=op.adds,
        x=Vectors(x), embeddings=Vectors(embeddings), out=Vectors(out),
        table=context.table, in_picture=Param(context.batch.in_picture.start),
    )  # fmt: skip
    return [launch]

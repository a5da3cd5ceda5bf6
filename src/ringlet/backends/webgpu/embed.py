"""The embedding lookup."""

from ringlet.backends.base import Launch
from ringlet.backends.webgpu.core import lowers
from ringlet.backends.webgpu.core.buffer import Array, Param, Vectors
from ringlet.backends.webgpu.core.context import BufferList, Context, ceil_div
from ringlet.backends.webgpu.matmul.weights import bind_shards
from ringlet.graph.ops.matmul import Embed

THREADS = 64


@lowers(Embed)
def lower(op: Embed, context: Context, inputs: BufferList, outputs: BufferList) -> list[Launch]:
    batch, (out,) = context.batch, outputs
    return [
        context.launch(
            "embed", [ceil_div(out.width, 4 * THREADS), len(out)], THREADS=THREADS, CENTERED=True,
            table=context.table, ids=Param(getattr(batch, op.by).start), latest=Array(batch.latest, "u32"),
            out=Vectors(out), **shard,
        )
        for shard in bind_shards(context, op.table)
    ]  # fmt: skip

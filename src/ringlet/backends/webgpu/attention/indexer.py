"""Binds the indexer of sparse attention."""

from ringlet.backends.base import Launch
from ringlet.backends.webgpu.attention.append import rope_arguments
from ringlet.backends.webgpu.core import lowers
from ringlet.backends.webgpu.core.buffer import Array, Param, Scalars, Vectors
from ringlet.backends.webgpu.core.context import BufferList, Context, power_of_two
from ringlet.graph.ops.indexer import Indexer
from ringlet.graph.ops.state import PAGE

MAX_SCORES = 1 << 23  # in the scratch at a time


@lowers(Indexer)
def lower(op: Indexer, context: Context, inputs: BufferList, outputs: BufferList) -> list[Launch]:
    (q, k), (out,), (cached, pooled), dim = inputs, outputs, context.caches[op.cache], op.rope.dim
    context.require(dim % 4 == 0, "heads that 4 does not divide")
    shared = context.batch_arguments() | {"DIM": dim, "BLOCK": op.block, "pooled": Array(pooled, "vec4f")}
    launches: list[Launch] = [
        context.launch(
            "attention/pool_keys", [len(k)], THREADS=max(power_of_two(dim) // 4, 32), EPS=float(op.norm.eps),
            k=Vectors(k), cached=Array(cached, "vec4f"), **shared,
            **rope_arguments(context, op.rope, GAIN=op.norm.weight),
        )
    ]  # fmt: skip
    blocks = context.batch.max_pages * PAGE // op.block
    step = min(max(MAX_SCORES // blocks, 1), len(q))
    (scores,) = context.store.scratch((step, blocks))
    for first in range(0, len(q), step):
        rows = min(step, len(q) - first)
        launch = context.launch(
            "attention/choose_blocks", [rows], 2 * rows * blocks * q.width, THREADS=256, HEADS=op.heads,
            COUNT=op.count, first_row=Param(first), blocks=Param(blocks), q=Vectors(q),
            scores=Array(scores, "u32"), out=Scalars(out), **shared,
        )  # fmt: skip
        launches.append(launch)
    return launches

"""Sampling."""

from ringlet.backends.base import Launch
from ringlet.backends.base.sampling import SAMPLING_FIELDS
from ringlet.backends.webgpu.core import lowers
from ringlet.backends.webgpu.core.buffer import Array, Scalars
from ringlet.backends.webgpu.core.context import BufferList, Context
from ringlet.graph.ops.sample import Sample


@lowers(Sample)
def lower(op: Sample, context: Context, inputs: BufferList, outputs: BufferList) -> list[Launch]:
    (logits,), sampling = inputs, context.sampling
    (counts,) = context.store.scratch(logits.shape)
    # A dry run has no table.
    table, allowed = (sampling.table, sampling.allowed) if sampling else (counts, counts)
    launch = context.launch(
        "sample", [len(logits)], THREADS=min(512, context.device.max_threads), WIDTH=logits.width,
        FIELDS=SAMPLING_FIELDS, logits=Scalars(logits), counts=Array(counts, "atomic<u32>"),
        settings=Array(table, "u32", read_only=True), allowed=Array(allowed, "u32", read_only=True),
        latest=Array(context.batch.latest, "u32"),
    )  # fmt: skip
    return [launch]

"""Hyper-connections."""

from ringlet.backends.base import Launch
from ringlet.backends.webgpu.core import lowers
from ringlet.backends.webgpu.core.buffer import Scalars
from ringlet.backends.webgpu.core.context import BufferList, Context, ceil_div
from ringlet.graph.ops.streams import LEAST_MATCH, GateStreams, ReadStreams, WriteStreams

THREADS = 256
NAMES = {ReadStreams: "read_streams", WriteStreams: "write_streams", GateStreams: "gate_streams"}


@lowers(ReadStreams)
@lowers(WriteStreams)
@lowers(GateStreams)
def lower(
    op: ReadStreams | WriteStreams | GateStreams, context: Context, inputs: BufferList, outputs: BufferList
) -> list[Launch]:
    (out,), width = outputs, inputs[0].width // op.count
    grid = op.count if isinstance(op, GateStreams) else ceil_div(out.width, THREADS), len(out)
    shape = {"THREADS": THREADS, "COUNT": op.count, "WIDTH": width, "LEAST_MATCH": LEAST_MATCH}
    rows = dict(zip("abc", map(Scalars, inputs), strict=False))
    return [context.launch("streams", grid, NAME=NAMES[type(op)], out=Scalars(out), **rows, **shape)]

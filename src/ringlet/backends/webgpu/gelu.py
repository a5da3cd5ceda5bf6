"""The exact GELU activation."""

from ringlet.backends.base import Launch
from ringlet.backends.webgpu.core import lowers
from ringlet.backends.webgpu.core.buffer import Vectors
from ringlet.backends.webgpu.core.context import BufferList, Context, ceil_div
from ringlet.graph.ops.gelu import Gelu


@lowers(Gelu)
def lower(op: Gelu, context: Context, inputs: BufferList, outputs: BufferList) -> list[Launch]:
    (x,), (out,) = inputs, outputs
    return [
        context.launch("gelu", [ceil_div(x.width, 512), len(x)], THREADS=128, x=Vectors(x), out=Vectors(out))
    ]

"""RMSNorm over rows and over groups of columns, and LayerNorm."""

import numpy as np

from ringlet.backends.base import Launch
from ringlet.backends.webgpu.core import lowers
from ringlet.backends.webgpu.core.buffer import GpuBuffer, Scalars, Vectors
from ringlet.backends.webgpu.core.context import BufferList, Context, power_of_two
from ringlet.backends.webgpu.epilogue import bind_epilogues
from ringlet.graph.ops.layer_norm import LayerNorm
from ringlet.graph.ops.norm import GroupRMSNorm, RMSNorm


@lowers(RMSNorm)
def lower(op: RMSNorm, context: Context, inputs: BufferList, outputs: BufferList) -> list[Launch]:
    normed, sums = outputs[: len(op.epilogues)], outputs[len(op.epilogues) :]
    grid, arguments = bind_epilogues(context, op.epilogues, normed, GAIN=op.gain.weight)
    rows = dict(zip(("a", "b", "total"), map(Vectors, (*inputs, *sums)), strict=False))
    return [context.launch("add_rms_norm", grid, EPS=float(op.gain.eps), **rows, **arguments)]


@lowers(GroupRMSNorm)
def lower_groups(op: GroupRMSNorm, context: Context, inputs: BufferList, outputs: BufferList) -> list[Launch]:
    return [bind_group_norm(context, op.weight, op.eps, *inputs, *outputs)]


@lowers(LayerNorm)
def lower_layer_norm(
    op: LayerNorm, context: Context, inputs: BufferList, outputs: BufferList
) -> list[Launch]:
    return [bind_group_norm(context, op.weight, op.eps, *inputs, *outputs, bias=op.bias)]


def bind_group_norm(
    context: Context, weight: np.ndarray, eps: float, *buffers: GpuBuffer, bias: np.ndarray | None = None
) -> Launch:
    """Normalize one input, or the sum of two, into the last buffer. `weight` repeats along a row."""
    (*inputs, out), width = buffers, weight.shape[-1]
    return context.launch(
        "group_norm", [out.width // width, len(out)], THREADS=min(max(power_of_two(width) // 2, 32), 256),
        WIDTH=width, GAINS=weight.size, EPS=float(eps), out=Scalars(out),
        **dict(zip("ab", map(Scalars, inputs), strict=False)), **context.constants(GAIN=weight, BIAS=bias),
    )  # fmt: skip

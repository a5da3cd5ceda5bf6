"""RMSNorm over groups of columns."""

from ringlet.backends.base import Launch
from ringlet.backends.cpu.core import lowers
from ringlet.backends.cpu.core.arithmetic import Rows, copy, normalize
from ringlet.backends.cpu.core.context import Arrays, Context
from ringlet.backends.cpu.core.kernel import jit
from ringlet.backends.cpu.core.launch import CpuLaunch
from ringlet.backends.cpu.core.values import Pointer
from ringlet.graph.ops.norm import GroupRMSNorm


@jit
def normalize_groups(
    row: int, scratch: Pointer, x: Rows, out: Rows, weight: Pointer, columns: int, eps: float, live: Pointer
) -> None:
    for first in range(0, out.stride if row < live[0] else 0, columns):
        group = out.start + row * out.stride + first
        copy(x.start + row * x.stride + first, group, columns)
        normalize(group, weight + first, columns, eps)


@lowers(GroupRMSNorm)
def lower(op: GroupRMSNorm, context: Context, inputs: Arrays, outputs: Arrays) -> list[Launch]:
    (x,), (out,) = inputs, outputs
    arguments = Rows.of(x), Rows.of(out), context.constant(op.weight), op.weight.shape[1], float(op.eps)
    return [CpuLaunch(normalize_groups, len(x), context.device, *arguments, context.batch.live)]

"""LayerNorm of a row in scratch: subtract the mean, apply RMSNorm, and add the bias."""

from ringlet.backends.base import Launch
from ringlet.backends.cpu.core import lowers
from ringlet.backends.cpu.core.arithmetic import Rows, normalize, padded
from ringlet.backends.cpu.core.context import Arrays, Context
from ringlet.backends.cpu.core.epilogue import TASK_ROWS
from ringlet.backends.cpu.core.isa import LANES
from ringlet.backends.cpu.core.kernel import jit
from ringlet.backends.cpu.core.launch import CpuLaunch
from ringlet.backends.cpu.core.values import Pointer
from ringlet.backends.cpu.core.vector import load, load_some, store, store_some, total, zeros
from ringlet.graph.ops.layer_norm import LayerNorm


@jit
def layer_norm_rows(
    task: int, scratch: Pointer, x: Rows, residual: Rows, adds: bool, out: Rows, weight: Pointer,
    bias: Pointer, eps: float, width: int, live: Pointer,
) -> None:  # fmt: skip
    for row in range(task * TASK_ROWS, min((task + 1) * TASK_ROWS, live[0])):
        sums = zeros(1)
        for i in range(0, width, LANES):
            some = load_some(x.start + row * x.stride + i, width - i)
            if adds:
                some += load_some(residual.start + row * residual.stride + i, width - i)
            store(scratch + i, some)
            sums += some
        mean = total(sums) / width
        for i in range(0, width, LANES):
            store(scratch + i, load(scratch + i) - mean)
        normalize(scratch, weight, width, eps)
        for i in range(0, width, LANES):
            shifted = load(scratch + i) + load_some(bias + i, width - i)
            store_some(out.start + row * out.stride + i, shifted, width - i)


@lowers(LayerNorm)
def lower(op: LayerNorm, context: Context, inputs: Arrays, outputs: Arrays) -> list[Launch]:
    (out,), (rows, width) = outputs, outputs[0].shape
    operands = Rows.of(inputs[0]), Rows.of(inputs[-1]), len(inputs) == 2, Rows.of(out)
    parameters = context.constant(op.weight), context.constant(op.bias), float(op.eps)
    tasks, arguments = -(-rows // TASK_ROWS), (*operands, *parameters, width, context.batch.live)
    return [CpuLaunch(layer_norm_rows, tasks, context.device, *arguments, scratch=padded(width))]

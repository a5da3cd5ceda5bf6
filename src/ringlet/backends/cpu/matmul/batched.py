"""A matmul with a matrix for each head. The dense kernels serve it."""

from ringlet.backends.base import Launch
from ringlet.backends.cpu.core import lowers
from ringlet.backends.cpu.core.context import Arrays, Context, Device
from ringlet.backends.cpu.core.isa import LANES
from ringlet.backends.cpu.matmul.lower import bind
from ringlet.errors import DeviceError
from ringlet.graph.memory import Needs
from ringlet.graph.ops.base import Layout
from ringlet.graph.ops.elementwise import Elementwise
from ringlet.graph.ops.epilogue import Epilogue
from ringlet.graph.ops.matmul import BatchedMatmul


def _needs(op: BatchedMatmul, rows: int, device: Device) -> Needs:
    return Needs(scratch=4 * rows * op.heads * op.matrix.width)


@lowers(BatchedMatmul, needs=_needs)
def lower(op: BatchedMatmul, context: Context, inputs: Arrays, outputs: Arrays) -> list[Launch]:
    if op.height % LANES:
        raise DeviceError(f"The CPU has no matmul by heads of {op.height} rows; choose another model.")
    if op.matrix.type.dtype is not None:
        return [bind(context, op.matrix, inputs[0], outputs[0], op.heads)]
    rounding = Elementwise(epilogue=Epilogue(layout=Layout.PACKED_OPERAND))
    operands = context.store.scratch(inputs[0].shape)
    launches = lowers.of(rounding, context.device).lower(rounding, context, inputs, operands)
    return [*launches, bind(context, op.matrix, operands[0], outputs[0], op.heads)]

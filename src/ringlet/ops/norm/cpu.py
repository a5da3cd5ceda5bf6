"""Add and RMSNorm of a row in scratch, then each of its sinks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ringlet.device import Device
from ringlet.ops.cpu.arithmetic import Rows, copy, normalize, padded, whole_vectors
from ringlet.ops.cpu.forms import LANES
from ringlet.ops.cpu.kernel import CpuLaunch, jit
from ringlet.ops.cpu.values import Pointer
from ringlet.ops.cpu.vector import load_some, store, store_some
from ringlet.ops.norm import Norm
from ringlet.ops.op import Context, Launch
from ringlet.ops.sink.cpu import TASK_ROWS, Drain, bind_sink, drain


@jit
def add_norm_rows(
    task: int, scratch: Pointer, x: Rows, residual: Rows, summed: Rows, adds: bool, weight: Pointer,
    eps: float, sinks: tuple[Drain, ...], width: int, live: Pointer,
) -> None:  # fmt: skip
    spare = scratch + whole_vectors(width)
    for row in range(task * TASK_ROWS, min((task + 1) * TASK_ROWS, live[0])):
        for i in range(0, width, LANES):
            some = load_some(x.start + row * x.stride + i, width - i)
            if adds:
                some += load_some(residual.start + row * residual.stride + i, width - i)
                store_some(summed.start + row * summed.stride + i, some, width - i)
            store(scratch + i, some)
        normalize(scratch, weight, width, eps)
        for sink in sinks:
            copy(scratch, spare, whole_vectors(width))
            drain(spare, sink, row, width)


def _launch(
    device: Device, inputs: Sequence[Tensor], summed: Tensor, weight: Tensor, eps: float,
    sinks: tuple[Drain, ...], live: Tensor,
) -> list[Launch]:  # fmt: skip
    rows, width = summed.shape
    operands = *map(Rows.of, (inputs[0], inputs[-1], summed)), len(inputs) == 2
    arguments = *operands, weight, float(eps), sinks, width, live
    return [CpuLaunch(add_norm_rows, -(-rows // TASK_ROWS), device, *arguments, scratch=2 * padded(width))]


def bind(context: Context, op: Norm, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Launch]:
    sinks = tuple(bind_sink(context, sink, out) for sink, out in zip(op.sinks, outputs, strict=False))
    return _launch(
        context.device, inputs, outputs[-1], op.gain.weight, op.gain.eps, sinks, context.batch.live
    )


def bind_tensors(
    device: Device, inputs: Sequence[Tensor], weight: Tensor, eps: float, normed: Tensor, summed: Tensor
) -> list[Launch]:
    live = normed.new_tensor([len(normed)], dtype=torch.int32)
    return _launch(device, inputs, summed, weight.float(), eps, (Drain(Rows.of(normed)),), live)

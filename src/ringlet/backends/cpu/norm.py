"""The residual add and RMSNorm of a row in scratch, then each of its epilogues."""

from functools import partial

import numpy as np

from ringlet.backends.base import Launch
from ringlet.backends.cpu.core import lowers
from ringlet.backends.cpu.core.arithmetic import Rows, copy, normalize, padded, whole_vectors
from ringlet.backends.cpu.core.context import Arrays, Context, Device
from ringlet.backends.cpu.core.epilogue import TASK_ROWS, EpilogueArgs, apply_epilogue, bind_epilogue
from ringlet.backends.cpu.core.isa import LANES
from ringlet.backends.cpu.core.kernel import jit
from ringlet.backends.cpu.core.launch import CpuLaunch
from ringlet.backends.cpu.core.values import Pointer
from ringlet.backends.cpu.core.vector import load_some, store, store_some
from ringlet.graph.memory import Needs
from ringlet.graph.ops.norm import RMSNorm


@jit
def add_norm_rows(
    task: int, scratch: Pointer, x: Rows, residual: Rows, summed: Rows, adds: bool, weight: Pointer,
    eps: float, epilogues: tuple[EpilogueArgs, ...], width: int, live: Pointer,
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
        for epilogue in epilogues:
            copy(scratch, spare, whole_vectors(width))
            apply_epilogue(spare, epilogue, row, width)


def _launch(
    device: Device, inputs: Arrays, summed: np.ndarray, weight: np.ndarray, eps: float,
    epilogues: tuple[EpilogueArgs, ...], live: np.ndarray,
) -> list[Launch]:  # fmt: skip
    rows, width = summed.shape
    operands = *map(Rows.of, (inputs[0], inputs[-1], summed)), len(inputs) == 2
    arguments = *operands, weight, float(eps), epilogues, width, live
    return [CpuLaunch(add_norm_rows, -(-rows // TASK_ROWS), device, *arguments, scratch=2 * padded(width))]


def _needs(op: RMSNorm, rows: int, device: Device) -> Needs:
    """Let the sum overwrite either input."""
    return Needs(in_place=frozenset({(len(op.epilogues), 0), (len(op.epilogues), 1)}))


@lowers(RMSNorm, needs=_needs)
def lower(op: RMSNorm, context: Context, inputs: Arrays, outputs: Arrays) -> list[Launch]:
    weight = context.store.constant(op.gain.weight)
    epilogues = tuple(map(partial(bind_epilogue, context), op.epilogues, outputs))
    return _launch(context.device, inputs, outputs[-1], weight, op.gain.eps, epilogues, context.batch.live)


def bind_tensors(
    device: Device, inputs: Arrays, weight: np.ndarray, eps: float, normed: np.ndarray, summed: np.ndarray
) -> list[Launch]:
    live = np.array([len(normed)], np.int32)
    return _launch(device, inputs, summed, weight, eps, (EpilogueArgs(Rows.of(normed)),), live)

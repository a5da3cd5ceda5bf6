"""The elementwise ops: a head norm and a binary op on a row in scratch, then the epilogue."""

from typing import Any, NamedTuple

import numpy as np

from ringlet.backends.base import Launch
from ringlet.backends.common.concat import concat_by
from ringlet.backends.cpu.core import lowers
from ringlet.backends.cpu.core.arithmetic import Rows, copy, normalize, padded, sigmoid
from ringlet.backends.cpu.core.context import Arrays, Context, Device
from ringlet.backends.cpu.core.epilogue import TASK_ROWS, EpilogueArgs, apply_epilogue, bind_epilogue
from ringlet.backends.cpu.core.isa import LANES
from ringlet.backends.cpu.core.kernel import inline, jit
from ringlet.backends.cpu.core.launch import CpuLaunch
from ringlet.backends.cpu.core.values import Pointer, Tile
from ringlet.backends.cpu.core.vector import load_some, store_some, where
from ringlet.graph.ops.elementwise import BinaryOp, Elementwise
from ringlet.graph.ops.view import Concat

COPY, ADD, SWIGLU, SIGMOID_GATE, GEGLU, MULTIPLY, SOFT_CAP, CLAMPED_SWIGLU, REGLU = range(9)
BIAS_GELU, MAXIMUM, MINIMUM = range(9, len(BinaryOp))


@inline
def _apply(fn: int, a: Tile, b: Tile) -> Tile:
    if fn == ADD:
        return a + b
    if fn == MULTIPLY:
        return a * b
    if fn == SOFT_CAP:  # tanh u = 2 sigmoid(2u) - 1, here and in GELU
        return a * (2.0 * sigmoid(2.0 * b / a) - 1.0)
    if fn == REGLU:
        return where(a < 0.0, 0.0, a) * b
    if fn == GEGLU:
        return sigmoid(a * (1.59576912 + 0.0713548163 * a * a)) * a * b
    if fn == BIAS_GELU:
        x = a + b
        return sigmoid(x * (1.59576912 + 0.0713548163 * x * x)) * x
    if fn == MAXIMUM:
        return where(b < a, a, b)
    if fn == MINIMUM:
        return where(b > a, a, b)
    if fn == CLAMPED_SWIGLU:
        a, b = where(a > 7.0, 7.0, a), where(b > 7.0, 7.0, where(b < -7.0, -7.0, b))
        return a * sigmoid(1.702 * a) * (b + 1.0)
    return sigmoid(a) * (a * b if fn == SWIGLU else b)


class Heads(NamedTuple):
    """The heads in which a row is loaded. Head `r * groups + g` moves to `g * (number / groups) + r`."""

    number: int = 1
    groups: int = 1
    normed: bool = False
    gain: Any = np.empty(0, np.float32)
    eps: float = 0.0


@jit
def elementwise_rows(
    task: int, scratch: Pointer, fn: int, a: Rows, b: Rows, heads: Heads, epilogue: EpilogueArgs, width: int,
    live: Pointer,
) -> None:  # fmt: skip
    dim = width // heads.number
    for row in range(task * TASK_ROWS, min((task + 1) * TASK_ROWS, live[0])):
        for head in range(heads.number):
            x = scratch + (head % heads.groups * (heads.number // heads.groups) + head // heads.groups) * dim
            copy(b.start + row * b.stride + head * dim, x, dim)
            if heads.normed:
                normalize(x, heads.gain, dim, heads.eps)
            first = a.start + row * a.stride + head * dim
            for i in range(0, dim if fn != COPY else 0, LANES):
                result = _apply(fn, load_some(first + i, dim - i), load_some(x + i, dim - i))
                store_some(x + i, result, dim - i)
        apply_epilogue(scratch, epilogue, row, width)


def _launch(
    device: Device, fn: BinaryOp, inputs: Arrays, heads: Heads, epilogue: EpilogueArgs, live: np.ndarray
) -> list[Launch]:
    rows, width = inputs[0].shape
    a, b = Rows.of(inputs[0]), Rows.of(inputs[-1])
    arguments = list(BinaryOp).index(fn), a, b, heads, epilogue, width, live
    return [CpuLaunch(elementwise_rows, -(-rows // TASK_ROWS), device, *arguments, scratch=padded(width))]


@lowers(Elementwise)
def lower(op: Elementwise, context: Context, inputs: Arrays, outputs: Arrays) -> list[Launch]:
    inputs, (out,) = context.with_fixed_row(op, inputs), outputs
    groups, count = op.epilogue.regroup or (1, 1)
    heads = Heads(count, groups)
    if gain := op.head_norm:
        weight = context.constant(gain.weight)
        heads = Heads(out.shape[1] // gain.width, groups, True, weight, float(gain.eps))
    epilogue = bind_epilogue(context, op.epilogue, out)
    return _launch(context.device, op.fn, inputs, heads, epilogue, context.batch.live)


lowers(Concat)(concat_by(lower))


def bind_blocks(device: Device, fn: BinaryOp, inputs: Arrays, epilogue: EpilogueArgs) -> list[Launch]:
    return _launch(device, fn, inputs, Heads(), epilogue, np.array([len(inputs[0])], np.int32))

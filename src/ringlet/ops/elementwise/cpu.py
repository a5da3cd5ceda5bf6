"""A formula of a row in scratch, then its sink."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringlet.device import Device
from ringlet.ops.cpu.arithmetic import Rows, copy, normalize, padded, sigmoid
from ringlet.ops.cpu.forms import LANES
from ringlet.ops.cpu.kernel import CpuLaunch, inline, jit
from ringlet.ops.cpu.values import Pointer, Tile
from ringlet.ops.cpu.vector import load_some, store_some, where
from ringlet.ops.elementwise import Elementwise
from ringlet.ops.op import Context, Launch
from ringlet.ops.sink.cpu import TASK_ROWS, Drain, bind_sink, drain

FORMULAS = "copy", "add", "swiglu", "sigmoid_gate", "geglu", "multiply", "soft_cap", "clamped_swiglu"
COPY, ADD, SWIGLU, SIGMOID_GATE, GEGLU, MULTIPLY, SOFT_CAP, CLAMPED_SWIGLU = range(len(FORMULAS))


@inline
def _apply(formula: int, a: Tile, b: Tile) -> Tile:
    if formula == ADD:
        return a + b
    if formula == MULTIPLY:
        return a * b
    if formula == SOFT_CAP:  # tanh u = 2 sigmoid(2u) - 1, here and in GELU
        return a * (2.0 * sigmoid(2.0 * b / a) - 1.0)
    if formula == GEGLU:
        return sigmoid(a * (1.59576912 + 0.0713548163 * a * a)) * a * b
    if formula == CLAMPED_SWIGLU:
        a, b = where(a > 7.0, 7.0, a), where(b > 7.0, 7.0, where(b < -7.0, -7.0, b))
        return a * sigmoid(1.702 * a) * (b + 1.0)
    return sigmoid(a) * (a * b if formula == SWIGLU else b)


class Heads(NamedTuple):
    """The runs in which a row is loaded. Head `r * groups + g` moves to `g * (number / groups) + r`."""

    number: int = 1
    groups: int = 1
    normed: bool = False
    gain: Any = torch.empty(0, dtype=torch.float32)
    eps: float = 0.0


@jit
def formula_rows(
    task: int, scratch: Pointer, formula: int, a: Rows, b: Rows, heads: Heads, sink: Drain, width: int,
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
            for i in range(0, dim if formula != COPY else 0, LANES):
                result = _apply(formula, load_some(first + i, dim - i), load_some(x + i, dim - i))
                store_some(x + i, result, dim - i)
        drain(scratch, sink, row, width)


def _launch(
    device: Device, formula: str, inputs: Sequence[Tensor], heads: Heads, sink: Drain, live: Tensor
) -> list[Launch]:
    rows, width = inputs[0].shape
    arguments = FORMULAS.index(formula), Rows.of(inputs[0]), Rows.of(inputs[-1]), heads, sink, width, live
    return [CpuLaunch(formula_rows, -(-rows // TASK_ROWS), device, *arguments, scratch=padded(width))]


def bind(context: Context, op: Elementwise, inputs: Sequence[Tensor], out: Tensor) -> list[Launch]:
    groups, count = op.sink.regroup or (1, 1)
    heads = Heads(count, groups)
    if gain := op.head_norm:
        heads = Heads(out.shape[1] // gain.width, groups, True, gain.weight, float(gain.eps))
    sink = bind_sink(context, op.sink, out)
    return _launch(context.device, op.formula, inputs, heads, sink, context.batch.live)


def bind_blocks(
    device: Device, formula: str, inputs: Sequence[Tensor], out: Tensor, signs: Tensor | None, block: int,
    scale: float, signs_last: bool,
) -> list[Launch]:  # fmt: skip
    sink = Drain(Rows.of(out), 0, block, scale)
    if signs is not None:
        sink = sink._replace(signs=signs.float(), signs_first=not signs_last, signs_last=signs_last)
    return _launch(device, formula, inputs, Heads(), sink, out.new_tensor([len(out)], dtype=torch.int32))

"""The words in which models are written. Each call notes a node and computes nothing."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ringlet.graph.ir import Columns, Graph, Node, Value
from ringlet.ops.delta import GatedDelta
from ringlet.ops.elementwise import Elementwise, FixedRow
from ringlet.ops.embed import Embed
from ringlet.ops.flash_attention import Attention
from ringlet.ops.matrix import Matrix
from ringlet.ops.norm import Gain, Norm
from ringlet.ops.op import Op
from ringlet.ops.packed_matmul import Matmul
from ringlet.ops.shift import Shift
from ringlet.ops.sink import Form, Sink


class Tape:
    def __init__(self) -> None:
        self.nodes: dict[tuple[Op | Columns, tuple[Value, ...]], Node] = {}

    def record(self, op: Op | Columns, width: int, *inputs: "Rows") -> "Rows":
        """An op that was already applied to these inputs gives the same value again."""
        values = tuple(x.value for x in inputs)
        node = self.nodes.setdefault((op, values), Node(op, values, (Value(width),)))
        return Rows(self, node.outputs[0])


@dataclass(frozen=True)
class Rows:
    """A value as a model sees it."""

    tape: Tape
    value: Value

    @property
    def width(self) -> int:
        return self.value.width

    def through(self, op: Op, *others: "Rows", width: int | None = None) -> "Rows":
        return self.tape.record(op, width or self.width, self, *others)

    def __add__(self, other: "Rows") -> "Rows":
        return self.through(Elementwise("add"), other)


def trace(function: Callable[..., Rows | tuple[Rows, ...]], *widths: int) -> Graph:
    """Calls `function` on inputs of these widths. With none it gets the tape, to look its tokens up on."""
    tape, inputs = Tape(), [Value(width) for width in widths]
    output = function(*(Rows(tape, value) for value in inputs)) if inputs else function(tape)
    return Graph(
        inputs, tape.nodes.values(), [x.value for x in (output if isinstance(output, tuple) else [output])]
    )


def embed(tokens: Tape, table: Matrix) -> Rows:
    x = tokens.record(Embed(table), table.width)
    return x.through(Elementwise(sink=Sink(table.rotation, inverse=True))) if table.rotation else x


def operand(x: Rows, matrix: Matrix, form: Form) -> Rows:
    """A rotated matrix brings its rotation, so no model can forget it.

    A row of `x` may hold the inputs of several experts, side by side.
    """
    if rotation := matrix.rotation:
        signs = rotation.signs and rotation.signs * (x.width // matrix.width)
        x = x.through(Elementwise(sink=Sink(replace(rotation, signs=signs))))
    return x.through(Elementwise(sink=Sink(form=form)))


def linear(x: Rows, matrix: Matrix) -> Rows:
    return operand(x, matrix, Form.for_matrix(matrix)).through(Matmul(matrix), width=matrix.rows)


def norm(x: Rows, gain: Gain) -> Rows:
    """RMSNorm of the whole row or, with a narrower gain, of each head."""
    return x.through(Norm(gain) if gain.width == x.width else Elementwise(head_norm=gain))


def swiglu(gate: Rows, up: Rows) -> Rows:
    return gate.through(Elementwise("swiglu"), up)


def clamped_swiglu(gate: Rows, up: Rows) -> Rows:
    return gate.through(Elementwise("clamped_swiglu"), up)


def geglu(gate: Rows, up: Rows) -> Rows:
    return gate.through(Elementwise("geglu"), up)


def sigmoid_gate(gate: Rows, x: Rows) -> Rows:
    return gate.through(Elementwise("sigmoid_gate"), x)


def add_bias(x: Rows, bias: Tensor | None) -> Rows:
    return x if bias is None else x.through(Elementwise("add", fixed=FixedRow(bias)))


def scale(x: Rows, factor: float) -> Rows:
    return x if factor == 1 else _with_number("multiply", factor, x)


def soft_cap(x: Rows, cap: float) -> Rows:
    """cap · tanh(x / cap). A cap of 0 is none."""
    return _with_number("soft_cap", cap, x) if cap else x


def _with_number(formula: str, number: float, x: Rows) -> Rows:
    row = torch.tensor(number, dtype=torch.float32, device="cpu").repeat(x.width)
    return x.through(Elementwise(formula, fixed=FixedRow(row)))


def previous(x: Rows) -> Rows:
    """For each token, the row of the one before it."""
    return x.through(Shift(x.width))


def attend(op: Attention, q: Rows, k: Rows, v: Rows) -> Rows:
    return q.through(op, k, v)


def gated_delta(op: GatedDelta, mixed: Rows, alpha: Rows, beta: Rows) -> Rows:
    return mixed.through(op, alpha, beta, width=op.value_heads * op.dim)

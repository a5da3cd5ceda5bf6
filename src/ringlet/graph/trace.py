"""The functions in which models are written. Each call adds a node to the graph, and computes nothing."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from ringlet.graph.ir import Graph, Node, Value
from ringlet.graph.ops.base import Layout, Op, Type
from ringlet.graph.ops.elementwise import BinaryOp, Elementwise, FixedRow
from ringlet.graph.ops.epilogue import Epilogue
from ringlet.graph.ops.lora import LoraScale
from ringlet.graph.ops.matmul import Embed, Matmul
from ringlet.graph.ops.norm import RMSNorm, RMSNormWeight
from ringlet.graph.ops.view import Columns, Concat
from ringlet.weights import Matrix


class Tracer:
    def __init__(self) -> None:
        self.nodes: dict[tuple[Op, tuple[Value, ...]], Node] = {}
        self.side_inputs: list[Value] = []

    def side_input(self, width: int) -> "Rows":
        """Return an input that follows those of the traced function. Only a graph that asks for it has it."""
        self.side_inputs = self.side_inputs or [Value(Type(width))]
        return Rows(self, self.side_inputs[0])

    def apply(self, op: Op, *inputs: "Rows") -> "Rows":
        """Add a node. An op that was already applied to these inputs gives the same value again."""
        values = tuple(x.value for x in inputs)
        (output,) = self.nodes.setdefault((op, values), Node.of(op, *values)).outputs
        return Rows(self, output)


@dataclass(frozen=True)
class Rows:
    """A symbolic `[rows, width]` tensor: a value of the graph, as a model sees it."""

    tracer: Tracer
    value: Value

    @property
    def width(self) -> int:
        return self.value.width

    def __add__(self, other: "Rows") -> "Rows":
        return apply(Elementwise(BinaryOp.ADD), self, other)


def trace(function: Callable[..., Rows | tuple[Rows, ...]], *types: int | Type) -> Graph:
    """Call `function` on inputs of these types, or widths. With none it gets the tracer, for `embed`."""
    tracer, inputs = Tracer(), [Value(Type(each) if isinstance(each, int) else each) for each in types]
    output = function(*(Rows(tracer, value) for value in inputs)) if inputs else function(tracer)
    outputs = [x.value for x in (output if isinstance(output, tuple) else [output])]
    return Graph([*inputs, *tracer.side_inputs], tracer.nodes.values(), outputs)


def apply(op: Op, *inputs: Rows) -> Rows:
    """Apply any op that has inputs and one output, such as `Rope`, `Attention` or `DeltaRule`."""
    return inputs[0].tracer.apply(op, *inputs)


def embed(tokens: Tracer, table: Matrix) -> Rows:
    x = tokens.apply(Embed(table))
    return apply(Elementwise(epilogue=Epilogue(table.rotation, inverse=True)), x) if table.rotation else x


def operand(x: Rows, matrix: Matrix, layout: Layout) -> Rows:
    """Rotate and round `x` for a matmul. The matrix brings its rotation, so no model can forget it.

    A row of `x` may hold the inputs of several experts, side by side.
    """
    if rotation := matrix.rotation:
        signs = rotation.signs and rotation.signs * (x.width // matrix.width)
        x = apply(Elementwise(epilogue=Epilogue(replace(rotation, signs=signs))), x)
    return apply(Elementwise(epilogue=Epilogue(layout=layout)), x)


def linear(x: Rows, matrix: Matrix) -> Rows:
    return apply(Matmul(matrix), operand(x, matrix, Layout.for_matrix(matrix)))


def norm(x: Rows, gain: RMSNormWeight) -> Rows:
    """Apply RMSNorm to the whole row or, with a narrower weight, to each head."""
    return apply(RMSNorm(gain) if gain.width == x.width else Elementwise(head_norm=gain), x)


def columns(x: Rows, start: int, width: int) -> Rows:
    return apply(Columns(start, width), x)


def concat(*parts: Rows) -> Rows:
    return apply(Concat(), *parts)


def swiglu(gate: Rows, up: Rows) -> Rows:
    return apply(Elementwise(BinaryOp.SWIGLU), gate, up)


def clamped_swiglu(gate: Rows, up: Rows) -> Rows:
    return apply(Elementwise(BinaryOp.CLAMPED_SWIGLU), gate, up)


def geglu(gate: Rows, up: Rows) -> Rows:
    return apply(Elementwise(BinaryOp.GEGLU), gate, up)


def sigmoid_gate(gate: Rows, x: Rows) -> Rows:
    return apply(Elementwise(BinaryOp.SIGMOID_GATE), gate, x)


def multiply(a: Rows, b: Rows) -> Rows:
    return apply(Elementwise(BinaryOp.MULTIPLY), a, b)


def squared_relu(x: Rows) -> Rows:
    return apply(Elementwise(BinaryOp.REGLU), x, x)


def split(x: Rows, *widths: int) -> list[Rows]:
    """Cut `x` into views of these widths."""
    starts = accumulate(widths, initial=0)
    return [columns(x, start, width) for start, width in zip(starts, widths, strict=False)]


def add_bias(x: Rows, bias: np.ndarray | None) -> Rows:
    return x if bias is None else apply(Elementwise(BinaryOp.ADD, fixed=FixedRow(bias)), x)


def bias_gelu(x: Rows, bias: np.ndarray) -> Rows:
    """Compute `gelu(x + bias)`, by the tanh approximation."""
    return apply(Elementwise(BinaryOp.BIAS_GELU, fixed=FixedRow(bias)), x)


def clamp(x: Rows, low: float, high: float) -> Rows:
    return _with_number(BinaryOp.MINIMUM, high, _with_number(BinaryOp.MAXIMUM, low, x))


def scale(x: Rows, factor: float) -> Rows:
    return x if factor == 1 else _with_number(BinaryOp.MULTIPLY, factor, x)


def lora_scaled(x: Rows, adapter: int) -> Rows:
    """Multiply each row by the scale that its request gives to this adapter."""
    return multiply(x.tracer.apply(LoraScale(adapter, x.value.type)), x)


def soft_cap(x: Rows, cap: float) -> Rows:
    """Compute `cap * tanh(x / cap)`. A cap of 0 leaves `x` as it is."""
    return _with_number(BinaryOp.SOFT_CAP, cap, x) if cap else x


def _with_number(fn: BinaryOp, number: float, x: Rows) -> Rows:
    return apply(Elementwise(fn, fixed=FixedRow(np.full(x.width, number, np.float32))), x)

"""The least that an op must do in a step: the bytes that it moves, and its matrix operations."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ringlet.engine.plan import Stage
from ringlet.graph.ir import Node
from ringlet.ops.batch import PAGE, Chunk
from ringlet.ops.delta import GatedDelta
from ringlet.ops.elementwise import Elementwise
from ringlet.ops.embed import Embed
from ringlet.ops.experts import FanIn, FanOut, Route
from ringlet.ops.flash_attention import Attention
from ringlet.ops.norm import Norm
from ringlet.ops.packed_matmul import Matmul
from ringlet.ops.sink import Form


class Work(NamedTuple):
    nbytes: float = 0
    operations: float = 0  # a multiply and an add are two


def work_of(node: Node, stage: Stage, chunks: Sequence[Chunk]) -> Work:
    """Values count as fp32, and a matmul's operand as fp16."""
    rows = sum(len(chunk.tokens) for chunk in chunks)
    values = 4 * rows * sum(value.width for value in node.inputs + node.outputs)
    match op := node.op:
        case Matmul(matrix):
            operand = 2 * rows * matrix.width
            return Work(matrix.nbytes + values - operand, operand * matrix.rows)
        case Route(router):
            return Work(4 * rows * (router.experts + 2 * router.slots))
        case FanOut(router, bank) | FanIn(router, bank):
            values -= rows * (4 * router.width + 2 * node.inputs[0].width)
            products = rows * router.slots * bank.parts * bank.height * bank.matrix.width
            return Work(bank.matrix.nbytes * router.share_chosen(rows) + values, 2 * products)
        case Embed(table):
            return Work(values + rows * table.nbytes / table.rows)
        case Attention():
            window = op.window or math.inf
            cached = sum(min(chunk.past, window - 1) + len(chunk.tokens) for chunk in chunks)
            pairs = sum(min(c.past + 1 + row, window) for c in chunks for row in range(len(c.tokens)))
            return Work(values + cached * stage.caches[op].entry_bytes / PAGE, 4 * pairs * op.heads * op.dim)
        case GatedDelta():  # its state is read and written, and meets k, the update and q
            states = 2 * len(chunks) * stage.caches[op].entry_bytes
            return Work(values + states, 6 * rows * op.value_heads * op.dim**2)
    sinks = op.sinks if isinstance(op, Norm) else (op.sink,) if isinstance(op, Elementwise) else ()
    operands = sum(sink.form != Form.PLAIN for sink in sinks)
    return Work(values - 2 * rows * operands * node.outputs[0].width)

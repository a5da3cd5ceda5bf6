"""Gives each token the row of the token before it."""

from ringlet.backends.base import Launch
from ringlet.backends.base.batch import SPAN_FIELDS
from ringlet.backends.cpu.core import lowers
from ringlet.backends.cpu.core.arithmetic import Rows, copy
from ringlet.backends.cpu.core.batch import read_span
from ringlet.backends.cpu.core.context import Arrays, Context
from ringlet.backends.cpu.core.kernel import jit
from ringlet.backends.cpu.core.launch import CpuLaunch
from ringlet.backends.cpu.core.values import Pointer
from ringlet.graph.ops.ssm import Shift


@jit
def shift(sequence: int, scratch: Pointer, x: Rows, spans: Pointer, last: Pointer, out: Rows) -> None:
    span, width = read_span(spans, sequence), out.stride
    if span.tokens:
        for column in range(width):
            out.start[span.row * width + column] = last[span.read_slot * width + column] if span.past else 0.0
        for row in range(span.row + 1, span.row + span.tokens):
            copy(x.start + (row - 1) * x.stride, out.start + row * width, width)
        copy(x.start + (span.row + span.tokens - 1) * x.stride, last + span.write_slot * width, width)


@lowers(Shift)
def lower(op: Shift, context: Context, inputs: Arrays, outputs: Arrays) -> list[Launch]:
    (x,), (last,), (out,), spans = inputs, context.caches[op.cache], outputs, context.batch.spans
    tasks = len(spans) // SPAN_FIELDS
    return [CpuLaunch(shift, tasks, context.device, Rows.of(x), spans, last, Rows.of(out))]

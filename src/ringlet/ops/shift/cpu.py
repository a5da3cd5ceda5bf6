from torch import Tensor

from ringlet.ops.batch import SPAN_FIELDS
from ringlet.ops.batch_cpu import read_span
from ringlet.ops.cpu.arithmetic import Rows, copy
from ringlet.ops.cpu.kernel import CpuLaunch, jit
from ringlet.ops.cpu.values import Pointer
from ringlet.ops.op import Context, Launch


@jit
def shift(sequence: int, scratch: Pointer, x: Rows, spans: Pointer, last: Pointer, out: Rows) -> None:
    span, width = read_span(spans, sequence), out.stride
    if span.tokens:
        for column in range(width):
            out.start[span.row * width + column] = last[span.read_slot * width + column] if span.past else 0.0
        for row in range(span.row + 1, span.row + span.tokens):
            copy(x.start + (row - 1) * x.stride, out.start + row * width, width)
        copy(x.start + (span.row + span.tokens - 1) * x.stride, last + span.write_slot * width, width)


def bind(context: Context, x: Tensor, last: Tensor, out: Tensor) -> list[Launch]:
    spans = context.batch.spans
    return [
        CpuLaunch(shift, len(spans) // SPAN_FIELDS, context.device, Rows.of(x), spans, last, Rows.of(out))
    ]

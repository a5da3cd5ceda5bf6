"""How CPU kernels read a step's table."""

from typing import NamedTuple

from ringlet.ops.batch import SPAN_FIELDS
from ringlet.ops.cpu.kernel import inline
from ringlet.ops.cpu.values import Pointer


class Span(NamedTuple):
    """A sequence's rows. An unused entry has none."""

    row: int
    tokens: int
    past: int
    first_page: int
    read_slot: int
    write_slot: int


@inline
def read_span(spans: Pointer, index: int) -> Span:
    fields = spans + index * SPAN_FIELDS
    return Span(fields[0], fields[1], fields[2], fields[3], fields[4], fields[5])

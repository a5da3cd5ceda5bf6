"""Reads a step's attention metadata inside CPU kernels."""

from typing import NamedTuple

from ringlet.backends.base.batch import SPAN_FIELDS
from ringlet.backends.cpu.core.kernel import inline
from ringlet.backends.cpu.core.values import Pointer


class Span(NamedTuple):
    """One sequence's entry in the step's table. An unused entry has no tokens."""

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

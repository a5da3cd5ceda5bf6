"""The memory that ops keep between steps: the paged KV cache, and recurrent states."""

import math
from typing import NamedTuple

from ringlet.quant import DType

PAGE = 64  # tokens in a page of the KV cache


def count_pages(tokens: int) -> int:
    return -(-tokens // PAGE)


class StateSpec(NamedTuple):
    """Buffers of shape `[pages or slots, *shape]`. Ops whose states have one name share those buffers."""

    name: str
    shapes: tuple[tuple[int, ...], ...]
    dtype: DType = DType.F32
    paged: bool = False  # If not, each sequence has one slot.
    window: int = 0  # With a sliding window, only this many of the latest tokens are ever read.

    @property
    def entry_bytes(self) -> int:
        """The bytes of one page, or of one slot."""
        return sum(map(math.prod, self.shapes)) * self.dtype.itemsize

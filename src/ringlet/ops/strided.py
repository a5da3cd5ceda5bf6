"""A kernel's input whose rows may be columns cut from a wider value."""

from typing import Any, NamedTuple, Self

import triton
import triton.language as tl
from torch import Tensor


class Strided(NamedTuple):
    """A record that holds one must end in a constant of its own, or Triton 3.6 loses `STRIDE` in a branch."""

    start: Any
    STRIDE: tl.constexpr

    @classmethod
    def of(cls, x: Tensor) -> Self:
        return cls(x, tl.constexpr(x.stride(0)))


@triton.jit
def load_row(x: Strided, row: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(x.start + row.to(tl.int64) * x.STRIDE + columns, mask, 0.0)

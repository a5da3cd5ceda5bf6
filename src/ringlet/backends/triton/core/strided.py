"""A kernel's input or output whose rows may be columns cut from a wider value."""

from typing import Any, NamedTuple, Self

import triton
import triton.language as tl
from torch import Tensor


class Strided(NamedTuple):
    """Strided rows. Any tuple that holds one must end in a constexpr, or Triton 3.6 loses `STRIDE`."""

    start: Any
    STRIDE: tl.constexpr

    @classmethod
    def of(cls, x: Tensor) -> Self:
        return cls(x, tl.constexpr(x.stride(0)))

    @classmethod
    def of_any(cls, x: Tensor) -> Self:
        """Wrap a caller's tensor, whose stride may depend on a length and so must not be a compile key."""
        return cls(x, x.stride(0))


@triton.jit
def load_row(x: Strided, row: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(x.start + row.to(tl.int64) * x.STRIDE + columns, mask, 0.0).to(tl.float32)


@triton.jit
def store_row(out: Strided, row: tl.tensor, columns: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    tl.store(out.start + row.to(tl.int64) * out.STRIDE + columns, x, mask)

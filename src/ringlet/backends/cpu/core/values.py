"""The two types that kernels compute with, for their annotations. `compiler/values.py` implements them."""

from typing import Any, Protocol, TypeAlias

Tile: TypeAlias = (
    Any  # `[depth, LANES]` in registers. It has NumPy's operators, and broadcasts as an array does.
)


class Pointer(Protocol):
    """An address, with C's arithmetic.

    It reads every float as fp32 and every integer as a signed one, so a kernel is written once for all.
    """

    def __add__(self, offset: Any) -> "Pointer": ...
    def __getitem__(self, index: int) -> Any: ...
    def __setitem__(self, index: int, value: Any) -> None: ...

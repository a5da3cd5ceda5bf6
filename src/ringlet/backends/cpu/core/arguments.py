"""Packs a kernel's arguments into the int64 words that its entry point reads."""

from array import array
from typing import Any

import numpy as np

from ringlet.backends.cpu.core.kernel import Constant


def pack_arguments(arguments: tuple[Any, ...]) -> tuple[Any, "array[int]"]:
    """Return all of the arguments that shapes the compiled code, and a word for each number and array."""
    words = array("q")
    return _pack(arguments, words.append), words


def address_of(x: np.ndarray) -> int:
    return x.ctypes.data


def _pack(members: tuple[Any, ...], append: Any) -> tuple[Any, ...]:
    described: list[Any] = [type(members)]
    for x in members:
        if isinstance(x, int):
            append(x)
            described.append(x if isinstance(x, Constant) else int)
        elif isinstance(x, np.ndarray):
            append(address_of(x))
            described.append(x.dtype)
        elif isinstance(x, tuple):
            described.append(_pack(x, append))
        elif isinstance(x, float):
            append(int.from_bytes(array("f", [x]), "little"))
            described.append(float)
        else:
            append(x)
            described.append(int)
    return tuple(described)

"""The primitives of `compiler/primitives.py` and `compiler/decode.py`, to import without importing Numba."""

from typing import Any

from ringlet.backends.cpu.core.kernel import Primitive


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return Primitive(name)

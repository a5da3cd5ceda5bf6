"""Helpers that let one codec run on NumPy arrays, with no PyTorch, and on tensors of any device."""

import sys
from enum import StrEnum
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any  # a NumPy array or a PyTorch tensor


class DType(StrEnum):
    """An element type, under the name that NumPy and PyTorch give it."""

    F32 = "float32"
    F16 = "float16"
    BF16 = "bfloat16"
    F8_E4M3 = "float8_e4m3fn"
    I64 = "int64"
    I32 = "int32"
    I8 = "int8"

    @property
    def itemsize(self) -> int:
        return {DType.BF16: 2, DType.F8_E4M3: 1}.get(self) or np.dtype(self.value).itemsize


def namespace(x: Array) -> Any:
    """Return the module that `x` belongs to: `numpy` or `torch`."""
    return np if isinstance(x, np.ndarray) else sys.modules["torch"]


def astype(x: Array, dtype: str) -> Array:
    """Convert the values of `x`, without a copy if they already have this type."""
    return x.astype(dtype, copy=False) if isinstance(x, np.ndarray) else x.to(getattr(namespace(x), dtype))


def bitcast(x: Array, dtype: str) -> Array:
    """View the bytes of the last axis, which must be contiguous, as another type."""
    return x.view(getattr(namespace(x), dtype))


def contiguous(x: Array) -> Array:
    return np.ascontiguousarray(x) if isinstance(x, np.ndarray) else x.contiguous()


def constant_like(values: np.ndarray, like: Array) -> Array:
    """Copy `values` to the library and device of `like`."""
    return namespace(like).asarray(values.copy(), device=like.device)


def unflatten(x: Array, *sizes: int) -> Array:
    """Split the last axis into these sizes, of which one may be -1."""
    known = abs(int(np.prod(sizes)))
    return x.reshape(*x.shape[:-1], *(x.shape[-1] // known if size < 0 else size for size in sizes))


def flatten(x: Array, axes: int = 2) -> Array:
    """Merge the last `axes` axes into one."""
    return x.reshape(*x.shape[:-axes], int(np.prod(x.shape[-axes:])))

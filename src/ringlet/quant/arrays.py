"""Helpers that let one codec run on NumPy arrays, with no PyTorch, and on tensors of any device."""

import math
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
        return numpy_dtype(self).itemsize


# NumPy lacks these types, so each is a record of one field: its bits, under its name.
_RECORDS = {"bfloat16": np.dtype([("bfloat16", "u2")]), "float8_e4m3fn": np.dtype([("float8_e4m3fn", "u1")])}


def numpy_dtype(name: str) -> np.dtype:
    return _RECORDS[name] if name in _RECORDS else np.dtype(str(name))


def dtype_name(dtype: np.dtype) -> str:
    """Invert `numpy_dtype`."""
    return dtype.names[0] if dtype.names else dtype.name


def namespace(x: Array) -> Any:
    """Return the module that `x` belongs to: `numpy` or `torch`."""
    return np if isinstance(x, np.ndarray) else sys.modules["torch"]


def astype(x: Array, dtype: str) -> Array:
    """Convert the values of `x`, without a copy if they already have this type."""
    return x.astype(dtype, copy=False) if isinstance(x, np.ndarray) else x.to(getattr(namespace(x), dtype))


def bitcast(x: Array, dtype: str) -> Array:
    """View the bytes of the last axis, which must be contiguous, as another type."""
    return x.view(numpy_dtype(dtype) if isinstance(x, np.ndarray) else getattr(namespace(x), dtype))


def contiguous(x: Array) -> Array:
    return np.ascontiguousarray(x) if isinstance(x, np.ndarray) else x.contiguous()


def constant_like(values: np.ndarray, like: Array) -> Array:
    """Copy `values` to the library and device of `like`."""
    return namespace(like).asarray(values.copy(), device=like.device)


def to_torch(values: np.ndarray, place: Any) -> Array:
    """Copy `values` to a device of PyTorch, which the caller has imported."""
    return sys.modules["torch"].tensor(values, device=place)


def unflatten(x: Array, *sizes: int) -> Array:
    """Split the last axis into these sizes, of which one may be -1."""
    known = abs(math.prod(sizes))
    return x.reshape(*x.shape[:-1], *(x.shape[-1] // known if size < 0 else size for size in sizes))


def flatten(x: Array, axes: int = 2) -> Array:
    """Merge the last `axes` axes into one."""
    return x.reshape(*x.shape[:-axes], math.prod(x.shape[-axes:]))

"""Compiles a Numba kernel into a native entry point, cached on disk, and packs its arguments for that.

A kernel is `kernel(task, scratch, *arguments)`: one of a launch's independent tasks, with fp32 scratch of the
thread's own. Tensors arrive as pointers, numbers as int64 or fp32, and named tuples of these as they are.
"""

import hashlib
import pickle
import struct
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core import caching, codegen, config
from numba.extending import intrinsic
from torch import Tensor

from ringlet.backends.common.device import Device
from ringlet.backends.cpu.core.isa import I32, ISA
from ringlet.backends.cpu.core.values import Pointer
from ringlet.progress import note

SOURCE_PACKAGES = "backends/base", "backends/common", "backends/cpu", "graph", "quant", "weights"
_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
jit = numba.njit(**_OPTIONS)
inline = numba.njit(forceinline=True, **_OPTIONS)
expand = numba.njit(inline="always", **_OPTIONS)  # This spares LLVM a pass over a long one-caller body.


class Constant(int):
    """An argument that is compiled into the kernel."""


def describe(x: Any) -> Any:
    """Return all of an argument that shapes the compiled code."""
    if isinstance(x, Tensor):
        return str(x.dtype).removeprefix("torch.")
    if isinstance(x, tuple):
        return type(x), *map(describe, x)
    return x if isinstance(x, Constant) else float if isinstance(x, float) else int


def flatten_arguments(x: Any, device: Device) -> Iterator[int]:
    if isinstance(x, tuple):
        for member in x:
            yield from flatten_arguments(member, device)
    elif isinstance(x, float):
        yield struct.unpack("i", np.float32(x).tobytes())[0]
    elif isinstance(x, Tensor):
        if x.numel() and not x.is_cpu and device.place.type == "cpu":
            raise ValueError(f"A CPU kernel was given a tensor on {x.device}")
        yield x.data_ptr()
    else:
        yield x


def _numba_type(described: Any) -> Any:
    if isinstance(described, str):
        return Pointer(described)
    if isinstance(described, Constant):
        return types.IntegerLiteral(int(described))
    if isinstance(described, tuple):
        kind, *members = described
        kinds = [_numba_type(member) for member in members]
        return types.Tuple(kinds) if kind is tuple else types.NamedTuple(kinds, kind)
    return types.float32 if described is float else types.int64


def _unflatten(context: Any, b: Any, kind: Any, take: Callable[[], Any]) -> Any:
    if isinstance(kind, types.BaseTuple):
        return context.make_tuple(b, kind, [_unflatten(context, b, member, take) for member in kind])
    word, llvm = take(), context.get_value_type(kind)
    if isinstance(kind, Pointer):
        return b.inttoptr(word, llvm)
    if isinstance(kind, types.IntegerLiteral):
        return llvm(kind.literal_value)
    return b.bitcast(b.trunc(word, I32), llvm) if kind == types.float32 else word


_variants: dict[str, tuple[Any, Any]] = {}  # by the name under which Numba caches each variant


@intrinsic(prefer_literal=True)
def _enter(typing: Any, name: Any, task: Any, scratch: Any, packed: Any) -> Any:
    if not isinstance(name, types.StringLiteral):  # After an error, Numba retries without literals.
        return None
    kernel, described = _variants[name.literal_value]
    kinds, callee = _numba_type(described).types, types.Dispatcher(kernel)
    signature = callee.get_call_type(typing, (types.int64, Pointer("float32"), *kinds), {})

    def lower(context: Any, b: Any, _: Any, arguments: Any) -> Any:
        _, task, scratch, packed = arguments
        words = (b.load(b.gep(packed, [I32(i)])) for i in range(1 << 16))
        unpacked = [_unflatten(context, b, kind, words.__next__) for kind in kinds]
        return context.get_function(callee, signature)(b, [task, scratch, *unpacked])

    return types.none(name, task, scratch, packed), lower


@cache
def _sources() -> bytes:
    """Digest every package that a kernel may import from. Numba's own cache watches a single file."""
    root = Path(__file__).parents[3]
    paths = sorted(path for package in SOURCE_PACKAGES for path in (root / package).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).digest()


@cache
def can_cache() -> bool:
    try:
        numba.njit(cache=True)(_sources.__wrapped__)  # This finds a cache folder, and compiles nothing.
    except RuntimeError:
        note("No folder for compiled kernels can be written, so each start compiles; set NUMBA_CACHE_DIR.")
        return False
    return True


def compile_cached(decorator: Any, signature: Any, function: Any, **options: Any) -> Any:
    """Compile through Numba's cache. A cut file is rebuilt, and a full disk only costs time."""
    build = decorator(signature, cache=can_cache(), **options)
    try:
        try:
            return build(function)
        except (EOFError, pickle.UnpicklingError):
            caching.FunctionCache(function).flush()
            return build(function)
    except OSError as error:
        _note_unsaved(error.strerror)
        return decorator(signature, **options)(function)


@cache
def _note_unsaved(cause: str) -> None:
    note(f"Compiled kernels cannot be saved ({cause}), so each start compiles; set NUMBA_CACHE_DIR.")


@cache
def entry_point(kernel: Any, described: Any) -> Any:
    """Compile `void(int64 task, float *scratch, int64 *packed)` for a kernel, or load it from disk."""
    target = ISA.name, config.CPU_NAME, config.CPU_FEATURES, codegen.get_host_cpu_features()
    digest = hashlib.sha256(_sources() + repr((kernel.__module__, described, target)).encode())
    name = f"{kernel.__name__}_{digest.hexdigest()[:16]}"

    def entry(task: int, scratch: Any, packed: Any) -> None:
        _enter(name, task, scratch, packed)

    # Each variant gets its own cache file, since processes that add to one index at once can swap entries.
    entry.__name__ = entry.__qualname__ = name
    _variants[name] = kernel, described
    signature = types.void(types.int64, types.CPointer(types.float32), types.CPointer(types.int64))
    return compile_cached(numba.cfunc, signature, entry, error_model="numpy")

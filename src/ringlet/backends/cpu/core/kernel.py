"""Marks the functions that Numba compiles, and names each variant by a digest of all that shapes its code.

A kernel is `kernel(task, scratch, *arguments)`: one of a launch's independent tasks, with fp32 scratch of the
thread's own. Arrays arrive as pointers, numbers as int64 or fp32, and named tuples of these as they are.
Arguments are given by position. A parameter in capitals takes a constant, which is compiled in.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import cache, cached_property
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from ringlet.backends.cpu.core.isa import FEATURES, ISA, PROCESSOR
from ringlet.disk_cache import digest

# These files shape every kernel. A test holds that the compiler imports no other that could.
COMPILER_SOURCES = (
    "backends/cpu/compiler/*.py",
    "backends/cpu/core/isa.py",
    "backends/cpu/matmul/orders.py",
    "backends/common/grid_words.py",
    "quant/*.py",
)


class Constant(int):
    """An argument that is compiled into the kernel."""


@dataclass(frozen=True)
class Primitive:
    name: str


class Function:
    """A kernel, or a function that kernels call."""

    def __init__(self, source: Callable[..., Any], *, is_inline: bool) -> None:
        self.source, self.is_inline = source, is_inline
        self.name, self.__module__ = source.__name__, source.__module__

    def __reduce__(self) -> str:
        return self.name

    @cached_property
    def digest(self) -> str:
        """A digest of the bytecode, and of the constants and functions that it names."""
        code, cells = self.source.__code__, self.source.__closure__ or ()
        scopes = [self.source.__globals__]
        modules = (x for x in map(scopes[0].get, code.co_names) if isinstance(x, ModuleType))
        scopes += [vars(module) for module in modules if module.__name__.startswith("ringlet.")]
        named = [(name, scope[name]) for scope in scopes for name in code.co_names if name in scope]
        facts = self.is_inline, code, named, [cell.cell_contents for cell in cells]
        return digest(repr(_facts(facts)).encode())


def jit(source: Callable[..., Any]) -> Any:
    return Function(source, is_inline=False)


def inline(source: Callable[..., Any]) -> Any:
    return Function(source, is_inline=True)


class Variant(NamedTuple):
    kernel: Function
    described: Any  # for each argument: an array's dtype, a `Constant`, `int`, `float`, or a tuple's members

    @property
    def symbol(self) -> str:
        return _symbol(self)


@cache
def _symbol(variant: Variant) -> str:
    return f"{variant.kernel.name}_{digest(_compiler().encode(), repr(_facts(variant)).encode())}"


def _facts(x: Any) -> Any:
    """Reduce `x` to what Numba can see of it, in a form whose `repr` is the same in every process."""
    if isinstance(x, Function):
        return x.digest
    if isinstance(x, CodeType):
        return x.co_code, x.co_names, x.co_varnames, x.co_argcount, _facts(x.co_consts)
    if isinstance(x, tuple | list):
        return getattr(x, "_fields", None), [_facts(member) for member in x]
    if isinstance(x, frozenset):
        return sorted(map(repr, x))
    if isinstance(x, np.ndarray):
        return x.dtype, x.shape, x.tobytes()
    if isinstance(x, type):
        members = [*x] if issubclass(x, Enum) else None
        return x.__name__, getattr(x, "_fields", None), getattr(x, "_field_defaults", {}).keys(), members
    if x is None or isinstance(x, int | float | str | bytes | Enum | Primitive | np.dtype | np.generic):
        return x
    return getattr(x, "__name__", type(x).__name__)


@cache
def _compiler() -> str:
    """Digest the compiler and its target. Numba's version is read from its file, to spare the import."""
    root, specs = Path(__file__).parents[3], filter(None, map(find_spec, ("numba", "llvmlite")))
    paths = [path for pattern in COMPILER_SOURCES for path in sorted(root.glob(pattern))]
    paths += [Path(str(spec.origin)).with_name("_version.py") for spec in specs]
    target = sys.implementation.cache_tag, sys.platform, PROCESSOR, FEATURES, ISA.name
    return digest(repr(target).encode(), *(path.read_bytes() for path in paths))

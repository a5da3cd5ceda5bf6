"""Has Numba turn the functions that a kernel calls into LLVM's IR, and no further.

`numba.njit` would optimize each function and make machine code of it, and again in each of its callers.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

from llvmlite import binding
from numba import types
from numba.core import codegen, compiler
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate
from numba.extending import typeof_impl

from ringlet.backends.cpu.compiler import decode  # noqa: F401 (it adds primitives)
from ringlet.backends.cpu.compiler.primitives import PRIMITIVES
from ringlet.backends.cpu.core.kernel import Function, Primitive


class Unoptimized(codegen.JITCodeLibrary):
    """A library of Numba's that only collects its modules, and the libraries that they call."""

    def __init__(self, name: str) -> None:
        super().__init__(cpu_target.target_context.codegen(), name)
        self.modules: list[Any] = []
        self.callees: list[Any] = []

    def add_llvm_module(self, module: Any) -> None:
        self.modules.append(module)

    def add_linking_library(self, library: Any) -> None:
        self.callees.append(library)

    def finalize(self) -> None:
        pass


def modules_of(library: Any, seen: set[Any]) -> Iterator[Any]:
    """Yield the LLVM modules of a library and of all that it calls, each once."""
    if library not in seen:
        seen.add(library)
        if isinstance(library, Unoptimized):
            yield from library.modules
            for callee in library.callees:
                yield from modules_of(callee, seen)
        else:  # This is one of Numba's own functions, such as `min`.
            module = binding.parse_assembly(library.get_llvm_str())
            for function in module.functions:
                if not function.is_declaration and function.linkage == binding.Linkage.external:
                    function.linkage = "linkonce_odr"
            yield module


@cache
def lowered(function: Function, kinds: tuple[Any, ...]) -> Any:
    """Return Numba's result for a function with arguments of these types."""
    flags, context = compiler.Flags(), cpu_target.target_context
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.error_model, flags.nrt, flags.forceinline = "numpy", False, function.is_inline
    library = Unoptimized(function.source.__name__)
    result = compiler.compile_extra(
        cpu_target.typing_context, context, function.source, kinds, None, flags, {}, library
    )
    context.insert_user_function((function, kinds), result.fndesc, [library])
    return result


@cache
def _type_of(function: Function) -> Any:
    names = function.source.__code__.co_varnames

    class Template(AbstractTemplate):
        key, prefer_literal = function, True

        def generic(self, kinds: Any, keywords: Any) -> Any:
            """Keep a literal only for a parameter in capitals, so that others cause no variants."""
            pairs = zip(names, kinds, strict=False)
            kept = tuple(kind if name.isupper() else types.unliteral(kind) for name, kind in pairs)
            return None if keywords else lowered(function, kept).signature

        def get_impl_key(self, signature: Any) -> Any:
            return function, signature.args

    return types.Function(Template)


@typeof_impl.register(Function)
def _(function: Function, context: Any) -> Any:
    return _type_of(function)


@typeof_impl.register(Primitive)
def _(primitive: Primitive, context: Any) -> Any:
    return cpu_target.typing_context.resolve_value_type(PRIMITIVES[primitive.name])

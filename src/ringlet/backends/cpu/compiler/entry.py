"""Compiles one variant of a kernel into an object file."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from ringlet.backends.cpu.compiler.functions import lowered, modules_of
from ringlet.backends.cpu.compiler.instructions import F32, I32, I64
from ringlet.backends.cpu.compiler.values import Pointer
from ringlet.backends.cpu.core.kernel import Constant, Variant
from ringlet.quant.arrays import dtype_name

ENTRY = ir.FunctionType(ir.VoidType(), [I64, F32.as_pointer(), I64.as_pointer()])  # task, scratch, packed


def _numba_type(described: Any) -> Any:
    if isinstance(described, np.dtype):
        return Pointer(dtype_name(described))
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


def link(variant: Variant) -> Any:
    """Return one LLVM module with an entry point named `variant.symbol`, and all that it calls."""
    kinds, context = _numba_type(variant.described).types, cpu_target.target_context
    result = lowered(variant.kernel, (types.int64, Pointer("float32"), *kinds))
    source = result.library.create_ir_module("entry")
    entry = ir.Function(source, ENTRY, variant.symbol)
    b, (task, scratch, packed) = ir.IRBuilder(entry.append_basic_block()), entry.args
    words = (b.load(b.gep(packed, [I32(i)])) for i in range(1 << 16))
    arguments = [task, scratch, *(_unflatten(context, b, kind, words.__next__) for kind in kinds)]
    callee, signature = context.declare_function(source, result.fndesc), result.signature
    context.call_conv.call_function(b, callee, signature.return_type, signature.args, arguments)
    b.ret_void()
    module = binding.parse_assembly(str(source))
    for part in modules_of(result.library, set()):
        module.link_in(part, preserve=True)
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != variant.symbol:
            symbol.linkage = "internal"
    return module


def optimize(module: Any, machine: Any) -> None:
    options = binding.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization = True
    builder = binding.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)


def compile_object(variant: Variant, machine: Any) -> bytes:
    with global_compiler_lock:
        module = link(variant)
        optimize(module, machine)
        for function in module.functions:  # Loading code that calls a missing function would abort.
            if function.name.startswith(("numba_", "NRT_", "Py")) and function.is_declaration:
                raise TypeError(
                    f"{variant.kernel.name} needs {function.name}, which only Numba's runtime has"
                )
        return bytes(machine.emit_object(module))

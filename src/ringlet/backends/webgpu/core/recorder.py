"""A native loop that records a table of dispatches.

In Python each of a step's thousands of calls would give up the GIL, and wait for it behind any busy thread.
"""

import ctypes
from functools import cache
from typing import Any

from llvmlite import binding, ir
from wgpu.backends.wgpu_native import ffi, lib

from ringlet.backends.cpu.core.machine_code import target_machine
from ringlet.backends.webgpu.core.command import CommandTable

WORD, HALF = ir.IntType(64), ir.IntType(32)  # An address is passed as a word.


def address_of(handle: Any) -> int:
    return int(ffi.cast("uintptr_t", handle))


def record(compute_pass: Any, table: CommandTable) -> None:
    start = table.rows.ctypes.data
    _compiled()[0](address_of(compute_pass), start, start + table.rows.nbytes)


@cache
def _compiled() -> tuple[Any, Any]:
    """Return `record(pass, first_row, end)` for a table that is not empty, and the engine that holds it."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [WORD] * 3), "record")
    (compute_pass, first_row, end), b = function.args, ir.IRBuilder(function.append_basic_block())
    entry, loop, done = b.block, function.append_basic_block(), function.append_basic_block()

    def call(name: str, *arguments: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [WORD, *(x.type for x in arguments)])
        target = WORD(address_of(getattr(lib, f"wgpuComputePassEncoder{name}")))
        b.call(b.inttoptr(target, kind.as_pointer()), [compute_pass, *arguments])

    b.branch(loop)
    b.position_at_end(loop)
    row = b.phi(WORD)
    *fields, following = (b.add(row, WORD(8 * i)) for i in range(6))
    pipeline, bind_group, *grid = (b.load(b.inttoptr(field, WORD.as_pointer())) for field in fields)
    call("SetPipeline", pipeline)
    call("SetBindGroup", HALF(0), bind_group, WORD(0), WORD(0))
    call("DispatchWorkgroups", *(b.trunc(extent, HALF) for extent in grid))
    row.add_incoming(first_row, entry)
    row.add_incoming(following, loop)
    b.cbranch(b.icmp_unsigned("<", following, end), loop, done)
    b.position_at_end(done)
    b.ret_void()

    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), target_machine())
    engine.finalize_object()
    return ctypes.CFUNCTYPE(None, *[ctypes.c_uint64] * 3)(engine.get_function_address("record")), engine

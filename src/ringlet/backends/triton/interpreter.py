"""Triton's interpreter as a back end, for a machine with no GPU."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from operator import index
from typing import Any

import numpy as np

from ringlet.backends.common.device import HOST, Device
from ringlet.backends.common.targets import TARGETS, imitated_target
from ringlet.backends.triton.backend import TritonBackend
from ringlet.config import EngineConfig
from ringlet.patching import replacing


@contextmanager
def _remembering_types() -> Iterator[None]:
    """Cache Triton's types and shapes. Deriving them again for every value is half the interpreter's time."""
    from triton.language import core, semantic
    from triton.runtime import interpreter

    make_block, make_tensor = core.block_type.__init__, core.tensor.__init__
    numpy_type, broadcast = interpreter._get_np_dtype, semantic.TritonSemantic.broadcast_impl_value
    blocks: dict[object, Any] = {}
    tensors: dict[str, Any] = {}
    numpy_types: dict[str, Any] = {}

    def known_block(block: Any, element: Any, shape: Any) -> None:
        if (key := (element.name, *map(index, shape))) not in blocks:
            make_block(block, element, shape)
            blocks[key] = vars(block).copy()
        vars(block).update(blocks[key])

    def known_tensor(tensor: Any, handle: Any, type: Any) -> None:
        if type.name not in tensors:
            make_tensor(tensor, None, type)
            tensors[type.name] = vars(tensor).copy()
        vars(tensor).update(tensors[type.name], handle=handle)

    def known_numpy_type(type: Any) -> Any:
        if type.name not in numpy_types:
            numpy_types[type.name] = numpy_type(type)
        return numpy_types[type.name]

    def broadcast_unlike(self: Any, a: Any, b: Any) -> Any:
        return (a, b) if a.type.name == b.type.name else broadcast(self, a, b)

    with (
        replacing(core.block_type, "__init__", known_block),
        replacing(core.tensor, "__init__", known_tensor),
        replacing(interpreter, "_get_np_dtype", known_numpy_type),
        replacing(semantic.TritonSemantic, "broadcast_impl_value", broadcast_unlike),
    ):
        yield


@contextmanager
def interpreting() -> Iterator[TritonBackend]:
    """Yield the interpreter's back end. It sets TRITON_INTERPRET, so it must precede Triton's import."""
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.language import core
    from triton.runtime import interpreter

    patch_tensor, stock_call = interpreter._patch_lang_tensor, interpreter.InterpretedFunction.__call__

    def patch_with_index(tensor: Any, scope: Any) -> None:
        # A loop's run-time bound is an array of one element, which NumPy 2.4 refuses to int().
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    def call_inside_kernel(function: Any, *args: Any, **kwargs: Any) -> Any:
        # The stock call patches all of triton.language again, which is most of the interpreter's time.
        if function.fn.__module__.startswith("triton") and core.is_builtin(core.where):
            return stock_call(function, *args, **kwargs)
        return function.rewrite()(*args, **kwargs)

    # The test of each integer sum for overflow takes half of the time, and only a debug build reads it.
    builder = interpreter.interpreter_builder
    options = replace(builder.options, sanitize_overflow=False)
    device = Device(HOST.place, "interpreter", 4, TARGETS["sm_90"].shared_memory, config=EngineConfig.parse())
    with (
        replacing(interpreter.InterpretedFunction, "__call__", call_inside_kernel),
        replacing(interpreter, "_patch_lang_tensor", patch_with_index),
        replacing(builder, "options", options),
        _remembering_types(),
        np.errstate(all="ignore"),  # Masked lanes compute on poisoned memory.
    ):
        yield TritonBackend(device.imitating(target) if (target := imitated_target()) else device)

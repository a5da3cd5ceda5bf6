"""Triton's interpreter as a device, for a machine with no GPU."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from operator import index
from typing import Any
from unittest.mock import patch

import numpy as np

from ringlet.device import Device, pick_device
from ringlet.settings import imitated_target
from ringlet.targets import TARGETS


@contextmanager
def _remembering_types() -> Iterator[None]:
    """Working out the same few types and shapes again for every value is half of the interpreter's time."""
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
        patch.object(core.block_type, "__init__", known_block),
        patch.object(core.tensor, "__init__", known_tensor),
        patch.object(interpreter, "_get_np_dtype", known_numpy_type),
        patch.object(semantic.TritonSemantic, "broadcast_impl_value", broadcast_unlike),
    ):
        yield


@contextmanager
def interpreting() -> Iterator[Device]:
    """Triton reads its variable as it defines each kernel, so this must come before its first import."""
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
    memory = TARGETS["sm_90"].shared_memory
    device = replace(
        pick_device("cpu"), name="interpreter", kernels="triton", processors=4, shared_memory=memory
    )
    with (
        patch.object(interpreter.InterpretedFunction, "__call__", call_inside_kernel),
        patch.object(interpreter, "_patch_lang_tensor", patch_with_index),
        patch.object(builder, "options", options),
        _remembering_types(),
        np.errstate(all="ignore"),  # masked lanes compute on poison
    ):
        yield device.imitating(target) if (target := imitated_target()) else device

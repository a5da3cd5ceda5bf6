"""Triton's interpreter as a device, for a machine with no GPU."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import numpy as np

from ringlet.device import Device, pick_device
from ringlet.settings import imitated_target
from ringlet.targets import TARGETS


@contextmanager
def interpreting() -> Iterator[Device]:
    """Triton reads its variable as it defines each kernel, so this must come before its first import."""
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import interpreter

    patch_tensor, stock_call = interpreter._patch_lang_tensor, interpreter.InterpretedFunction.__call__

    def patch_with_index(tensor: Any, scope: Any) -> None:
        # A loop's run-time bound is an array of one element, which NumPy 2.4 refuses to int().
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    def call_inside_kernel(function: Any, *args: Any, **kwargs: Any) -> Any:
        # The stock call patches all of triton.language again, which is most of the interpreter's time.
        if function.fn.__module__.startswith("triton"):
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
        np.errstate(all="ignore"),  # masked lanes compute on poison
    ):
        yield device.imitating(target) if (target := imitated_target()) else device

"""With a GPU the Triton kernels run on it. Without one they run in Triton's interpreter."""

import dataclasses
import os

import pytest
import torch
from hypothesis import settings

from ringlet.device import CPU, pick_device

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def kernel_device():
    if torch.cuda.is_available():
        yield pick_device("cuda")
        return
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    patch_tensor, stock_call = interpreter._patch_lang_tensor, interpreter.InterpretedFunction.__call__

    def patch_with_index(tensor, scope):
        # A loop's run-time bound is an array of one element, which NumPy 2.4 refuses to int().
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    def call_inside_kernel(function, *args, **kwargs):
        # The stock call patches all of triton.language again, which is most of the interpreter's time.
        if function.fn.__module__.startswith("triton"):
            return stock_call(function, *args, **kwargs)
        return function.rewrite()(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter.InterpretedFunction, "__call__", call_inside_kernel)
        patch.setattr(interpreter, "_patch_lang_tensor", patch_with_index)
        yield dataclasses.replace(
            CPU, name="interpreter", kernels="triton", processors=4, shared_memory=227 << 10
        )
